"""Looks through chains of reshapes and permutes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten, op, operand, shape
from graphlathe.ir.shapes import Factors, reshape_groups

VIEWS = (aten.reshape.default, aten.permute.default)
LONGEST_CHAIN = 8


def axis_across(graph: Graph, view: Node, axis: int, downstream: bool = False) -> int | None:
    """Where an axis is on the view's other side, if it gets there whole."""
    if op(view) is aten.permute.default:
        return int(operand(view, 1).index(axis) if downstream else operand(view, 1)[axis])
    sizes = [shape(operand(view)), shape(view)]
    if 0 in sizes[0]:
        return None
    labels = reshape_groups(sizes[0], sizes[1], graph.general)
    here, there = labels if downstream else labels[::-1]
    label = here[axis]
    return there.index(label) if here.count(label) == there.count(label) == 1 else None


def resized(graph: Graph, view: Node, x: Node, axis: int, size: int) -> Node:
    """`view` again on `x`, which differs in one size: that of the view's `axis`."""
    if op(view) is aten.permute.default:
        return graph.permute(x, operand(view, 1))
    return graph.reshape(x, [size if at == axis else old for at, old in enumerate(shape(view))])


@dataclass
class Upstream:
    """The tensor behind views that nothing else reads and that leave one axis whole."""

    source: Node
    axis: int
    # From the source on, each with where the axis is in it.
    views: list[tuple[Node, int]]

    @classmethod
    def of(cls, graph: Graph, x: Node, axis: int) -> "Upstream":
        views: list[tuple[Node, int]] = []
        while op(x) in VIEWS and len(x.users) == 1 and len(views) < LONGEST_CHAIN:
            if (before := axis_across(graph, x, axis)) is None:
                break
            views.insert(0, (x, axis))
            x, axis = operand(x), before
        return cls(x, axis, views)

    def replay(self, graph: Graph, source: Node) -> Node:
        """The views on another source, which may have another size on the axis."""
        size = shape(source)[self.axis]
        for view, axis in self.views:
            source = resized(graph, view, source, axis, size)
        return source


def views_before(node: Node) -> list[Node]:
    """The chain of views that ends in `node`, in order; only `node` may have several readers."""
    chain = [node]
    while op(x := operand(chain[0])) in VIEWS and len(x.users) == 1 and len(chain) < LONGEST_CHAIN:
        chain.insert(0, x)
    return chain


def factors_of(chain: Sequence[Node]) -> Factors | None:
    factors = Factors(shape(operand(chain[0])))
    for view in chain:
        if op(view) is aten.permute.default:
            factors.permute(operand(view, 1))
        elif not factors.reshape(shape(view)):
            return None
    return factors
