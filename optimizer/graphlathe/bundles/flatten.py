"""Reduces a program to a pure function of flat tensors, which is all that other runtimes can run.

What that leaves out goes into a `Signature`, and `signature.Restored` puts it back.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    OutputKind,
)
from torch.fx import GraphModule, Node

from graphlathe.bundles import traced
from graphlathe.bundles.calling import STATE_FILE
from graphlathe.bundles.manifest import Output, Result, Signature, Value, View
from graphlathe.errors import Unsupported
from graphlathe.ir.assembly import assemble_flat
from graphlathe.ir.calls import argument_names
from graphlathe.ir.functional import stored_tensors
from graphlathe.ir.graph import editable
from graphlathe.ir.nodes import is_tensor, operand
from graphlathe.support.strides import arrange, axis_order, is_dense
from graphlathe.support.torch_private import OpOverload, fake_mode_of, inferring, pytree, schema

_COPIES = (torch.ops.aten.contiguous.default, torch.ops.aten.clone.default)
_NUMBER_DTYPES = dict(zip(traced.SYMBOLIC, (torch.int64, torch.float64, torch.bool), strict=True))


@dataclass
class Flat:
    """`program` takes the tensor and number inputs, then `state`, and returns the `results`."""

    program: ExportedProgram
    signature: Signature
    state: list[torch.Tensor]

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """What `program` takes for the original's flat arguments."""
        return [
            arrange(leaf.detach(), described.order) if described.kind == "tensor" else leaf
            for leaf, described in zip(leaves, self.signature.inputs, strict=True)
            if described.kind != "constant"
        ] + self.state

    def save_state(self, folder: Path) -> None:
        if self.state:
            torch.save(self.state, folder / STATE_FILE)


def flatten(program: ExportedProgram, upload: ExportedProgram | None = None) -> Flat:
    """Flatten a program, which is left unchanged and shares its weights with the flat one.

    `upload` is what a functional program was made from. If that wrote in place, a view of a
    written value is a view of the input or buffer itself.
    """
    guards, examples = traced.input_guards(program), program.example_inputs
    names = argument_names(program)
    writes_in_place = _writes_in_place((upload or program).graph_module)
    if _writes_in_place(program.graph_module):
        program = program.run_decompositions({})
    module = editable(program.graph_module)
    weights = stored_tensors(program)
    out_specs = program.graph_signature.output_specs
    if any(spec.kind == OutputKind.TOKEN for spec in out_specs):
        raise Unsupported("the program calls an operator with side effects, which needs PyTorch")
    written = {spec.target for spec in out_specs if spec.kind != OutputKind.USER_INPUT_MUTATION}
    memory = Counter(held.untyped_storage().data_ptr() for held in weights.values() if held.numel())
    for name in written & weights.keys():
        if memory[weights[name].untyped_storage().data_ptr()] > 1:
            raise Unsupported(f"the program writes to {name}, whose memory another buffer shares")

    placeholders = module.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    leaves = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    state = [node for node in specs if node not in leaves and specs[node].target in written]
    inputs = [traced.describe_input(node) for node in leaves]
    places = {node: Value(source="input", index=index) for index, node in enumerate(leaves)}
    places |= {node: Value(source="state", index=index) for index, node in enumerate(state)}

    results = _Results(module, places)
    returned = list(zip(operand(module.graph.output_node()), out_specs, strict=True))
    by_target = {specs[node].target or node.name: place for node, place in places.items()}
    for node, spec in returned:
        if spec.kind != OutputKind.USER_OUTPUT:
            results.add_write(node, by_target[str(spec.target)])
    outputs = results.add_outputs(
        [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT], writes_in_place
    )
    module.graph.output_node().args = (tuple(results.nodes),)

    passed = []
    for node, described in zip(leaves, inputs, strict=True):
        if described.kind != "constant":
            passed.append(node)
            continue
        for user in list(node.users):
            user.args, user.kwargs = torch.fx.map_arg(
                (user.args, user.kwargs),
                lambda arg, node=node: specs[node].arg.value if arg is node else arg,  # type: ignore[misc]
            )
        module.graph.erase_node(node)
    held = [node for node in specs if node not in leaves and node not in state]
    passed += state
    for node in reversed(held + passed):
        if node is not (first := next(iter(module.graph.nodes))):
            first.prepend(node)
    for node in passed:
        if isinstance(value := node.meta["val"], torch.Tensor) and not is_dense(value):
            node.meta["val"] = arrange(value, axis_order(value))
    module.graph.eliminate_dead_code()
    module.recompile()

    values = [weights[str(specs[node].target)].detach().clone() for node in state]
    signature = Signature(
        inputs=inputs,
        state=[str(specs[node].target) for node in state],
        results=results.described,
        outputs=outputs,
        symbols=traced.input_symbols(leaves, program.range_constraints),
        guards=guards,
        argument_names=names,
        input_tree=pytree.treespec_dumps(program.call_spec.in_spec),
        output_tree=pytree.treespec_dumps(program.call_spec.out_spec),
        named_tuples=traced.named_tuples(program.call_spec.in_spec, program.call_spec.out_spec),
    )
    flat = Flat(assemble_flat(module, [specs[node] for node in held], program), signature, values)
    if examples:
        given = program.call_spec.in_spec.flatten_up_to(examples)
        flat.program.example_inputs = (tuple(flat.inputs(given)), {})
    return flat


class _Results:
    """Collects the tensors that the flat program must return."""

    def __init__(self, module: GraphModule, places: dict[Node, Value]) -> None:
        self.graph = module.graph
        self.places = places
        self.written: dict[Node, Value] = {}
        self.nodes: list[Node] = []
        self.described: list[Result] = []
        self.indices: dict[Node, int] = {}

    def add_write(self, node: Node, place: Value) -> None:
        self._append(node, place)
        self.written[node] = place

    def add_outputs(self, nodes: list[Any], views_see_writes: bool) -> list[Output]:
        """Runtimes return fresh, dense tensors, so views that matter are taken afterwards."""
        stops = self.written if views_see_writes else {}
        chains = {node: _view_chain(node, stops) for node in nodes if is_tensor(node)}
        for chain in chains.values():
            _infer_requested_strides(chain)
        sharers = Counter(chain[0] for chain in chains.values())
        outputs = []
        for node in nodes:
            if not is_tensor(node):
                outputs.append(Output(**dict(self._scalar(node))))
                continue
            root, *views = chains[node]
            shared = root in self.places or root in stops or sharers[root] > 1
            if node in self.written or (not shared and is_dense(node.meta["val"])):
                root, views = node, []
            place = self.places.get(root) or (self.written if root is node else stops).get(root)
            place = place or Value(source="result", index=self._index(root))
            outputs.append(Output(**dict(place), views=self._views(views)))
        return outputs

    def _views(self, nodes: list[Node]) -> list[View]:
        views: list[View] = []
        for node in nodes:
            if node.target is operator.getitem:
                views[-1].item = node.args[1]  # type: ignore[assignment]
                continue
            args = [
                list(map(self._scalar, arg)) if isinstance(arg, list | tuple) else self._scalar(arg)
                for arg in node.args[1:]
            ]
            kwargs = {key: self._scalar(arg) for key, arg in node.kwargs.items()}
            views.append(View(operator=str(node.target), args=args, kwargs=kwargs))
        return views

    def _scalar(self, value: Any) -> Value:
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return Value(source="torch", value=traced.torch_name(value))
        if not isinstance(value, Node):
            plain = str(value) if isinstance(value, torch.device) else value
            return Value(source="constant", value=plain)
        if value in self.places:
            return self.places[value]
        if not isinstance(value.meta.get("val"), traced.SYMBOLIC):
            return self._scalar(value.meta.get("val"))
        return Value(source="number", index=self._index(value))

    def _index(self, node: Node) -> int:
        if node not in self.indices:
            self.indices[node] = len(self.nodes)
            self._append(node, None)
        return self.indices[node]

    def _append(self, node: Node, writes: Value | None) -> None:
        value, aten = node.meta["val"], torch.ops.aten
        with self.graph.inserting_before(self.graph.output_node()):
            if isinstance(value, traced.SYMBOLIC):
                options: dict[str, Any] = {
                    "dtype": _NUMBER_DTYPES[type(value)],
                    "device": torch.device("cpu"),
                }
                node = self.graph.call_function(aten.scalar_tensor.default, (node,), options)
                tensors = (n.meta["val"] for n in self.graph.nodes if is_tensor(n))
                node.meta["val"] = value = next(tensors).new_empty((), **options)
            elif node.op == "placeholder" or node in self.nodes:
                node = _cloned(node)
        static = all(isinstance(size, int) for size in (*value.shape, *value.stride()))
        self.described.append(
            Result(
                name=f"result{len(self.nodes)}",
                strides=list(value.stride()) if static and is_dense(value) else None,
                writes=writes,
                **traced.tensor_fields(value),
            )
        )
        self.nodes.append(node)


def _cloned(node: Node) -> Node:
    with node.graph.inserting_before(node.graph.output_node()):
        clone = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    clone.meta["val"] = node.meta["val"]
    return clone


def _view_chain(node: Node, stops: dict[Node, Value]) -> list[Node]:
    """The node that owns the memory, then each view on the way to `node`."""
    chain = [node]
    while node not in stops:
        view: Any = node.args[0] if node.target is operator.getitem else node
        if not getattr(view.target, "is_view", False) or view.target.namespace != "aten":
            break
        if any(map(is_tensor, pytree.tree_leaves((view.args[1:], dict(view.kwargs))))):
            break
        chain += [operand(view)] if view is node else [view, operand(view)]
        node = operand(view)
    return chain[::-1]


def _infer_requested_strides(chain: list[Node]) -> None:
    """Rewritten graphs record no true strides, and ask for a memory format where it matters."""
    requested = False
    for node in chain:
        requested |= node.target in _COPIES and "memory_format" in node.kwargs
        if requested and node.kwargs.get("memory_format") != torch.preserve_format:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
            with inferring(fake_mode_of(args)):
                node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _writes_in_place(module: GraphModule) -> bool:
    return any(
        isinstance(node.target, OpOverload) and schema(node.target).is_mutable
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
    )
