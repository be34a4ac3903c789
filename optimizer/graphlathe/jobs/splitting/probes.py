"""What a real runtime cannot do, beyond what its profile says."""

import logging
import operator
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from graphlathe.backends.conforming import doubt
from graphlathe.backends.onnx.convert import write_onnx
from graphlathe.backends.onnxruntime.load import start
from graphlathe.backends.protocol import backend_of
from graphlathe.catalog.runtimes import ONNXRUNTIME
from graphlathe.errors import Unsupported
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import is_foreign, is_random, is_tensor, tensors_in, value, viewed
from graphlathe.partition.capabilities import inner_nodes
from graphlathe.partition.flow import Flow, is_number, symbols_in
from graphlathe.partition.names import name_of
from graphlathe.partition.pieces import export, extract
from graphlathe.partition.plan import Piece, counted
from graphlathe.support.torch_private import OpOverload, has_kernel
from graphlathe.support.wording import root_cause

log = logging.getLogger("graphlathe")
_RANDOM = "it draws random numbers, which would be other numbers there"
_READS_MEMORY = ("aten.as_strided", "aten._reshape_alias", "aten.sym_stride", "aten.sym_storage")


def _tied_to_memory(flow: Flow) -> dict[Node, str]:
    """Operators that read strides, and the views under them: a copy would change what they see."""
    tied = {}
    for node in flow.operators:
        if name_of(node.target).startswith(_READS_MEMORY):
            chain = [node]
            for x in node.all_input_nodes:
                while source := viewed(x):
                    chain.append(x)
                    x = source
            tied.update(dict.fromkeys(chain, "it depends on how PyTorch lays out memory"))
    return tied


def cuda_refusals(flow: Flow, exported_on_cuda: bool) -> dict[Node, str]:
    refused = _tied_to_memory(flow)
    for node in flow.operators:
        for inner in (node, *inner_nodes(node)):
            if is_random(inner) and not exported_on_cuda:
                refused[node] = _RANDOM
            elif isinstance(inner.target, OpOverload) and not _has_cuda_kernel(inner.target):
                refused[node] = f"{name_of(inner.target)} has no CUDA kernel"
    return refused


def _has_cuda_kernel(target: OpOverload) -> bool:
    # A CPU-only build registers none, and can only be making a dry run.
    if torch.version.cuda is None and target.namespace == "aten":
        return True
    return has_kernel(target, "CUDA")


def onnx_refusals(flow: Flow, refused: dict[Node, str], whole: ExportedProgram) -> dict[Node, str]:
    """Converts and loads one call of each kind: no list would stay true across releases."""
    ONNXRUNTIME.require()
    found, table = _tied_to_memory(flow), backend_of(ONNXRUNTIME).operators()
    kinds: dict[str, list[Node]] = {}
    for node in counted(flow.operators):
        touched = (node, *node.all_input_nodes)
        if is_random(node):
            found[node] = _RANDOM
        elif is_foreign(node):
            found[node] = "control flow and custom operators stay in PyTorch"
        elif not tensors_in(node) or any(symbols_in(x) - flow.input_symbols for x in touched):
            found[node] = "it checks the data, or its size depends on it"
        elif reason := table and doubt(node, table):
            found[node] = f"on ONNX Runtime, {reason}"
        elif node not in refused and node not in found:
            kinds.setdefault(_kind(node), []).append(node)
    pending = [[nodes[0] for nodes in kinds.values()]] if kinds else []
    while pending:
        nodes = pending.pop()
        if (failure := _onnx_failure(flow.graph, nodes, whole)) and len(nodes) > 1:
            pending += [nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]]
        elif failure:
            why = f"ONNX Runtime cannot run it ({failure[:160]})"
            found.update(dict.fromkeys(kinds[_kind(nodes[0])], why))
    return found


def _kind(node: Node) -> str:
    def describe(given: Any) -> Any:
        if is_tensor(given):
            return value(given).dtype, value(given).dim()
        return given if isinstance(given, str | bool | torch.dtype) else type(given)

    return f"{node.target} {map_aggregate((node.args, node.kwargs), describe)}"


def _onnx_failure(graph: Graph, nodes: Sequence[Node], whole: ExportedProgram) -> str | None:
    """The nodes side by side, at the tuned sizes, each on inputs of its own."""
    probe = Graph(graph.fake_mode, graph.sizes)
    end = probe.fx.output(())

    def stand_in(x: Node) -> Any:
        if is_number(x):
            return graph.tuned(value(x)) if isinstance(value(x), int | torch.SymInt) else 1.0
        with probe.fx.inserting_before(None):
            given = probe.fx.placeholder(f"given_{len(probe.fx.nodes)}")
        sizes = [graph.tuned(size) for size in value(x).shape]
        with graph.fake_mode:
            given.meta["val"] = torch.empty(sizes, dtype=value(x).dtype)
        return given

    results = []
    try:
        with probe.before(end):
            for node in nodes:
                args, kwargs = map_arg((node.args, node.kwargs), stand_in)
                new = probe.call(node.target, *args, **kwargs)
                items = [] if is_tensor(new) else [item.args[1] for item in node.users]
                results += [probe.call(operator.getitem, new, i, val=value(new)[i]) for i in items]
                results += [new] if is_tensor(new) else []
        end.args = (tuple(results),)
        flow = Flow(probe)
        part = extract(flow, Piece("probe", True, flow.operators), numbers_cross=False)
        program = export(part, whole, None, [None] * len(part.inputs))
        with tempfile.TemporaryDirectory() as folder:
            write_onnx(program, Path(folder))
            start(Path(folder), {})
    except Unsupported:
        raise
    except Exception as error:  # The exporter and the runtime raise their own kinds.
        log.debug("an ONNX probe failed", exc_info=True)
        return root_cause(error)
    return None
