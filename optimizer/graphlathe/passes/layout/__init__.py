"""Chooses the memory order of every tensor: classify, solve, then rewrite."""

from graphlathe.catalog.rules import Layout
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import UNKNOWN
from graphlathe.ir.pins import release
from graphlathe.passes.layout.apply import apply_plans
from graphlathe.passes.layout.census import Census, census
from graphlathe.passes.layout.handlers import Handler, has_handler, register_handler
from graphlathe.passes.layout.problem import Problem
from graphlathe.passes.layout.regions import drop_regions_that_lose
from graphlathe.passes.layout.solve import greedy, min_cut
from graphlathe.rewriting.context import Context

__all__ = ["Census", "Handler", "census", "layout", "register_handler"]


def layout(graph: Graph, context: Context) -> None:
    if not context.allows(Layout.CHANNELS_LAST):
        return
    for node in graph.nodes:
        if node in UNKNOWN and has_handler(node):
            release(graph, node)
    problem = Problem(graph, context.traits.eager)
    partitioner = context.options.partitioner
    (greedy if partitioner == "greedy" else min_cut)(problem)
    if context.tuner and not context.forces(Layout.CHANNELS_LAST):
        drop_regions_that_lose(graph, problem, context)
    for frame in problem.frames:
        if frame.changed:
            context.record(Layout.CHANNELS_LAST, frame.node, partitioner)
    converter = context.traits.converter
    apply_plans(graph, problem, follows_images=bool(converter and not converter.cancels_permutes))
