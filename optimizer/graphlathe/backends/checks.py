"""What PyTorch raises an error for, and other runtimes answer or crash on.

A check becomes a flag that the files return. The operator is given a harmless value meanwhile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from graphlathe.backends.trust import SMALL, Table, Trust
from graphlathe.bundles.refusals import is_checked_by_the_bundle
from graphlathe.ir.graph import Graph
from graphlathe.ir.lookups import Lookup, lookups
from graphlathe.ir.nodes import arguments, dtype, is_tensor, module_path, operand, short_name
from graphlathe.ir.tracing import trace

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# Their results can be far larger than their operands.
_GROWING = ("mul", "square", "pow", "sum", "cumsum", "prod", "cumprod", "matmul")


class Check(NamedTuple):
    message: str
    # Adds the check ahead of the node, and gives its flag.
    insert: Callable[[Graph, Node], Node]


def needed(node: Node, table: Table, fixed: set[Node]) -> list[Check]:
    """What no input reaches is `fixed`, and was seen in the job's own check."""
    name, found = short_name(node), []
    if node in fixed:
        return []
    place = f"{name} in {module_path(node)}" if module_path(node) else name
    for index, lookup in enumerate(lookups(node)):
        static = lookup.indices in fixed and isinstance(
            lookup.length(lookup.table.meta["val"]), int
        )
        if not static and not is_checked_by_the_bundle(lookup):
            found.append(
                Check(f"an index of {place} is outside its table", partial(_in_range, index, table))
            )
    integral = is_tensor(node) and not dtype(node).is_floating_point
    if name in _DIVISIONS and integral and is_tensor(y := operand(node, 1)) and y not in fixed:
        found.append(Check(f"{place} divides an integer by zero", _no_zero_divisor))
    if name == "_assert_async":
        message = operand(node, 1) if len(node.args) > 1 else "an assertion fails"
        found.append(Check(message, _asserted))
    if table.trust(node) is Trust.SMALL:
        message = f"{place} meets a number past {SMALL}, where this runtime is not exact"
        found.append(Check(message, _small))
    return found


def _any(flags: Tensor) -> Tensor:
    return flags.to(torch.float32).sum() > 0


def _in_range(which: int, runtime: Table, graph: Graph, node: Node) -> Node:
    lookup: Lookup = lookups(node)[which]

    def clamped(indices: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        length = lookup.length(table)
        outside = (indices >= length) | (indices < (-length if lookup.from_the_end else 0))
        return torch.where(outside, torch.zeros_like(indices), indices), _any(outside)

    safe, flag = trace(graph, clamped, lookup.indices, lookup.table)
    if runtime.survives_any_index:
        return flag
    # By its place, since the same tensor may be the table, or index another axis.
    if (listed := arguments(node).get("indices")) is not None and not isinstance(listed, Node):
        places = [at for at, x in enumerate(listed) if is_tensor(x) and dtype(x).itemsize > 1]
        node.update_arg(1, [safe if at == places[which] else x for at, x in enumerate(listed)])
    else:
        names = list(arguments(node))
        node.update_arg(names.index("index" if "index" in names else "indices"), safe)
    return flag


def _no_zero_divisor(graph: Graph, node: Node) -> Node:
    def nonzero(y: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(y == 0, torch.ones_like(y), y), _any(y == 0)

    safe, flag = trace(graph, nonzero, operand(node, 1))
    node.update_arg(1, safe)
    return flag


def _asserted(graph: Graph, node: Node) -> Node:
    flag = trace(graph, lambda holds: _any(holds == 0), operand(node))
    node.update_arg(0, trace(graph, torch.ones_like, operand(node)))
    return flag


def _small(graph: Graph, node: Node) -> Node:
    def too_large(*args: Any, **kwargs: Any) -> Tensor:
        args = tuple(x.to(torch.float32) if isinstance(x, Tensor) else x for x in args)
        values = [x for x in args if isinstance(x, Tensor)]
        if short_name(node) in _GROWING:
            kwargs.pop("dtype", None)
            values.append(node.target(*args, **kwargs))  # type: ignore[operator]
        return sum((x.abs() >= SMALL).to(torch.float32).sum() for x in values) > 0  # type: ignore[return-value]

    return trace(graph, too_large, *node.args, **node.kwargs)
