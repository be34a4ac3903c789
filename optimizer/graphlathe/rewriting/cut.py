"""Chooses which nodes switch to a proposed layout, by a minimum cut."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

# Two choices that are already made. Those that are open are numbered from 2.
ALWAYS, NEVER = 0, 1
# SciPy truncates capacities to int32 in silence, and adds opposing ones.
_MOST_CAPACITY = 2**30 - 1


class Term(NamedTuple):
    """Paid once if any of `switched` does switch while any of `kept` does not.

    One of the two sides holds a single choice.
    """

    price: int
    switched: Sequence[int]
    kept: Sequence[int]


def cheapest(count: int, terms: Iterable[Term]) -> set[int]:
    """The smallest set of the choices below `count` whose switching costs least."""
    edges, vertices = [], count
    for price, switched, kept in terms:
        if len(switched) == len(kept) == 1:
            edges.append((switched[0], kept[0], price))
        elif switched and kept:
            # By way of one more vertex, a conversion that several readers share is cut once.
            edges += [(choice, vertices, price) for choice in switched]
            edges += [(vertices, choice, price) for choice in kept]
            vertices += 1
    edges = [edge for edge in edges if edge[0] not in (edge[1], NEVER) and edge[1] != ALWAYS]
    if not edges:
        return set()
    tails, heads, prices = zip(*edges, strict=True)
    ends = np.array(tails, np.int32), np.array(heads, np.int32)
    network = coo_array((np.array(prices, np.float64), ends), shape=(vertices, vertices)).tocsr()
    scale = min(1, (_MOST_CAPACITY - 1) / network.data.max())
    network.data = np.ceil(network.data * scale).astype(np.int32)
    residual = network - maximum_flow(network, ALWAYS, NEVER).flow
    residual.eliminate_zeros()
    reached = breadth_first_order(residual, ALWAYS, return_predecessors=False)
    return {choice for choice in reached.tolist() if NEVER < choice < count}
