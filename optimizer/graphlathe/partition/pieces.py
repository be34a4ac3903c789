"""Opens a flat program as a graph, and makes a program of its own of each piece of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.bundles.wiring import SizeSource
from graphlathe.ir.assembly import assemble_flat, buffer_spec
from graphlathe.ir.functional import stored_tensors
from graphlathe.ir.graph import Decline, Graph, copy_node
from graphlathe.ir.marks import CONSTANT, FIXED, MODULE
from graphlathe.ir.nodes import aten, is_pure, is_tensor, operand, shape, value
from graphlathe.partition.flow import SIZE_QUERIES, Flow, is_number, symbols_in
from graphlathe.partition.plan import Piece
from graphlathe.support import torch_private as private
from graphlathe.support.strides import arrange


def open_flat(program: ExportedProgram, sizes: Mapping[sympy.Symbol, int]) -> Graph:
    """The program's nodes as they are, except that sizes are read off the inputs where they can
    be, so that no tensor has to cross a boundary for its shape alone."""
    graph = Graph(private.fake_mode_of([value(node) for node in program.graph.nodes]), sizes)
    stored = stored_tensors(program)
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    copies: dict[Node, Node] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and (target := targets[node.name]):
            copies[node] = graph.constant(stored[target].detach(), node.name)
        # What is left of these checks the inputs, which a bundle does before it runs anything.
        elif node.target is not aten._assert_tensor_metadata.default:
            new = copies[node] = copy_node(graph.fx, node, copies)
            if node.op == "get_attr":
                MODULE[new] = getattr(program.graph_module, node.target)
    for node in graph.nodes:
        if is_pure(node) and all(x in FIXED for x in node.all_input_nodes):
            FIXED.add(node)
    for node in graph.nodes:
        if node.target in SIZE_QUERIES and node.users and operand(node).op != "placeholder":
            graph.created = []
            try:
                with graph.before(node):
                    size = graph.size(private.expression(value(node)))
            except Decline:
                graph.prune(graph.created)
                continue
            if isinstance(size, Node):
                graph.replace({node: size})
    return graph


@dataclass
class Part:
    """A piece as a program. It takes `sizes`, then the values of `inputs`."""

    piece: Piece
    graph: Graph
    sizes: dict[str, SizeSource]
    inputs: list[Node]
    outputs: list[Node]

    @property
    def weights(self) -> list[Node]:
        return [node for node in self.graph.fx.nodes if node in CONSTANT]


def extract(flow: Flow, piece: Piece, numbers_cross: bool) -> Part:
    """Without `numbers_cross`, a dynamic size that no input has arrives as an empty tensor."""
    inside = set(piece.nodes)
    results = set(flow.graph.output.all_input_nodes)
    outputs = [
        node
        for node in piece.nodes
        if node in results or not inside.issuperset(flow.readers.get(node, ()))
    ]
    read = (x for node in piece.nodes for x in flow.reads[node] if x not in inside)
    inputs = list(dict.fromkeys(read))
    needed = _with_sizes(flow, piece.nodes)

    part = Graph(flow.graph.fake_mode, flow.graph.sizes)
    sizes = _missing_sizes(flow, inputs, needed)
    for (index, axis), size in sizes.items():
        held = size if numbers_cross else _carrier(part, size)
        part.fx.placeholder(f"size_{index}_{axis or 0}").meta["val"] = held
    names = [node.name for node in part.inputs]
    copies: dict[Node, Any] = {}
    for node in inputs:
        copies[node] = part.fx.placeholder(node.name)
        copies[node].meta["val"] = value(node)
    end = part.fx.output(())

    def copy(node: Node) -> Any:
        if node not in copies:
            with part.before(end):
                if node.op == "placeholder" or _reads_an_input_size(node):
                    copies[node] = part.size(private.expression(value(node)))
                else:
                    copies[node] = part.fx.node_copy(node, copy)
        return copies[node]

    for node in needed:
        copy(node)
    end.args = (tuple(copies[node] for node in outputs),)
    sources = [SizeSource(input=index, axis=axis, as_number=numbers_cross) for index, axis in sizes]
    return Part(piece, part, dict(zip(names, sources, strict=True)), inputs, outputs)


def _reads_an_input_size(node: Node) -> bool:
    return node.target is aten.sym_size.int and operand(node).op == "placeholder"


def _with_sizes(flow: Flow, nodes: list[Node]) -> list[Node]:
    """`nodes` and the numbers that they read, in order."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for x in pending.pop().all_input_nodes:
            if x not in found and (x in flow.sizes or (x.op == "placeholder" and is_number(x))):
                found.add(x)
                pending.append(x)
    return sorted(found)


def _missing_sizes(
    flow: Flow, inputs: list[Node], nodes: list[Node]
) -> dict[tuple[int, int | None], torch.SymInt]:
    """The sizes of the program's inputs that it takes to bind every symbol of these nodes."""
    if not flow.input_symbols:
        return {}
    wanted = set().union(*map(symbols_in, (*inputs, *nodes)))
    known = {size for node in inputs if is_tensor(node) for size in shape(node)}
    missing = {}
    for index, node in enumerate(flow.graph.inputs):
        for axis, size in (
            enumerate(value(node).shape) if is_tensor(node) else [(None, value(node))]
        ):
            formula = private.expression(size)
            if getattr(formula, "free_symbols", set()) & wanted and formula not in known:
                known.add(formula)
                missing[index, axis] = size
    return missing


def _carrier(graph: Graph, size: torch.SymInt) -> torch.Tensor:
    with private.inferring(graph.fake_mode):
        return torch.empty(size, 0)


def export(
    part: Part,
    whole: ExportedProgram,
    samples: Sequence[Any] | None,
    orders: Iterable[list[int] | None],
) -> ExportedProgram:
    """`orders` are those that the inputs' axes have in memory, for tools that trace it again."""
    flat, children = fx.Graph(), {}
    copies: dict[Node, Node] = {}
    weights, given = part.weights, part.graph.inputs
    for node in (*weights, *given):
        copies[node] = flat.placeholder(node.name)
        copies[node].target = copies[node].name
        copies[node].meta["val"] = value(node)
    for node, order in zip(given, orders, strict=True):
        if order is not None:
            with private.inferring(part.graph.fake_mode):
                copies[node].meta["val"] = arrange(value(node), order)
    for node in part.graph.fx.nodes:
        if node not in copies:
            new = copies[node] = flat.node_copy(node, copies.__getitem__)
            if new in MODULE:
                new.target = new.name
                children[new.name] = MODULE.pop(new)
    stored = {node: f"weight_{copies[node].name}" for node in weights}
    symbols = set().union(*map(symbols_in, copies))
    ranges = whole.range_constraints.items()
    return assemble_flat(
        fx.GraphModule(children, flat),
        [buffer_spec(copies[node], name) for node, name in stored.items()],
        whole,
        {name: CONSTANT[node] for node, name in stored.items()},
        range_constraints={size: ends for size, ends in ranges if size.free_symbols <= symbols},
        example_inputs=None if samples is None else (tuple(samples), {}),
    )
