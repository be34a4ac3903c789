"""Divides a flat program into what has kernels, and what is left to PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import sympy
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.contents import WHOLE
from graphlathe.backends.native.lowering.simpler import simplify_for
from graphlathe.backends.native.lowering.walk import order_of, refusal
from graphlathe.bundles.manifest import Symbol
from graphlathe.bundles.traced import input_symbols
from graphlathe.bundles.wiring import Step, Wiring
from graphlathe.ir.cost import flops
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import module_path, operand, operator_name, short_name
from graphlathe.partition import pieces
from graphlathe.partition.flow import Flow, symbols_in
from graphlathe.partition.plan import counted, split
from graphlathe.report import Fallback


@dataclass
class Portion:
    """A graph that becomes one function."""

    name: str
    graph: Graph
    # The outputs that are made by changing a few entries of an input, with that input.
    in_place: dict[int, int] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> dict[str, Symbol]:
        return input_symbols(self.graph.inputs, {})

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        named = {str(each): each for node in self.graph.inputs for each in symbols_in(node)}
        return [named[name] for name in self.sizes]


@dataclass
class Division:
    portions: list[Portion]
    # These are empty if all of it has kernels.
    fallbacks: list[Fallback] = field(default_factory=list)
    programs: dict[str, ExportedProgram] = field(default_factory=dict)
    wiring: Wiring | None = None


def divide(
    program: ExportedProgram,
    isa: InstructionSet,
    custom_ops: Sequence[str],
    writes: Sequence[Sequence[int]],
) -> Division:
    graph = pieces.open_flat(program, {})
    whole, samples = Portion(WHOLE, graph), program.example_inputs[0]
    graph.sizes = {
        symbol: (
            (samples[at.input] if at.axis is None else samples[at.input].shape[at.axis]) - at.offset
        )
        // at.scale
        for symbol, at in zip(whole.symbols, whole.sizes.values(), strict=True)
    }
    reasons: dict[Node, str | None] = {}

    def refused(node: Node) -> str | None:
        if node not in reasons:
            reasons[node] = refusal(graph, node, isa, whole.symbols)
        return reasons[node]

    simplify_for(graph, refused)
    flow = Flow(graph)
    lacking = {node: reason for node in flow.operators if (reason := refused(node))}
    if lacking:
        return _with_fallbacks(program, flow, lacking, custom_ops)
    results = operand(graph.output)
    whole.in_place = {at: to for at, to in writes if _updates(results[at], graph.inputs[to])}
    return Division([whole])


def _updates(result: Node, given: Node) -> bool:
    """As a cache is filled. Nothing else may read what was there."""
    readers = [reader for reader in given.users if short_name(reader) != "sym_size"]
    only = readers == [result] and short_name(result) in ("index_copy", "index_put")
    operands: list[Node] = []
    map_arg(result.args, operands.append)
    return only and operands[0] is given and given not in operands[1:]


def _with_fallbacks(
    program: ExportedProgram, flow: Flow, lacking: dict[Node, str], custom_ops: Sequence[str]
) -> Division:
    graph, plan, division, steps = flow.graph, split(flow, lacking), Division([]), []
    for number, piece in enumerate(plan.pieces):
        part = pieces.extract(flow, piece, numbers_cross=True)
        name = f"{WHOLE}_{number}" if piece.accelerated else piece.name
        if piece.accelerated:
            division.portions.append(Portion(name, part.graph))
        else:
            division.programs[f"{name}.pt2"] = pieces.export(
                part, program, None, [None] * len(part.graph.inputs)
            )
        steps.append(
            Step(
                name=name,
                side="accelerator" if piece.accelerated else "fallback",
                program=f"{name}.pt2" * (not piece.accelerated),
                device="cpu",
                sizes=list(part.sizes.values()),
                inputs=[node.name for node in part.inputs],
                outputs=[node.name for node in part.outputs],
                orders=[list(order_of(node)) for node in part.outputs],
            )
        )
    names = ([node.name for node in side] for side in (graph.inputs, operand(graph.output)))
    division.wiring = Wiring(
        device="cpu", inputs=next(names), steps=steps, results=next(names), custom_ops=[*custom_ops]
    )
    division.fallbacks = [
        Fallback(
            node=node.name,
            operator=operator_name(node),
            module=module_path(node),
            reason=plan.reasons[node],
            flops=flops(graph, node),
        )
        for node in counted(sorted(plan.reasons))
    ]
    return division
