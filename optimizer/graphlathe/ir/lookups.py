"""Where an operator takes positions from a tensor, and which positions PyTorch accepts."""

from typing import Any, NamedTuple

from torch.fx import Node

from graphlathe.ir.nodes import arguments, dtype, is_tensor, short_name, value
from graphlathe.support.torch_private import OpOverload

# Each has the arguments `dim` and `index`.
_ALONG_AN_AXIS = {
    *("index_select", "gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_reduce", "index_fill"),
}
_BY_AXIS = {"index", "_unsafe_index", "index_put", "_unsafe_index_put"}


class Lookup(NamedTuple):
    indices: Node
    table: Node
    # None stands for the flattened table.
    axis: int | None
    from_the_end: bool = False

    def length(self, table: Any) -> Any:
        """From a real or a traced tensor."""
        return table.numel() if self.axis is None or not table.dim() else table.shape[self.axis]


def lookups(node: Node) -> list[Lookup]:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return []
    name, given = short_name(node), arguments(node)
    if "embedding" in name:
        return [Lookup(given["indices"], given["weight"], 0)]
    if name in _ALONG_AN_AXIS:
        return [Lookup(given["index"], given["self"], given["dim"], name == "index_fill")]
    if name in ("take", "put"):
        return [Lookup(given["index"], given["self"], None, True)]
    found, axis = [], 0
    for index in given["indices"] if name in _BY_AXIS else ():
        # A mask stands for several axes, and holds no positions.
        is_mask = is_tensor(index) and dtype(index).itemsize == 1
        found += [Lookup(index, given["self"], axis, True)] * (is_tensor(index) and not is_mask)
        axis += value(index).dim() if is_mask else 1
    return found
