"""How the layout pass's time grows with the graph.

python -m benchmarks.layout_scaling
"""

import time

import torch

from benchmarks.common import print_columns, print_header, print_row
from graphlathe import Options
from graphlathe.ir.graph import Graph
from graphlathe.ir.pins import pin_outputs
from graphlathe.passes.layout import layout
from graphlathe.rewriting.context import Context, Traits
from graphlathe.support.collector import collector_paused
from graphlathe.support.torch_private import FakeTensorMode

aten = torch.ops.aten


def residual_chain(nodes: int) -> Graph:
    """Built directly, since exporting 100,000 nodes takes many minutes. It is one region."""
    graph = Graph(FakeTensorMode(), {})
    x = graph.fx.placeholder("x")
    x.meta["val"] = graph.fake_like(torch.empty(2, 8, 6, 6))
    weight = graph.constant(torch.randn(8, 8, 1, 1))
    while len(graph.fx.nodes) < nodes:
        y = graph.call(
            aten.convolution.default, x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        )
        tokens = graph.permute(
            graph.reshape(graph.call(aten.silu.default, y), [2, 8, 36]), (0, 2, 1)
        )
        tokens = graph.call(aten.layer_norm.default, tokens, [8])
        y = graph.reshape(graph.permute(tokens, (0, 2, 1)), [2, 8, 6, 6])
        gate = graph.call(aten.mean.dim, y, [2, 3], True)
        x = graph.call(aten.add.Tensor, x, graph.call(aten.mul.Tensor, y, gate))
    graph.fx.output([x])
    pin_outputs(graph, range)
    return graph


def main() -> None:
    print_header()
    print_columns(["Nodes", "Seconds", "Against the first", "Solver"])
    first = None
    for nodes in (10_000, 100_000):
        graph, context = residual_chain(nodes), Context(Options(), Traits(converted=True))
        start = time.perf_counter()
        with collector_paused():  # as in a job
            layout(graph, context)
        seconds = time.perf_counter() - start
        first = first or seconds
        solvers = {event.detail for event in context.report.rewrites}
        print_row([nodes, f"{seconds:.1f}", f"{seconds / first:.1f}", *solvers])


if __name__ == "__main__":
    main()
