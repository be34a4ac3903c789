"""Grows fusion groups: connected operators that one loop nest can compute."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from graphlathe.ir.nodes import arguments, axes_of, is_tensor
from graphlathe.partition.flow import Flow, components
from graphlathe.partition.kinds import Kind
from graphlathe.partition.names import name_of
from graphlathe.partition.plan import Piece, Plan, counted, name_pieces
from graphlathe.support.strides import memory_order
from graphlathe.support.torch_private import OpOverload

# Past this, compiling takes long and registers spill.
MOST_OPERATORS = 64
# Shapes and strides that a run on the sample inputs had, by node name.
Recorded = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class _Loop:
    """The iteration space of a kernel. What is None is still free."""

    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    reduced: tuple[object, ...] | None

    def joined(self, other: "_Loop") -> "_Loop | None":
        small, large = sorted((self, other), key=lambda loop: (_count(loop), len(loop.shape)))
        if small.shape == large.shape:
            pairs = ((self.order, other.order), (self.reduced, other.reduced))
            if any(None not in pair and pair[0] != pair[1] for pair in pairs):
                return None
            return _Loop(self.shape, self.order or other.order, self.reduced or other.reduced)
        sizes = zip(reversed(small.shape), reversed(large.shape), strict=False)
        broadcasts = len(small.shape) <= len(large.shape) and all(a in (1, b) for a, b in sizes)
        follows = small.shape == tuple(
            size for axis, size in enumerate(large.shape) if axis not in (large.reduced or ())
        )
        return large if small.reduced is None and (broadcasts or follows) else None


def _count(loop: _Loop) -> int:
    return torch.Size(loop.shape).numel()


def grow(flow: Flow, kind_of: Callable[[Node], Kind], recorded: Recorded, least: int = 2) -> Plan:
    """The stages keep groups free of cycles, and their cuts keep the large tensors inside."""
    kinds = {node: kind_of(node) for node in flow.operators}
    units = components(flow.operators, flow.bound)
    # Only a tuple's producer and its items can enter a group as one.
    fusible = {
        node
        for unit in units
        if len(counted(unit)) == 1 and Kind.NOT_FUSIBLE not in map(kinds.__getitem__, unit)
        for node in unit
    }
    unit_of = {unit[0]: unit for unit in units}
    ordered = []
    for stage, nodes in enumerate(flow.stages(fusible.__contains__)):
        if stage % 2 == 0:
            ordered.append((False, nodes))
            continue
        for connected in components(nodes, flow.links(nodes)):
            heads = counted(connected)
            for run in _runs(heads, lambda node: _loop(node, kinds[node], recorded)):
                members = sorted(node for head in run for node in unit_of[head])
                for group in components(members, flow.links(members)):
                    ordered.append((len(counted(group)) >= least, group))
    return Plan(flow, name_pieces(ordered, "group", "eager"))


def _runs(nodes: list[Node], loop_of: Callable[[Node], _Loop]) -> Iterator[list[Node]]:
    """Consecutive nodes that share a loop. No path leaves such a run and comes back."""
    run, shared = nodes[:1], loop_of(nodes[0])
    for node in nodes[1:]:
        loop = loop_of(node)
        if (joined := shared.joined(loop)) and len(run) < MOST_OPERATORS:
            run, shared = [*run, node], joined
        else:
            yield run
            run, shared = [node], loop
    yield run


def _loop(node: Node, kind: Kind, recorded: Recorded) -> _Loop:
    first = next(filter(is_tensor, node.all_input_nodes), node)
    spanned = node if kind is Kind.ELEMENTWISE and is_tensor(node) else first
    tensor = recorded[spanned.name]
    reduced = None if kind is Kind.ELEMENTWISE else _reduced_axes(node, kind, tensor, recorded)
    return _Loop(tuple(tensor.shape), memory_order(tensor), reduced)


def _reduced_axes(
    node: Node, kind: Kind, x: torch.Tensor, recorded: Recorded
) -> tuple[object, ...] | None:
    given = arguments(node) if isinstance(node.target, OpOverload) else {}
    rank = x.dim()
    if kind is Kind.REDUCTION_TO_SIZE and is_tensor(node):
        kept = (1,) * (rank - recorded[node.name].dim()) + tuple(recorded[node.name].shape)
        return tuple(axis for axis in range(rank) if kept[axis] != x.shape[axis]) or None
    if "normalized_shape" in given:
        return tuple(range(rank - len(given["normalized_shape"]), rank))
    if "dim" in given or kind is Kind.REDUCTION:
        return tuple(sorted(axes_of(given.get("dim"), rank))) or None
    if given.get("running_mean") is not None and not given.get(
        "training", given.get("use_input_stats")
    ):
        return None  # with stored statistics, a norm reduces nothing
    return (name_of(node.target), given.get("num_groups"))


def kind_of_group(piece: Piece, kind_of: Callable[[Node], Kind]) -> Kind:
    return max(map(kind_of, piece.nodes), key=list(Kind).index)


def bytes_saved(flow: Flow, piece: Piece) -> int:
    """Alone, each operator reads its inputs and writes its result. A kernel touches each once."""
    inside = set(piece.nodes)

    def size(node: Node) -> int:
        return flow.graph.bytes(node) if is_tensor(node) else 0

    read = [x for node in piece.nodes for x in node.all_input_nodes]
    alone = sum(map(size, read)) + sum(map(size, piece.nodes))
    results = [node for node in piece.nodes if not inside.issuperset(node.users)]
    return alone - sum(map(size, {*read} - inside)) - sum(map(size, results))
