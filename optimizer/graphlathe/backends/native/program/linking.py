"""Puts routines together as one module: kernels, stages, entry points and the weights' places."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

import torch

from graphlathe.backends.native.code.builder import Builder
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import BOOL, I8, I32, I64, POINTER, Value
from graphlathe.backends.native.kernels.step import Kernel, Step, kernel_of
from graphlathe.backends.native.kernels.writer import DATA, ZEROS
from graphlathe.backends.native.program import arena
from graphlathe.backends.native.program.threads import Field, Function, support
from graphlathe.backends.native.tensors.expressions import Buffer
from graphlathe.backends.native.tensors.indices import rounded_up, tuned

# A thread is worth waking for about this many vector instructions.
_TASK = 6000
_FEW_ROWS = 64


@dataclass
class Linked:
    """One routine's steps with their code, in the order of `Field.TIMES`."""

    entry: str
    steps: list[Step]
    kernels: list[Kernel]
    slots: list[arena.Slot]


class Module:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.definitions = {ZEROS: DATA}
        self.declarations: set[str] = set()
        self.weights: dict[Buffer, int] = {}
        self.weight_bytes = 0
        self.routines: list[Linked] = []
        for name, code, result in support(isa):
            self._define(name, code, result)

    def _define(self, name: str, code: Builder, result: Value | None = None) -> None:
        self.definitions[name] = code.definition(name, result)
        self.declarations |= code.declarations

    def add(self, entry: str, steps: Sequence[Step]) -> Linked:
        """`entry` takes a model, its tensors and its sizes, and gives 0, or 1 without memory."""
        kernels = [kernel_of(step, self.isa) for step in steps]
        slots = arena.plan([kernel.buffers for kernel in kernels])
        linked = Linked(entry, list(steps), kernels, slots)
        first = sum(len(routine.steps) + 1 for routine in self.routines)
        self.routines.append(linked)
        for kernel in [*kernels, *(inner for step in steps for inner in step.calls)]:
            self.definitions[kernel.name] = kernel.text
            self.declarations |= kernel.declarations
            for buffer in kernel.buffers:
                if buffer.home == "weight" and buffer not in self.weights:
                    self.weights[buffer] = self.weight_bytes
                    self.weight_bytes += (
                        tuned(rounded_up(buffer.count * buffer.type.bytes, 64)) * 64
                    )
        places = {slot.buffer: number for number, slot in enumerate(slots)}
        for number, (step, kernel) in enumerate(zip(steps, kernels, strict=True)):
            self._define(f"{entry}_task{number}", self._task(linked, step, kernel, places))
        stages = _stages(steps)
        for numbers in (each for each in stages if len(each) > 1):
            self._define(f"{entry}_tasks{numbers[0]}", self._in_turn(entry, numbers, first))
        self._define(f"{entry}_walk", self._walk(linked, stages, first))
        self._define(entry, *self._entry(linked))
        return linked

    def _function(self) -> Function:
        code = Function(self.isa)
        code.sizes = code.get(Field.SIZES, POINTER)
        return code

    def _task(
        self, linked: Linked, step: Step, kernel: Kernel, places: dict[Buffer, int]
    ) -> Builder:
        code = self._function()
        thread, task, tasks = (code.parameter(I64) for _ in range(3))
        rows, columns = code.index(step.rows), code.index(step.columns)
        units = (rows + (step.row_unit - 1)) // step.row_unit
        by_columns = code.value(step.by_columns, BOOL)
        if step.row_unit > 1 and not isinstance(step.rows, int):
            # Few rows wait for the weights, which each thread should then read a part of.
            usual = tuned(step.rows)
            by_columns = rows < (
                max(2 * usual, _FEW_ROWS) if step.by_columns else min(usual, _FEW_ROWS)
            )
        lead, other = by_columns.choose(columns, units), by_columns.choose(units, columns)
        led = tasks.at_most(lead).at_least(1)
        rest = (tasks // led).at_most(other).at_least(1)
        shares = [(lead, task // rest, led), (other, task % rest, rest)]
        first, second = [(n * at // of, n * (at + 1) // of) for n, at, of in shares]
        down, across = map(by_columns.choose, second, first), map(by_columns.choose, first, second)
        with code.when((task < led * rest) & (rows > 0) & (columns > 0)):
            ends = [(end * step.row_unit).at_most(rows) for end in down]
            scratch = code.get(Field.SCRATCH, POINTER).offset(
                thread * code.get(Field.SCRATCH_SIZE), I8
            )
            pointers = [self._pointer(code, linked, buffer, places) for buffer in kernel.buffers]
            code.call(kernel.name, None, code.sizes, *ends, *across, scratch, *pointers)
        return code

    def _pointer(
        self, code: Function, linked: Linked, buffer: Buffer, places: dict[Buffer, int]
    ) -> Value:
        if buffer.home == "weight":
            return code.get(Field.WEIGHTS, POINTER).offset(self.weights[buffer], I8)
        if buffer.home != "arena":
            return code.load(code.get(Field.TENSORS, POINTER).offset(buffer.place, I64), POINTER)
        memory = code.get(Field.MEMORY, POINTER)
        if _is_static(linked.slots):
            return memory.offset(linked.slots[places[buffer]].offset, I8)
        return memory.offset(code.load(memory.offset(places[buffer], I64), I64), I8)

    def _in_turn(self, entry: str, numbers: Sequence[int], first: int) -> Builder:
        code = self._function()
        given = [code.parameter(I64) for _ in range(3)]
        timed = code.get(Field.TIMES, POINTER).differs(0)
        for number in numbers:
            with code.when(timed):
                code.call("mark", None, code.model, code.value(first + number, I64))
            code.call(f"{entry}_task{number}", None, code.model, *given)
        return code

    def _walk(self, linked: Linked, stages: Sequence[Sequence[int]], first: int) -> Builder:
        code = self._function()
        thread, done = code.parameter(I64), code.value(0, I64)
        timed = code.get(Field.TIMES, POINTER).differs(0) & thread.equals(0)
        threads = code.get(Field.THREADS)
        for number, *more in stages:
            with code.when(False if more else timed):
                code.call("mark", None, code.model, code.value(first + number, I64))
            tasks = (code.index(linked.steps[number].work) // _TASK).at_most(threads).at_least(1)
            task = Value(code, POINTER, f"@{linked.entry}_task{'s' * bool(more)}{number}")
            done = code.call(
                "stage", I64, code.model, thread, code.value(number + 1, I64), tasks, done, task
            )
        with code.when(timed):
            code.call("mark", None, code.model, code.value(first + len(linked.steps), I64))
        return code

    def _entry(self, linked: Linked) -> tuple[Builder, Value]:
        code = Function(self.isa)
        tensors, code.sizes = code.parameter(POINTER), code.parameter(POINTER)
        code.set(Field.TENSORS, tensors)
        code.set(Field.SIZES, code.sizes)
        offsets, total = self._offsets(code, linked.slots)

        def largest(sizes: Iterator[Value]) -> Value:
            return reduce(Value.at_least, sizes, code.value(0, I64))

        scratch = largest(code.index(size) for size in {step.scratch for step in linked.steps})
        ready = code.call("reserve", BOOL, code.model, total, (scratch // 1024 + 1) * 4096)
        with code.when(ready):
            for number, offset in enumerate(offsets):
                code.store(code.get(Field.MEMORY, POINTER).offset(number, I64), offset)
            most = largest(code.index(work) for work in {step.work for step in linked.steps})
            walk = Value(code, POINTER, f"@{linked.entry}_walk")
            code.call("launch", None, code.model, walk, (most >= 2 * _TASK).to(I64))
        return code, (~ready).to(I32)

    def _offsets(self, code: Function, slots: Sequence[arena.Slot]) -> tuple[list[Value], Value]:
        """With dynamic sizes, slots keep their order, and the arena starts with their offsets."""
        if _is_static(slots):
            return [], code.value(
                max((slot.offset + tuned(slot.size) for slot in slots), default=0), I64
            )
        table = code.value(-(-len(slots) // 8) * 64, I64)
        starts: dict[Buffer, Value] = {}
        ends: dict[Buffer, Value] = {}
        for slot in slots:
            starts[slot.buffer] = reduce(
                Value.at_least, (ends[x.buffer] for x in slot.above), table
            )
            ends[slot.buffer] = starts[slot.buffer] + code.index(slot.size)
        return [*starts.values()], reduce(Value.at_least, ends.values(), table)

    def pack_weights(self, blob: torch.Tensor) -> None:
        """Into `weight_bytes` bytes."""
        for buffer, offset in self.weights.items():
            assert buffer.data is not None
            held = buffer.data()
            blob[offset : offset + held.nbytes].view(held.dtype).view(held.shape).copy_(held)


def _stages(steps: Sequence[Step]) -> list[list[int]]:
    """Neighbours that are too small to divide run in turn, since threads take time to meet."""

    def stage_of(number: int) -> int | None:
        work = steps[number].work
        return None if isinstance(work, int) and work < 2 * _TASK else number

    return [list(numbers) for _, numbers in groupby(range(len(steps)), stage_of)]


def _is_static(slots: Sequence[arena.Slot]) -> bool:
    return all(isinstance(slot.size, int) for slot in slots)
