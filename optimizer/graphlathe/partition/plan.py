"""Splits a graph between an accelerator and the CPU."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from graphlathe.ir.families import SPATIAL, Family
from graphlathe.ir.nodes import family, is_tensor, operand, sole_reader, viewed
from graphlathe.partition.flow import Flow, components
from graphlathe.partition.names import name_of

INPUTS, OUTPUTS = "inputs", "outputs"
_TRANSPOSES = {"aten.permute", "aten.contiguous", "aten.clone"}
# Operators that want their channels on a given axis, and so are why a transpose is there.
_BY_CHANNEL = {*SPATIAL, Family.CHANNEL_NORM, Family.PIXELS}


@dataclass(eq=False)
class Piece:
    name: str
    accelerated: bool
    nodes: list[Node]


@dataclass
class Plan:
    """Pieces in the order in which they run, and why each operator on the CPU is there."""

    flow: Flow
    pieces: list[Piece]
    reasons: dict[Node, str] = field(default_factory=dict)

    def crossings(self) -> list[tuple[Node, str, str]]:
        """Each tensor that changes place, with both ends. The CPU's pieces are all one place."""
        piece_of = {node: piece for piece in self.pieces for node in piece.nodes}
        results = set(self.flow.graph.output.all_input_nodes)
        found = []
        for tensor in self.flow.bytes:
            source = piece_of.get(tensor)
            targets: list[Piece | None] = [piece_of[n] for n in self.flow.readers.get(tensor, ())]
            reached = {source if source and source.accelerated else None}
            for target in [*targets, None] if tensor in results else targets:
                if (place := target if target and target.accelerated else None) not in reached:
                    reached.add(place)
                    ends = source.name if source else INPUTS, target.name if target else OUTPUTS
                    found.append((tensor, *ends))
        return found

    def boundary_bytes(self) -> int:
        return sum(self.flow.bytes[tensor] for tensor, _, _ in self.crossings())

    def accelerated_count(self) -> int:
        return sum(piece.accelerated for piece in self.pieces)


def counted(nodes: Iterable[Node]) -> list[Node]:
    """Taking an item of a tuple is no operator to users."""
    return [node for node in nodes if node.target is not operator.getitem]


def split(flow: Flow, refused: Mapping[Node, str], min_size: int = 1) -> Plan:
    """`refused` says why the accelerator cannot run an operator. It gets the rest that it can."""
    reasons = dict(refused)
    for group in components(flow.operators, flow.bound):
        if len(group) > 1 and (cause := next((node for node in group if node in refused), None)):
            why = f"it shares a tuple or a data-dependent size with {name_of(cause.target)}"
            reasons.update({node: why for node in group if node not in refused})
    together = _attach_transposes(flow, reasons)
    supported = [node for node in flow.operators if node not in reasons]
    for group in components(supported, flow.links(supported)):
        if all(map(_moves_data, group)):
            reasons.update(dict.fromkeys(group, "it only rearranges data for the CPU"))

    ordered = []
    for stage, nodes in enumerate(flow.stages(lambda node: node not in reasons, together)):
        accelerated, size = bool(stage % 2), len(counted(nodes))
        if accelerated and size < min_size:
            why = f"its partition would have {size} of the {min_size} operators required"
            reasons.update(dict.fromkeys(nodes, why))
            accelerated = False
        ordered.append((accelerated, nodes))
    return Plan(flow, name_pieces(ordered, "accelerator", "fallback"), reasons)


def name_pieces(ordered: Iterable[tuple[bool, list[Node]]], on: str, off: str) -> list[Piece]:
    """Empty pieces go, and neighbours on the CPU become one."""
    pieces: list[Piece] = []
    for accelerated, nodes in ordered:
        if nodes and pieces and not accelerated and not pieces[-1].accelerated:
            pieces[-1].nodes += nodes
        elif nodes:
            pieces.append(
                Piece(f"{on if accelerated else off}_{len(pieces)}", accelerated, [*nodes])
            )
    for piece in pieces:
        piece.nodes.sort()
    return pieces


def _moves_data(node: Node) -> bool:
    return viewed(node) is not None or name_of(node.target) in _TRANSPOSES


def _attach_transposes(flow: Flow, reasons: dict[Node, str]) -> list[tuple[Node, Node]]:
    """A backend cancels a transpose only beside the operator that it serves."""
    bound = {node for group in flow.bound for node in group}
    together = []
    for node in flow.operators:
        if name_of(node.target) not in _TRANSPOSES or node in reasons or node in bound:
            continue
        # With a single input or a single reader, the pair cannot close a cycle.
        for other in filter(is_tensor, (sole_reader(node), operand(node))):
            if other in flow.before and family(other) in _BY_CHANNEL:
                if other in reasons:
                    reasons[node] = f"it transposes for {name_of(other.target)}, which falls back"
                else:
                    together.append((node, other))
                break
    return together
