"""Plans one block of memory for all intermediate tensors, which share it over time."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphlathe.backends.native.tensors.expressions import Buffer
from graphlathe.backends.native.tensors.indices import Index, rounded_up, tuned

LINE = 64


@dataclass
class Slot:
    buffer: Buffer
    # The first and the last stage that use it.
    first: int
    last: int
    # Its offset at the tuned sizes, and the slots that live at the same time and lie below it.
    offset: int = 0
    above: Sequence["Slot"] = ()

    @property
    def size(self) -> Index:
        return rounded_up(self.buffer.count * self.buffer.type.bytes, LINE) * LINE


def plan(uses: Sequence[Sequence[Buffer]]) -> list[Slot]:
    """From each stage's buffers, slots in rising order. The largest are placed first."""
    slots: dict[Buffer, Slot] = {}
    for stage, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.home == "arena":
                slots.setdefault(buffer, Slot(buffer, stage, stage)).last = stage
    sizes = {buffer: max(tuned(slot.size), LINE) for buffer, slot in slots.items()}
    live: list[list[Slot]] = [[] for _ in uses]

    def rivals(slot: Slot) -> list[Slot]:
        found = {
            other.buffer: other for stage in live[slot.first : slot.last + 1] for other in stage
        }
        return sorted(found.values(), key=lambda other: other.offset)

    for slot in sorted(slots.values(), key=lambda slot: -sizes[slot.buffer]):
        for other in rivals(slot):
            if slot.offset + sizes[slot.buffer] <= other.offset:
                break
            slot.offset = max(slot.offset, other.offset + sizes[other.buffer])
        for living in live[slot.first : slot.last + 1]:
            living.append(slot)
    for slot in slots.values():
        slot.above = [other for other in rivals(slot) if other.offset < slot.offset]
    return sorted(slots.values(), key=lambda slot: slot.offset)
