"""Chooses the memory order of every tensor: classify, solve, then rewrite."""

from graphlathe.graph import Graph
from graphlathe.passes.layout.apply import apply_plans
from graphlathe.passes.layout.census import Census, census
from graphlathe.passes.layout.handlers import Handler, has_handler, register_handler
from graphlathe.passes.layout.problem import Problem
from graphlathe.passes.layout.regions import drop_regions_that_lose
from graphlathe.passes.layout.solve import greedy, min_cut
from graphlathe.pins import release
from graphlathe.rewrite import Context

__all__ = ["Census", "Handler", "census", "layout", "register_handler"]


def layout(graph: Graph, context: Context) -> None:
    if not context.allows("channels-last"):
        return
    for node in graph.nodes:
        if "unknown" in node.meta and has_handler(node):
            release(graph, node)
    problem = Problem(graph, context.eager)
    partitioner = context.options.partitioner
    (greedy if partitioner == "greedy" else min_cut)(problem)
    if context.tuner and not context.forces("channels-last"):
        drop_regions_that_lose(graph, problem, context)
    for frame in problem.frames:
        if frame.changed:
            context.record("channels-last", frame.node, partitioner)
    apply_plans(graph, problem)
