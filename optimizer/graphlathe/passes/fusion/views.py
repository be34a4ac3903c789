"""Reduces a chain of reshapes and permutes to at most one permute."""

from torch.fx import Node

from graphlathe.catalog.rules import Fusion
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten, op, operand, shape, sole_reader
from graphlathe.ir.shapes import reshape_groups
from graphlathe.rewriting.chains import VIEWS, factors_of, views_before
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules

RULES = Rules()
# Converters have no transpose of higher rank.
_MOST_AXES = 6


@RULES.add(Fusion.VIEW_CHAINS, *VIEWS)
def one_permute(graph: Graph, node: Node, context: Context) -> Node | None:
    """Split, permute, merge. A reshape that only splits suits an input in any memory order."""
    if op(sole_reader(node)) in VIEWS:
        return None
    whole = views_before(node)
    for chain in (whole[start:] for start in range(len(whole) - 1)):
        x = operand(chain[0])
        permutes = sum(op(view) is aten.permute.default for view in chain)
        if not permutes or (factors := factors_of(chain)) is None:
            continue
        sizes, order = factors.result()
        if list(order) == sorted(order):
            return graph.reshape(x, shape(node))
        if len(sizes) <= _MOST_AXES and (permutes > 1 or _merges_first(graph, chain[0])):
            return graph.reshape(graph.permute(graph.reshape(x, sizes), order), shape(node))
        return None
    return None


def _merges_first(graph: Graph, view: Node) -> bool:
    """Whether a reshape merges some axes only to split them elsewhere."""
    if op(view) is not aten.reshape.default:
        return False
    before, after = reshape_groups(shape(operand(view)), shape(view), graph.general)
    return any(before.count(label) > 1 and after.count(label) > 1 for label in before)
