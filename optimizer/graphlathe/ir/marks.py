"""What passes note on nodes. A mark reads as a mapping from nodes, and is copied with its node."""

from typing import TYPE_CHECKING, TypedDict

import torch
from torch.export.graph_signature import InputSpec, OutputSpec
from torch.fx import GraphModule, Node

from graphlathe.support.strides import Order

if TYPE_CHECKING:
    from graphlathe.ir.graph import Graph


class Mark[T]:
    def __init__(self, name: str) -> None:
        self._key = f"graphlathe {name}"

    def __contains__(self, node: Node) -> bool:
        return self._key in node.meta

    def __getitem__(self, node: Node) -> T:
        return node.meta[self._key]

    def __setitem__(self, node: Node, value: T) -> None:
        node.meta[self._key] = value

    def get(self, node: Node, default: T | None = None) -> T | None:
        return node.meta.get(self._key, default)

    def pop(self, node: Node) -> T | None:
        return node.meta.pop(self._key, None)


class Flag(Mark[bool]):
    def add(self, node: Node) -> None:
        self[node] = True


class Site(TypedDict):
    """An operator's name in the upload, and the order that each moved argument now has."""

    name: str
    orders: dict[str, list[int]]


CONSTANT = Mark[torch.Tensor]("constant")
# A branch of a `cond`, and its operands on the way out. Other bodies stay modules.
BODY: Mark["Graph"] = Mark("body")
OPERANDS = Mark[list[Node]]("operands")
MODULE = Mark[GraphModule]("module")
SPEC = Mark[InputSpec]("spec")
OUTPUT_SPECS = Mark[list[OutputSpec]]("output specs")
# How an input lies in memory, and for an input of a region, the node that it stands for.
ORDER = Mark[Order | None]("order")
OUTSIDE = Mark[Node]("outside")
SITE = Mark[Site]("site")
ERASED = Flag("erased")
# No rule may match it. KEPT: on request. UNKNOWN: a custom operator, until a user has VOUCHED.
FROZEN, KEPT, UNKNOWN, VOUCHED = map(Flag, ("frozen", "kept", "unknown", "vouched"))
# The layout pass's verdict on a node that stays as written; the others are REORDERED.
CHANNELS_LAST = Mark[bool]("channels last")
REORDERED = Flag("reordered")
# The gathered windows of a convolution that runs as a matrix product.
WINDOWS = Flag("windows")
# For splitting: no input reaches it; its tensor is not strided.
FIXED, SPARSE = Flag("fixed"), Flag("sparse")
