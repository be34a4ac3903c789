"""Counts the transposes that a channels-last backend needs for a graph as it is written.

Convolution, pooling and resizing run channels-last there, so permutes directly around them are
free. Elementwise operators, concatenations and reductions follow their neighbours where that
saves bytes. Everything else, reshapes included, runs as written.
"""

from dataclasses import dataclass

from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import CHANNELS_LAST, FROZEN, REORDERED, WINDOWS
from graphlathe.ir.nodes import (
    aten,
    is_tensor,
    module_path,
    operand,
    operator_name,
    rank,
    source_line,
)
from graphlathe.passes.layout.handlers import RESHAPE, has_handler
from graphlathe.passes.layout.problem import Problem, Use, Value
from graphlathe.passes.layout.solve import improve
from graphlathe.report import Transpose
from graphlathe.support.strides import channels_last
from graphlathe.support.torch_private import OpOverload


@dataclass
class Census:
    transposes: list[Transpose]
    channels_last: set[Node]
    missing_handlers: list[str]


def census(graph: Graph) -> Census:
    found = Census([], set(), [])
    missing = set()
    for part in graph.with_bodies():
        problem = _as_a_backend_runs_it(part)
        for value in problem.values.values():
            # Gathering a convolution's windows is part of its kernel, and stays channels-last.
            if value.node in WINDOWS:
                continue
            found.transposes += [
                _explain(part, value, uses) for uses in value.conversions().values()
            ]
        found.channels_last |= _channels_last_nodes(part, problem)
        for frame in problem.frames:
            node = frame.node
            spatial = any(is_tensor(x) and rank(x) > 2 for x in node.all_input_nodes)
            known = frame.handler or has_handler(node) or (node in FROZEN and _is_aten(node))
            if isinstance(node.target, OpOverload) and frame.outputs and spatial and not known:
                missing.add(operator_name(node))
    found.missing_handlers = sorted(missing)
    return found


def _channels_last_nodes(graph: Graph, problem: Problem) -> set[Node]:
    """Nodes that the layout pass reordered, and those that read one without a transpose."""
    found = {frame.node for frame in problem.frames if CHANNELS_LAST.get(frame.node, frame.must)}
    found |= {node for node in graph.fx.nodes if node in REORDERED}
    transposed = {
        use.port.tensor
        for value in problem.values.values()
        for uses in value.conversions().values()
        for use in uses
    }
    for node in graph.fx.nodes:
        image = is_tensor(node) and rank(node) > 3 and node not in transposed
        if image and any(x in found and x not in transposed for x in node.all_input_nodes):
            found.add(node)
    return found


def _is_aten(node: Node) -> bool:
    return operator_name(node).startswith("aten.")


def _as_a_backend_runs_it(graph: Graph) -> Problem:
    problem = Problem(graph, eager=False)
    problem.read_outputs(graph)
    for frame in problem.frames:
        if frame.handler is RESHAPE or frame.tail or len(frame.plan) != 4:
            frame.flexible = False
        frame.either = True
    seeds = [
        (use.value, use.order())
        for frame in problem.frames
        if frame.must and frame.plan == channels_last(4)
        for use in problem.uses[frame]
    ]
    improve(problem, seeds)
    return problem


def _explain(graph: Graph, value: Value, readers: list[Use]) -> Transpose:
    maker, port = value.maker.port.frame.node, readers[0].port
    reader, place = port.frame.node, port.tensor
    while place.target in (aten.contiguous.default, aten.clone.default):
        place = operand(place)
    ends = {"placeholder": f"the input {maker.name}", "output": "an output"}
    first, second = (ends.get(node.op) or operator_name(node) for node in (maker, reader))
    blamed = next((n for n in (place, reader, maker) if source_line(n) or module_path(n)), reader)
    return Transpose(
        node=place.name,
        bytes=graph.bytes(value.node),
        forced_by=f"{second} needs another order than {first} gives",
        module=module_path(blamed),
        source=source_line(blamed),
    )
