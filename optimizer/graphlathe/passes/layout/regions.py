"""Keeps a channels-last region only where timing on the device says that it pays."""

from functools import partial

from scipy.cluster.hierarchy import DisjointSet
from torch.fx import Node

from graphlathe.catalog.rules import Layout
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import ORDER, OUTSIDE
from graphlathe.ir.nodes import is_tensor, operand
from graphlathe.ir.pins import pin_outputs
from graphlathe.passes.layout.apply import apply_plans
from graphlathe.passes.layout.frames import Frame
from graphlathe.passes.layout.problem import Problem
from graphlathe.passes.layout.solve import min_cut
from graphlathe.rewriting.context import Context
from graphlathe.timing.tuning import fingerprint


def drop_regions_that_lose(graph: Graph, problem: Problem, context: Context) -> None:
    assert context.tuner is not None
    for frames in _regions(problem):
        nodes = _with_views(problem, frames)
        versions = {
            name: partial(_version, graph, nodes, context, name == "channels-last")
            for name in ("channels-last", "as written")
        }
        key = f"layout {context.options.portable}: {fingerprint(graph, nodes)}"
        if context.tuner.choose(key, versions) == "as written":
            context.refuse(Layout.CHANNELS_LAST, frames[0].node, "timing shows no gain")
            for frame in frames:
                frame.plan = tuple(sorted(frame.plan))


def _regions(problem: Problem) -> list[list[Frame]]:
    """The connected groups of changed nodes that hold a convolution or the like."""
    changed = [frame for frame in problem.frames if frame.changed]
    groups = DisjointSet(changed)
    for held in problem.values.values():
        ends = [use.port.frame for use in problem.ends(held) if use.port.frame.changed]
        for end in ends[1:]:
            groups.merge(ends[0], end)
    regions: dict[Frame, list[Frame]] = {}
    for frame in changed:
        regions.setdefault(groups[frame], []).append(frame)
    return [frames for frames in regions.values() if any(frame.must for frame in frames)]


def _with_views(problem: Problem, frames: list[Frame]) -> set[Node]:
    """The frames' nodes, with the permutes on their way in and out."""
    nodes = {frame.node for frame in frames}
    for frame in frames:
        nodes |= {port.tensor for port in frame.outputs}
        for use in problem.uses[frame]:
            for end in use.value.readers if use is use.value.maker else [use]:
                view = end.port.tensor
                while view in problem.views:
                    nodes.add(view)
                    view = operand(view)
    return nodes


def _version(graph: Graph, nodes: set[Node], context: Context, channels_last: bool) -> Graph:
    results = [
        node for node in sorted(nodes) if is_tensor(node) and not nodes.issuperset(node.users)
    ]
    part = graph.extract(nodes, results)
    for given in part.inputs:
        if OUTSIDE[given].op == "placeholder":
            ORDER[given] = ORDER.get(OUTSIDE[given])
    pin_outputs(part, range)
    if channels_last:
        problem = Problem(part, eager=True)
        min_cut(problem)
        apply_plans(part, problem)
    assert context.finish is not None
    context.finish(part, context)
    return part
