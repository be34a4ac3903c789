"""Runs neighbouring steps depth-first, so that a large tensor between them is never whole.

A thread takes its rows of the last step in bands. For each band, the earlier steps make just the
rows that it lacks, in memory of that thread which stays in the cache. Rows that the next band needs
too are moved to the front of that memory.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import I64, POINTER, Value
from graphlathe.backends.native.kernels.step import Part, Step, kernel_of
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index, larger, tuned

# In floats: a thread's share of a tensor that is worth it, all of a band, and a chain's weights.
_LARGE, _BAND, _WEIGHTS = 2**16, 2**15, 2**17


def chained(steps: Sequence[Step], isa: InstructionSet, threads: int) -> list[Step]:
    for maker, reader in pairwise(steps):
        # Each thread then reads the channels that it has just written.
        reader.by_columns |= reader.follows_columns and maker.by_columns
    uses = Counter(buffer for step in steps for buffer in kernel_of(step, isa).buffers)
    chains: list[list[Step]] = []
    for step in steps:
        link = chains[-1][-1].fills if chains else None
        if (
            link in step.reads
            and uses[link] == 2
            and not (chains[-1][-1].by_columns and step.follows_columns)
            and tuned(link.count) > _LARGE * threads
            and _weights([*chains[-1], step], isa) <= _WEIGHTS
        ):
            chains[-1].append(step)
        else:
            chains.append([step])
    return [_Chain(chain, isa).step() if len(chain) > 1 else chain[0] for chain in chains]


def _weights(steps: Sequence[Step], isa: InstructionSet) -> int:
    buffers = {buffer for step in steps for buffer in kernel_of(step, isa).buffers}
    return sum(tuned(buffer.count) for buffer in buffers if buffer.home == "weight")


class _Chain:
    def __init__(self, steps: list[Step], isa: InstructionSet) -> None:
        self.steps, self.last = steps, steps[-1]
        self.kernels = [kernel_of(step, isa) for step in steps]
        self.band = self.last.row_unit
        while sum(self._room(2 * self.band)) <= _BAND + sum(self._room(1)) and self.band < 4096:
            self.band *= 2
        self.room = self._room(self.band)

    def _room(self, rows: int) -> list[int]:
        """The floats of each earlier step's results that so many of the last step's rows need."""
        found: list[int] = []
        for maker, reader in zip(self.steps[-2::-1], self.steps[:0:-1], strict=True):
            assert maker.fills
            unit = maker.row_unit * maker.pitch
            rows = (-(-reader.reads[maker.fills].most(rows) // unit) + 1) * maker.row_unit
            found.insert(0, -(-rows * maker.pitch // 16) * 16)
        return found

    def step(self) -> Step:
        scratch: Index = 0
        for step in self.steps:
            scratch = larger(scratch, step.scratch)
        return Step(
            "depth-first " + ", ".join(step.name for step in self.steps),
            self.last.rows,
            1,
            self._write,
            products=sum(step.products for step in self.steps),
            work=sum(step.work for step in self.steps),
            scratch=sum(self.room) + scratch,
            row_unit=self.last.row_unit,
            module=max(self.steps, key=lambda step: tuned(step.work)).module,
            calls=self.kernels,
        )

    def _write(self, code: Writer, part: Part) -> None:
        # For each earlier step, the rows that its memory holds.
        held = [(code.variable(0), code.variable(0)) for _ in self.room]
        end = code.index(part.end_row)
        with code.loop(code.index(part.first_row), end, self.band) as top:
            work, moved = [(top, (top + self.band).at_most(end))], {}
            for number in reversed(range(len(self.room))):
                maker, (first, last) = self.steps[number], held[number]
                assert maker.fills
                low, high = self.steps[number + 1].reads[maker.fills].span(*work[0])
                unit, wanted = maker.row_unit * maker.pitch, work[0][0] < work[0][1]
                low = wanted.choose(low // unit * maker.row_unit, first.value)
                high = ((high + (unit - 1)) // unit * maker.row_unit).at_most(
                    code.index(maker.rows)
                )
                high = wanted.choose(high, last.value).at_least(last.value)
                memory, kept = part.scratch.offset(sum(self.room[:number])), last.value - low
                with code.when((kept > 0) & (low > first.value)):
                    source = memory.offset((low - first.value) * maker.pitch)
                    code.call("memmove", POINTER, memory, source, kept * (4 * maker.pitch))
                work.insert(0, (low.at_least(last.value), high))
                first.value, last.value = low, high
                moved[maker.fills] = memory.offset(-low * maker.pitch)
            for step, kernel, rows in zip(self.steps, self.kernels, work, strict=True):
                columns: list[Value] = [code.value(0, I64), code.index(step.columns)]
                pointers = [moved.get(x) or code.pointer(x) for x in kernel.buffers]
                own = part.scratch.offset(sum(self.room))
                with code.when(rows[0] < rows[1]):
                    code.call(kernel.name, None, code.sizes, *rows, *columns, own, *pointers)
