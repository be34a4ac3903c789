"""Finds the values whose last bit matters, since an operator just ahead jumps or has a pole.

`floor(x / 0.1)` and `log(x + 1 + 1e-8)` change outright if their arithmetic is regrouped.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from torch.fx import Node

from graphlathe.ir.families import Family
from graphlathe.ir.nodes import (
    dtype,
    family,
    is_pointwise,
    is_tensor,
    operand,
    scalar,
    short_name,
)
from graphlathe.ir.sites import is_step

_POLES = {
    *("log", "log2", "log10", "log1p", "logit", "xlogy", "sqrt", "rsqrt", "reciprocal"),
    *("acos", "asin", "acosh", "atanh", "atan2", "erfinv", "lgamma", "digamma", "copysign"),
}
# These hand some of their operand's values on, unchanged.
_SELECTING = {
    *("pin", "getitem", "cat", "stack", "constant_pad_nd", "pad", "flip", "roll", "repeat"),
    *("index", "index_select", "gather", "amax", "amin", "clone", "contiguous"),
}
# A residual stream is one long elementwise chain, and what is far along it is not just ahead.
_FARTHEST = 48


def magnifier_of(node: Node) -> Node | None:
    """The operator just ahead that would magnify a rounding error in `node`, if there is one."""
    pairs = ((x, reader) for x in _chain(node, lambda x: x.users) for reader in x.users)
    return next((reader for x, reader in pairs if _magnifies(reader, x)), None)


def may_make_nan(node: Node) -> bool:
    """Whether `node`, or an operator just before it, gives NaN or infinity for some numbers."""
    chain = _chain(node, lambda x: x.all_input_nodes)
    return any(_has_pole(x, given) for x in chain for given in x.all_input_nodes)


def _chain(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    found, seen = [start], {start}
    for node in islice(found, _FARTHEST):
        yield node
        new = [x for x in neighbours(node) if x not in seen and _hands_on(x)]
        found += new
        seen.update(new)


def _hands_on(node: Node) -> bool:
    if node.op != "call_function" or (is_tensor(node) and not dtype(node).is_floating_point):
        return False
    name = short_name(node)
    picks = name in _SELECTING or name.startswith(("max_pool", "upsample_nearest"))
    return picks or is_pointwise(node) or family(node) is Family.VIEW


def _magnifies(reader: Node, x: Node) -> bool:
    return is_step(reader) or _has_pole(reader, x)


def _has_pole(reader: Node, x: Node) -> bool:
    name = short_name(reader)
    if name == "div":
        return operand(reader, 1) is x and scalar(x) is None
    if name == "pow" and operand(reader) is x:
        exponent = scalar(operand(reader, 1))
        return exponent is None or exponent < 0 or exponent % 1 != 0
    return name in _POLES
