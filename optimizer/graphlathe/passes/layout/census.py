"""Counts the transposes that a channels-last backend needs for a graph as it is written.

Convolution, pooling and resizing run channels-last there, so permutes directly around them are
free. Elementwise operators, concatenations and reductions follow their neighbours where that
saves bytes. Everything else, reshapes included, runs as written.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import CHANNELS_LAST, FROZEN, ORDER, REORDERED, WINDOWS
from graphlathe.ir.nodes import (
    is_tensor,
    module_path,
    operator_name,
    rank,
    source_line,
)
from graphlathe.ir.shapes import moving
from graphlathe.passes.layout.frames import Frame
from graphlathe.passes.layout.handlers import RESHAPE, has_handler
from graphlathe.passes.layout.problem import Problem, Use, Value
from graphlathe.passes.layout.solve import improve
from graphlathe.report import Transpose
from graphlathe.support.strides import Order, channels_last
from graphlathe.support.torch_private import OpOverload

# In operators, between a transpose and what forces it.
_NEARBY = 40


@dataclass
class Census:
    transposes: list[Transpose]
    channels_last: set[Node]
    missing_handlers: list[str]

    def as_counted(self, counted: Sequence[Transpose], graph: Graph) -> "Census":
        """With a converted file's transposes, explained by the nearest estimates of their size."""
        nodes = {node.name: node for node in graph.fx.nodes}
        places = {name: place for place, name in enumerate(nodes)}
        expected: dict[int, list[Transpose]] = defaultdict(list)
        for estimate in self.transposes:
            expected[estimate.bytes].append(estimate)
        explained = []
        for found in counted:
            here, alike = places.get(found.node, 0), expected[found.bytes]
            nearest = min(alike, key=lambda x: abs(places.get(x.node, 0) - here), default=None)
            if nearest and abs(places.get(nearest.node, 0) - here) <= _NEARBY:
                alike.remove(nearest)
                explained.append(nearest)
            else:
                node = nodes.get(found.node)
                cause = (
                    f"the converter needs it for {operator_name(node) if node else 'an operator'}"
                )
                source = source_line(node) if node else None
                explained.append(found.model_copy(update={"forced_by": cause, "source": source}))
        return replace(self, transposes=explained)


def census(graph: Graph, strides: bool = False) -> Census:
    """With `strides`, the backend takes inputs in the order that they have in memory."""
    found = Census([], set(), [])
    missing = set()
    for part in graph.with_bodies():
        problem = _as_a_backend_runs_it(part, strides)
        for value in problem.values.values():
            # Gathering a convolution's windows is part of its kernel, and stays channels-last.
            if value.node in WINDOWS:
                continue
            found.transposes += [
                _explain(part, problem, value, uses) for uses in value.conversions().values()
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


def _as_a_backend_runs_it(graph: Graph, strides: bool) -> Problem:
    problem = Problem(graph, eager=False, counting=True)
    problem.read_outputs(graph)
    for node in graph.inputs if strides else ():
        if node in problem.values and ORDER.get(node) == channels_last(4):
            problem.values[node].maker.port.fixed = ORDER[node]
    able = [(frame, frame.flexible, frame.either) for frame in problem.frames]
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
    for frame, flexible, either in able:
        frame.flexible, frame.either = flexible, either
    return problem


def _insisting(problem: Problem, first: Use, order: Order) -> Frame:
    """The nearest operator from `first` on that cannot take `order`. Those between only follow."""
    downstream = first is not first.value.maker
    pending, seen = [(first, order)], set()
    for use, wanted in islice(pending, _NEARBY):
        frame = use.port.frame
        if frame in seen or moving(use.order(), use.value.sizes) == moving(wanted, use.value.sizes):
            continue
        if (plan := use.plan_for(wanted)) is None:
            return frame
        seen.add(frame)
        for own in problem.uses[frame]:
            if (own is own.value.maker) == downstream:
                ends = own.value.readers if downstream else [own.value.maker]
                pending += [(end, own.order(plan)) for end in ends]
    return first.port.frame


def _explain(graph: Graph, problem: Problem, value: Value, readers: list[Use]) -> Transpose:
    maker = _insisting(problem, value.maker, readers[0].order())
    reader = _insisting(problem, readers[0], value.maker.order())
    ends = {"placeholder": f"the input {maker.node.name}", "output": "an output"}
    first, second = (ends.get(x.node.op) or operator_name(x.node) for x in (maker, reader))
    # A convolution has no choice, so what stands against it is what a user could change.
    sides = [frame.node for frame in sorted((reader, maker), key=lambda frame: frame.must)]
    blamed = next((x for x in sides if x.op == "call_function"), readers[0].port.tensor)
    return Transpose(
        node=blamed.name,
        bytes=graph.bytes(value.node),
        forced_by=f"{second} needs another order than {first} gives",
        module=module_path(blamed),
        source=source_line(blamed),
    )
