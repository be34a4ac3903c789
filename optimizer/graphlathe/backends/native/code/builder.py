"""Writes one LLVM function: vectors, loops, branches and memory."""

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import BOOL, F32, I8, I32, I64, POINTER, Type, Value


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._code, self._type = first.code, first.type
        self._place = self._code.on_stack(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._code.emit(self._type, f"load {self._type}, {self._place}")

    @value.setter
    def value(self, new: Any) -> None:
        self._code.do(f"store {self._code.value(new, self._type)}, {self._place}")


class Builder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.lanes = isa, isa.lanes
        self.vector = F32 * isa.lanes
        self.parameters: list[Value] = []
        # What the function needs of its module.
        self.declarations: set[str] = set()
        # Values that have been computed on every way to this point.
        self.known: ChainMap[Any, Any] = ChainMap()
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def parameter(self, kind: Type) -> Value:
        self.parameters.append(Value(self, kind, f"%p{len(self.parameters)}"))
        return self.parameters[-1]

    def definition(self, name: str, result: Value | None = None, apart: bool = False) -> str:
        """`apart` promises that its pointers never reach the same memory."""
        given = (str(p).replace("ptr", "ptr noalias") if apart else str(p) for p in self.parameters)
        head = f"define {result.type if result else 'void'} @{name}({', '.join(given)}) #0 {{"
        return "\n".join([head, *self._stack, *self._lines, f"ret {result or 'void'}", "}"])

    def emit(self, kind: Type, instruction: str) -> Value:
        self._count += 1
        self._lines.append(f"%v{self._count} = {instruction}")
        return Value(self, kind, f"%v{self._count}")

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, given: Any, kind: Type) -> Value:
        """A number or a scalar as a value with at least the lanes of `kind`."""
        if not isinstance(given, Value):
            return Value(self, kind, kind.literal(given))
        if given.type.lanes >= kind.lanes:
            return given
        if (key := (given.text, given.type, kind.lanes)) not in self.known:
            wide = Value(self, given.type * kind.lanes, "poison").with_lane(0, given)
            self.known[key] = wide.shuffled([0] * kind.lanes)
        return self.known[key]

    def alike(self, *given: Any, lanes: int = 1) -> list[Value]:
        kinds = [each.type for each in given if isinstance(each, Value)] or [I64]
        kind = kinds[0] * max(lanes, *(each.lanes for each in kinds))
        return [self.value(each, kind) for each in given]

    def listed(self, numbers: Sequence[Any], kind: Type) -> Value:
        elements = ", ".join(f"{kind} {kind.literal(number)}" for number in numbers)
        return Value(self, kind * len(numbers), f"<{elements}>")

    def variable(self, first: Any, kind: Type = I64) -> Variable:
        return Variable(self.value(first, kind))

    def on_stack(self, kind: Type, count: int = 1) -> Value:
        self._count += 1
        self._stack.append(f"%v{self._count} = alloca {kind}, i32 {count}, align 64")
        return Value(self, POINTER, f"%v{self._count}")

    def call(self, name: str, result: Type | None, *given: Value, varying: bool = False) -> Value:
        """A function of this module or of the C library. `varying` is C's `...`."""
        taken = [str(each.type) for each in given]
        signature = ", ".join([taken[0], "..."] if varying else taken)
        self.declarations.add(f"declare {result or 'void'} @{name}({signature})")
        text = f"call {result or 'void'} ({signature}) @{name}({', '.join(map(str, given))})"
        if result is not None:
            return self.emit(result, text)
        self.do(text)
        return self.value(0, I64)

    def intrinsic(self, name: str, *given: Any) -> Value:
        """One whose operands and result are of one type."""
        values = self.alike(*given)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)

    def load(self, place: Value, kind: Type, mask: Value | None = None) -> Value:
        """A vector of pointers gathers. Lanes outside `mask` are not read, and give zero."""
        if kind.bits == 1:
            return self.load(place, I8 * kind.lanes, mask).differs(0)
        if mask is None and place.type.lanes == 1:
            return self.emit(kind, f"load {kind}, {place}, align {kind.bytes}")
        name = "load" if place.type.lanes == 1 else "gather"
        return self._masked(name, kind, kind, [place], mask, [self.value(0, kind)])

    def store(self, place: Value, value: Value, mask: Value | None = None) -> None:
        value = value.to(I8) if value.type.bits == 1 else value
        if mask is None and place.type.lanes == 1:
            self.do(f"store {value}, {place}, align {value.type.bytes}")
        else:
            name = "store" if place.type.lanes == 1 else "scatter"
            self._masked(name, None, value.type, [value, place], mask, [])

    def _masked(
        self,
        name: str,
        result: Type | None,
        kind: Type,
        before: list[Value],
        mask: Value | None,
        after: list[Value],
    ) -> Value:
        name = f"llvm.masked.{name}.{kind.suffix}.{before[-1].type.suffix}"
        mask = self.value(mask or 1, BOOL * kind.lanes)
        return self.call(name, result, *before, self.value(kind.bytes, I32), mask, *after)

    def prefetch(self, place: Value) -> None:
        """Into the second-level cache. The address need not be valid."""
        self.call("llvm.prefetch.p0", None, place, *(self.value(n, I32) for n in (0, 2, 1)))

    def frozen(self, value: Value) -> Value:
        """Memory that was never written may hold anything, but the same each time it is used."""
        return self.emit(value.type, f"freeze {value}")

    def in_order(self, value: Value, *kept: Value) -> Value:
        """The value, computed after the last one that passed here and before the next.

        It cannot take the register of one that is `kept`, which would cost a move back to its own.
        """
        register = "v" if self.isa.machine == "x86_64" else "w"
        places = ",".join([f"={register}", "0", *[register] * len(kept)])
        given = ", ".join(map(str, (value, *kept)))
        return self.emit(value.type, f'call {value.type} asm sideeffect "", "{places}"({given})')

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """Interleaves the chains written within. None may read what another stores.

        A core looks only a few dozen instructions ahead, which is too few to overlap long chains.
        """
        start = len(self._lines)
        yield
        lines, levels = self._lines[start:], dict[str, int]()
        if any(line.startswith("br ") for line in lines):
            return
        ranks = []
        for line in lines:
            name, gives, rest = line.partition(" = ")
            if gives:
                levels[name] = 1 + max(
                    (levels.get(x, 0) for x in re.findall(r"%v\d+", rest)), default=0
                )
            ranks.append(levels[name] if gives else len(lines))
        self._lines[start:] = [lines[at] for at in sorted(range(len(lines)), key=ranks.__getitem__)]

    @contextmanager
    def loop(self, start: Any, end: Any, step: Any = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < end):
            index = counter.value
            yield index
            counter.value = self.emit(I64, f"add nsw {index}, {self.value(step, I64).text}")

    @contextmanager
    def repeat_while(self, condition: Any) -> Iterator[None]:
        top = self._label()
        self.do(f"br label %{top}\n{top}:")
        with self._branch(condition(), top):
            yield

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        with self._branch(self.value(condition, BOOL), None):
            yield

    @contextmanager
    def _branch(self, condition: Value, back_to: str | None) -> Iterator[None]:
        assert condition.type.lanes == 1, "lanes cannot branch apart"
        inside, after = self._label(), self._label()
        self.do(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.do(f"br label %{back_to or after}\n{after}:")

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"
