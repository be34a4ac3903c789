"""Finds the operators that a kernel can apply to its results as it writes them."""

from collections.abc import Collection, Sequence

from torch.fx import Node

from graphlathe.backends.native.lowering.state import State
from graphlathe.backends.native.tensors.tensor import Indices, reindexed
from graphlathe.ir.families import LAYER_FAMILIES, Family
from graphlathe.ir.nodes import (
    aten,
    axes_of,
    family,
    is_pointwise,
    is_tensor,
    operand,
    rank,
    shape,
    short_name,
)

_LONGEST = 16
_DEQUANTIZE = "dequantize_per_tensor"
_SAME = (aten.contiguous.default, aten.clone.default)
_INVERTIBLE = (aten.reshape.default, aten.permute.default, aten.roll.default, *_SAME)


def epilogues(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each layer, the nodes that follow it. Where two could have a node, the later one does."""
    found: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    for node in reversed(nodes):
        if node.op == "call_function" and family(node) in {*LAYER_FAMILIES, Family.POOL}:
            found[node] = _followers(node, taken)
            taken.update(found[node])
    return found


def _followers(head: Node, taken: Collection[Node]) -> list[Node]:
    """As far as only the last of them is read from outside."""
    members, best = [head], 0
    while len(members) <= _LONGEST:
        open_ends = [x for x in members if not set(x.users).issubset(members)]
        if len(open_ends) == 1 and can_end(members[-1]):
            best = len(members)
        reader = min((r for x in open_ends for r in x.users if r not in members), default=None)
        if reader is None or reader in taken or not is_tensor(reader):
            break
        moves = reader.target in _INVERTIBLE and len(open_ends) == len(open_ends[0].users) == 1
        alike = all(shape(x) == shape(reader) for x in reader.all_input_nodes if x in members)
        if not (moves or (alike and (can_end(reader) or short_name(reader) == _DEQUANTIZE))):
            break
        members.append(reader)
    return members[1:best]


def followed(state: State, nodes: Sequence[Node], indices: Indices) -> Indices:
    """Where the element at `indices` is once it has passed these nodes."""
    for node in nodes:
        if node.target is aten.reshape.default:
            indices = reindexed(indices, state.shape(operand(node)), state.shape(node))
        elif node.target is aten.permute.default:
            indices = [indices[axis] for axis in operand(node, 1)]
        elif node.target is aten.roll.default:
            indices, sizes = list(indices), state.shape(node)
            for shift, axis in zip(
                operand(node, 1), axes_of(operand(node, 2), rank(node)), strict=True
            ):
                indices[axis] = (indices[axis] + shift % sizes[axis]) % sizes[axis]
    return indices


def can_end(node: Node) -> bool:
    """Not a dequantize, since its readers want the bytes."""
    return is_pointwise(node) or short_name(node) in ("prelu", "quantize_per_tensor")


def can_follow(node: Node) -> bool:
    """A roll of the flattened tensor, or by a dynamic amount, cannot be followed."""
    return node.target is not aten.roll.default or (
        len(node.args) > 2 and bool(node.args[2]) and len(node.all_input_nodes) == 1
    )
