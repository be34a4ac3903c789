"""The upload with no in-place operators: its writes to inputs and buffers become outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from graphlathe.errors import InvalidProgram
from graphlathe.ir.assembly import assemble
from graphlathe.ir.graph import DEBUG_KEYS, editable
from graphlathe.ir.nodes import aten, is_tensor, operand, value, viewed
from graphlathe.ir.pins import pin
from graphlathe.support import torch_private as private
from graphlathe.support.collector import collector_paused
from graphlathe.support.strides import memory_order


def stored_tensors(program: ExportedProgram) -> dict[str, Any]:
    return {**program.constants, **program.state_dict}


def stored_size(program: ExportedProgram) -> int:
    memory = [tensor.untyped_storage() for tensor in stored_tensors(program).values()]
    return sum({id(storage): storage.nbytes() for storage in memory}.values())


def functionalize(upload: ExportedProgram) -> ExportedProgram:
    try:
        with collector_paused():
            return private.functionalize(_with_plain_state(upload))
    except Exception as error:
        raise InvalidProgram(f"torch cannot trace this program again: {error}") from error


def state_names(functional: ExportedProgram, among: ExportedProgram | None = None) -> list[str]:
    """The stored tensors that calls change, with any (of `among`) that share their memory."""
    stored = stored_tensors(functional)
    kinds = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    written = {s.target for s in functional.graph_signature.output_specs if s.kind in kinds}
    memory = {stored[name].untyped_storage().data_ptr() for name in written if name}
    held = stored_tensors(among or functional)
    return [name for name in held if held[name].untyped_storage().data_ptr() in memory]


def correct_output_strides(functional: ExportedProgram, outputs: Sequence[Any]) -> None:
    """Record the memory order that real `outputs` have: tracing sometimes predicts another."""
    specs = functional.graph_signature.output_specs
    results = zip(specs, operand(functional.graph.output_node()), strict=True)
    returned = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    for node, real in zip(returned, outputs, strict=True):
        order = memory_order(real) if is_tensor(node) else None
        if order is None or node.op != "call_function":
            continue
        if memory_order(value(node)) not in (order, None):
            with private.inferring(private.fake_mode_of([value(node)])):
                node.meta["val"] = pin(value(node), order, owner=True)


def with_own_outputs(program: ExportedProgram) -> ExportedProgram:
    """Each output is contiguous and shares no memory, as on a runtime that has no strides."""
    module = editable(program.graph_module)
    output, specs = module.graph.output_node(), list(program.graph_signature.output_specs)
    results = list(operand(output))
    plain: dict[str, Any] = {"memory_format": torch.contiguous_format}
    for place, (spec, node) in enumerate(zip(specs, results, strict=True)):
        if spec.kind != OutputKind.USER_OUTPUT or not is_tensor(node):
            continue
        alone = node.op == "call_function" and not viewed(node) and results.count(node) == 1
        if not (alone and value(node).is_contiguous()):
            with module.graph.inserting_before(output):
                copy = results[place] = module.graph.call_function(
                    aten.clone.default, (node,), plain
                )
            with private.inferring(private.fake_mode_of([value(node)])):
                copy.meta = {key: node.meta[key] for key in DEBUG_KEYS if key in node.meta}
                copy.meta["val"] = aten.clone.default(value(node), **plain)
            specs[place] = replace(spec, arg=replace(spec.arg, name=copy.name))
    output.args = (tuple(results),)
    module.recompile()
    return assemble(
        module, ExportGraphSignature(program.graph_signature.input_specs, specs), program
    )


def _with_plain_state(upload: ExportedProgram) -> ExportedProgram:
    """Torch retraces writes only to a buffer with one name. A static KV cache has two."""
    stored, specs = stored_tensors(upload), upload.graph_signature.input_specs
    names = defaultdict(list)
    for place, spec in enumerate(specs):
        if spec.target:
            held = stored[spec.target]
            names[held.data_ptr(), held.dtype, held.shape, held.stride()].append(place)
    inputs, written = upload.graph.find_nodes(op="placeholder"), _written(upload.graph)
    awkward = [
        sorted(places, key=lambda place: specs[place].kind != InputKind.BUFFER)
        for places in names.values()
        if any(inputs[place] in written for place in places)
        and (len(places) > 1 or specs[places[0]].kind == InputKind.CONSTANT_TENSOR)
    ]
    if not awkward:
        return upload
    module = editable(upload.graph_module)
    inputs, kept = module.graph.find_nodes(op="placeholder"), dict(enumerate(specs))
    for first, *others in awkward:
        if specs[first].kind == InputKind.CONSTANT_TENSOR:
            kept[first] = replace(specs[first], kind=InputKind.BUFFER, persistent=False)
        for place in others:
            inputs[place].replace_all_uses_with(inputs[first])
            module.graph.erase_node(inputs[place])
            del kept[place]
    signature = ExportGraphSignature(list(kept.values()), upload.graph_signature.output_specs)
    return assemble(module, signature, upload)


def _written(graph: torch.fx.Graph) -> set[Node]:
    found = set()
    for node in graph.nodes:
        if isinstance(node.target, private.OpOverload) and private.schema(node.target).is_mutable:
            while source := viewed(node):
                node = source
            found.add(node)
    return found
