"""Lowers a flat program to XNNPACK, and counts in what is written."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from executorch import exir
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.exir.program import _program
from executorch.exir.schema import Frame, FrameList
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.backends.edge.backend import modules_of
from graphlathe.backends.executorch.merging import ends_of, merge_transposes, tensor_of
from graphlathe.ir.nodes import all_nodes, operand, short_name, tensors_in, value
from graphlathe.report import Fallback, Inventory, Transpose
from graphlathe.support.strides import axis_order
from graphlathe.support.torch_private import OpOverload, pytree

_Origin = tuple[str, str]
_ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "qint32": 4}


def lower(program: ExportedProgram, path: Path, merges: bool) -> Inventory:
    # Of what a node holds, this alone comes through all the passes as it is.
    for node, module in modules_of(program).items():
        node.meta["stack_trace"] = f'File "{module}", line 0, in {node.name}\n\n'
        node.meta.pop("nn_module_stack", None)
    graphs, write = [], xnnpack_preprocess.serialize_xnnpack_binary

    def written(graph: Any, constants: Any) -> Any:
        if merges and not program.range_constraints:
            merge_transposes(graph)
        graphs.append(graph)
        return write(graph, constants)

    # ExecuTorch has no hook between making XNNPACK's graph and writing it.
    with patch.object(xnnpack_preprocess, "serialize_xnnpack_binary", written):
        edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    origins, emit = _origins(edge.exported_program().graph_module), _program.emit_program
    # Its own `emit_stacktrace` fails on views.
    with patch.object(_program, "emit_program", lambda *a, **k: _named(emit(*a, **k), origins)):
        finished = edge.to_executorch()
    with path.open("wb") as file:
        finished.write_to_file(file)

    nodes = all_nodes(finished.exported_program().graph_module)
    kernels = [node for node in nodes if isinstance(node.target, OpOverload) and tensors_in(node)]
    transposes = [found for graph in graphs for found in _transposes(graph, origins)]
    transposes += [
        _transpose(_origin(node), value(node).nbytes) for node in kernels if _moves(node)
    ]
    return Inventory(
        size_bytes=path.stat().st_size,
        delegates=sum(map(_is_delegate, nodes)),
        transposes=transposes,
        outside=list(map(_outside, kernels)),
    )


def _origin(node: Node) -> _Origin:
    found = re.findall(r'File "([^"\n]*)", line 0, in (\w+)', node.meta.get("stack_trace") or "")
    return found[-1] if found else ("", "")


def _is_delegate(node: Node) -> bool:
    return short_name(node) == "executorch_call_delegate"


def _origins(module: torch.fx.GraphModule) -> dict[int, _Origin]:
    """By debug handle."""
    nodes = all_nodes(module)
    for node in filter(_is_delegate, list(nodes)):
        nodes += getattr(node.graph.owning_module, operand(node).target).original_module.graph.nodes
    named = (node for node in nodes if _origin(node)[1] and "debug_handle" in node.meta)
    return {node.meta["debug_handle"]: _origin(node) for node in named}


def _named(emitted: Any, origins: dict[int, _Origin]) -> Any:
    """Give each instruction a frame for every operator in it: module, debug handle and node."""
    for plan in emitted.program.execution_plan:
        (chain,), handles = plan.chains, emitted.debug_handle_map.get(plan.name, {})
        chain.stacktrace = []
        for place in range(len(chain.instructions)):
            own = [each for each in pytree.tree_leaves(handles.get(place)) if each in origins]
            frames = [Frame(origins[each][0], each, origins[each][1], "") for each in own]
            chain.stacktrace.append(FrameList(frames))
    return emitted


def _transposes(graph: Any, origins: dict[int, _Origin]) -> Iterator[Transpose]:
    """One that ExecuTorch has added belongs to what reads it, or else to what it reads."""
    owners: dict[int, _Origin] = {}
    for making in (True, False):
        for node in graph.xnodes:
            if origin := origins.get(node.debug_handle):
                owners |= dict.fromkeys(ends_of(node, making).values(), origin)
    for node in graph.xnodes:
        if isinstance(step := node.xnode_union, schema.XNNStaticTranspose):
            made = tensor_of(graph, step.output_id)
            width = _ITEM_BYTES.get(made.datatype.name.removeprefix("xnn_datatype_"), 1)
            beside = owners.get(step.output_id) or owners.get(step.input_id, ("", ""))
            yield _transpose(origins.get(node.debug_handle, beside), math.prod(made.dims) * width)


def _moves(node: Node) -> bool:
    if "dim_order" in short_name(node):
        return axis_order(value(node)) != axis_order(value(operand(node)))
    return short_name(node) in ("permute_copy", "transpose_copy", "t_copy")


def _transpose(origin: _Origin, size: Any) -> Transpose:
    return Transpose(node=origin[1], module=origin[0], bytes=int(size), forced_by="")


def _outside(node: Node) -> Fallback:
    module, name = _origin(node)
    reason = "XNNPACK does not take it"
    return Fallback(node=name, operator=short_name(node), module=module, reason=reason, flops=0)
