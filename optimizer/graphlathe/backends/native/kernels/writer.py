"""Writes the code of indices and expressions, as scalars or as vectors, inside a kernel's loops."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.builder import Builder
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import F32, I64, POINTER, Type, Value
from graphlathe.backends.native.tensors.expressions import Buffer, Expression, Fold
from graphlathe.backends.native.tensors.indices import (
    Atom,
    Counter,
    Derived,
    Index,
    Size,
    Sum,
    bounds,
    counters_of,
    is_below,
    is_nonnegative,
    larger,
    rewritten,
    rounded_up,
    smaller,
    stride_of,
    terms_of,
)

# What a read gets where it is not to happen.
ZEROS = "@zeros"
DATA = f"{ZEROS} = internal constant [64 x i64] zeroinitializer, align 64"
# A longer sum is added up in parts, so that its rounding error stays small.
_LONGEST_SUM = 128


@dataclass(frozen=True)
class Lanes:
    """A counter that has a value in each lane, from `start` on. Only `count` of them count."""

    start: Index
    count: Index


class Writer(Builder):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.sizes = self.parameter(POINTER)
        # Each becomes a parameter when it is first used.
        self.buffers: dict[Buffer, Value] = {}
        # What a kernel has just computed, for the operators that are fused into its write.
        self.pending: Value | None = None
        self._lane = Counter(isa.lanes)
        self._bound: dict[Atom, Value | Lanes | Index] = {}
        # Where reads may happen: everywhere, or under a scalar and a vector condition.
        self._allowed: tuple[Value | None, Value | None] = (None, None)

    def bind(self, value: Value, extent: Index | None = None) -> Index:
        """A value from 0 to below `extent` as an index."""
        counter = Counter(extent)
        self._bound[counter] = value
        return counter.index

    @contextmanager
    def each(
        self, start: Index, end: Index, extent: Index | None = None, step: int = 1
    ) -> Iterator[Index]:
        if isinstance(once := end - start, int) and 0 < once <= step:
            yield start
            return
        with self.loop(self.index(start), self.index(end), step) as value:
            yield self.bind(value, end if extent is None else extent)

    def run(
        self, start: Index, extent: Index, full: bool = False, counter: Counter | None = None
    ) -> Index:
        """An index with `start` in its first lane. Unless `full`, lanes past `extent` are off."""
        counter = counter or Counter(extent)
        self._bound[counter] = Lanes(
            start, self.lanes if full else smaller(extent - start, self.lanes)
        )
        return counter.index

    def vectors(
        self,
        extent: Index,
        body: Callable[[Index], None],
        first: Index = 0,
        last: Index | None = None,
    ) -> None:
        """Call `body` with each `run` below `extent`, or with those from `first` to `last`."""
        last = rounded_up(extent, self.lanes) if last is None else last
        whole = extent // self.lanes
        if whole != 0:
            with self.each(first, smaller(last, whole), whole) as block:
                body(self.run(block * self.lanes, extent, full=True))
        if extent % self.lanes != 0:
            with self.when(self.holds(whole - first, last - first)):
                body(self.run(whole * self.lanes, extent))

    def holds(self, index: Index, size: Index) -> Any:
        """Whether 0 <= index < size."""
        tests = [] if is_nonnegative(index) else [self.index(index) >= 0]
        tests += [] if is_below(index, size) else [self.index(index) < self.index(size)]
        return reduce(lambda left, right: left & right, tests) if tests else True

    def index(self, index: Index) -> Value:
        if not isinstance(index, Sum):
            return self.value(index, I64)
        if index not in self.known:
            # What the innermost loop does not change comes first, so that it can be hoisted.
            terms = sorted(index.terms.items(), key=lambda term: _newest(term[0]))
            parts = [math.prod(map(self._atom, atoms), start=factor) for atoms, factor in terms]
            self.known[index] = reduce(lambda total, part: total + part, parts)
        return self.known[index]

    def _atom(self, atom: Any) -> Any:
        if isinstance(atom, Counter):
            bound = self._lane_numbers() if atom is self._lane else self._bound[atom]
            if isinstance(bound, Lanes):
                return self.index(bound.start) + self._lane_numbers()
            return bound if isinstance(bound, Value) else self.index(bound)
        if atom not in self.known:
            self.known[atom] = self._size(atom) if isinstance(atom, Size) else self._derived(atom)
        return self.known[atom]

    def _lane_numbers(self) -> Value:
        return self.listed(range(self.lanes), I64)

    def _size(self, size: Size) -> Value:
        if size.formula is not None:
            return self.index(size.formula)
        return self.load(self.sizes.offset(size.place, I64), I64)

    def _derived(self, atom: Derived) -> Value:
        right = self.index(atom.right)
        if atom.kind == "given":
            return self.evaluate(atom.left).to(I64).at_most(right - 1).at_least(0)
        left = self.index(atom.left)
        if atom.kind in ("min", "max"):
            return left.at_most(right) if atom.kind == "min" else left.at_least(right)
        right = right if isinstance(atom.right, int) else right.at_least(1)
        if is_nonnegative(atom.left):
            left, right = self.alike(left, right)
            return self.emit(
                left.type, f"{'udiv' if atom.kind == '//' else 'urem'} {left}, {right.text}"
            )
        quotient = (left < 0).choose(left - right + 1, left) // right
        return quotient if atom.kind == "//" else left - quotient * right

    def pointer(self, buffer: Buffer) -> Value:
        if buffer not in self.buffers:
            self.buffers[buffer] = self.parameter(POINTER)
        return self.buffers[buffer]

    def address(self, base: Value, offset: Index, kind: Type = F32) -> Value:
        """The constant part stands apart, where an instruction can hold it."""
        constant = terms_of(offset).get((), 0)
        if (key := (base.text, offset - constant)) not in self.known:
            self.known[key] = base.offset(self.index(key[1]) if key[1] != 0 else 0, kind)
        return self.known[key].offset(constant, kind)

    def _runs_in(self, counters: frozenset[Counter]) -> Counter | None:
        return next((each for each in counters if isinstance(self._bound.get(each), Lanes)), None)

    def mask(self, run: Counter | None) -> Value | None:
        lanes = self._bound[run] if run else None
        if not isinstance(lanes, Lanes) or lanes.count == self.lanes:
            return None
        if isinstance(lanes.count, int):
            return self.listed([lane < lanes.count for lane in range(self.lanes)], Type("i1", 1))
        if lanes not in self.known:
            count = self.index(lanes.count).at_least(0).to(Type("i32", 32))
            self.known[lanes] = self.listed(range(self.lanes), count.type) < count
        return self.known[lanes]

    def _access(self, base: Value, offset: Index, kind: Type) -> tuple[Value, Counter | None]:
        """One pointer or a vector of them, and the run if the lanes differ."""
        if (run := self._runs_in(counters_of(offset))) is None:
            return self.address(base, offset, kind), None
        lanes = self._bound[run]
        assert isinstance(lanes, Lanes)
        lane = self._lane if lanes.count == self.lanes else Counter(lanes.count)
        spread = rewritten(offset, lambda atom: lanes.start + lane.index if atom is run else None)
        stride = None if run in counters_of(spread) else stride_of(spread, lane)
        if stride not in (0, 1):
            return base.offset(self.index(offset), kind), run
        first = rewritten(spread, lambda atom: 0 if atom is lane else None)
        return self.address(base, first, kind), run if stride else None

    def read(self, base: Value, offset: Index, kind: Type = F32) -> Value:
        place, run = self._access(base, offset, kind)
        here, lanes = self._allowed
        mask = self.mask(run)
        for condition in (lanes, here) if place.type.lanes > 1 else (lanes,) * bool(run):
            mask = mask & condition if mask and condition else mask or condition
        if lanes and not run:  # The one address is read if any lane wants it.
            any_lane = maths.across_lanes(lanes, lambda left, right: left | right)
            here = here & any_lane if here else any_lane
        if here and place.type.lanes == 1:
            place = here.choose(place, Value(self, POINTER, ZEROS))
        return self.load(place, kind * (self.lanes if run else 1), mask)

    def write(self, target: Buffer | Value, offset: Index, value: Value) -> None:
        base = self.pointer(target) if isinstance(target, Buffer) else target
        place, run = self._access(base, offset, value.type * 1)
        if run is None and value.type.lanes > 1:
            value = value.lane(0)
        value = self.value(value, value.type * (self.lanes if run else 1))
        lanes = run and self._bound.get(run)
        count = lanes.count if isinstance(lanes, Lanes) and place.type.lanes == 1 else None
        if not isinstance(count, int) or count == self.lanes or self.isa.cheap_masks:
            return self.store(place, value, self.mask(run))
        done = 0
        while done < count:
            size = 1 << (count - done).bit_length() - 1
            part = value.shuffled([*range(done, done + size)]) if size > 1 else value.lane(done)
            self.store(place.offset(done, value.type * 1), part)
            done += size
        return None

    def evaluate(self, expression: Expression) -> Value:
        """A vector if it depends on a run, and otherwise a scalar."""
        guarded = (expression, *(each and each.text for each in self._allowed))
        key = expression if expression in self.known or not any(self._allowed) else guarded
        if key not in self.known:
            self.known[key] = self._evaluate(expression)
        return self.known[key]

    def _evaluate(self, expression: Expression) -> Value:
        parts, kind = expression.parts, expression.type
        match expression.kind:
            case "load" if parts[0].home == "pending":
                assert self.pending is not None
                return self.pending
            case "load":
                return self.read(self.pointer(parts[0]), parts[1], kind)
            case "number":
                return self.value(parts[1], kind)
            case "position":
                return self.index(parts[0]).to(kind)
            case "within":
                return self._within(*parts)
            case "reduce":
                return self._reduce(expression, *parts)
        given = [self.evaluate(x) if isinstance(x, Expression) else x for x in parts[1:]]
        lanes = max((x.type.lanes for x in given if isinstance(x, Value)), default=1)
        given = [self.value(x, x.type * lanes) if isinstance(x, Value) else x for x in given]
        result = self.value(parts[0](*given), kind)
        return Value(self, kind * result.type.lanes, result.text)

    def _within(self, index: Index, size: Index, inner: Expression, outside: Expression) -> Value:
        inside, before, sides = self.holds(index, size), self._allowed, []
        for condition, side in ((inside, inner), (~inside, outside)):
            allowed, wide = list(before), condition.type.lanes > 1
            allowed[wide] = condition & earlier if (earlier := allowed[wide]) else condition
            self._allowed = allowed[0], allowed[1]
            # An index that is read under this condition holds nowhere else.
            known = self.known
            self.known = known.new_child() if side.looks_up() else known
            sides.append(self.evaluate(side))
            self.known = known
        self._allowed = before
        reads_zero = inside.type.lanes == 1 and _is_zero_unless_read(inner)
        return (
            sides[0]
            if reads_zero and outside.parts[:1] in (("0",), ("0.0",))
            else inside.choose(*sides)
        )

    def hoist(self, expression: Expression, unbound: Sequence[Counter] = ()) -> None:
        """Compute here the reductions in it that need no counter that is yet to be bound."""
        if not expression.reduces or expression in self.known or expression.kind == "within":
            return
        if all(each in self._bound and each not in unbound for each in expression.counters):
            self.evaluate(expression)
            return
        inner = expression.parts[2] if expression.kind == "reduce" else ()
        for part in expression.parts:
            if isinstance(part, Expression):
                self.hoist(part, [*unbound, *inner])

    def _reduce(
        self, whole: Expression, fold: Fold, body: Expression, counters: Sequence[Counter]
    ) -> Value:
        self.hoist(body, counters)
        across = self._runs_in(whole.counters) is None
        kind, (*outer, last) = body.type * self.lanes, counters
        length = last.extent or 0

        def add(total: Any, at: Index, full: bool) -> None:
            with self.when(True):  # A scope, since the counter takes another value each time.
                self._bound[last] = at
                if across:
                    self.run(at * self.lanes, length, full, last)
                term = self.value(self.evaluate(body), kind)
                if across and (mask := self.mask(last)):
                    term = mask.choose(term, fold.start(kind))
                total.value = fold.combine(total.value, term)

        def partial_result(first: Index, end: Index) -> Value:
            ways = 4 if not isinstance(end - first, int) or end - first >= 8 else 1  # type: ignore[operator]
            totals = [self.variable(fold.start(kind), kind) for _ in range(ways)]
            groups = (end - first) // ways
            with self.each(0, groups) as group:
                for way, total in enumerate(totals):
                    add(total, first + group * ways + way, True)
            if (end - first) % ways != 0:
                with self.each(first + groups * ways, end, length) as at:
                    add(totals[0], at, True)
            return reduce(fold.combine, (total.value for total in totals))

        def over(remaining: Sequence[Counter]) -> Value:
            total = self.variable(fold.start(kind), kind)
            if remaining:
                with self.loop(0, self.index(remaining[0].extent or 0)) as value:
                    self._bound[remaining[0]] = value
                    inner = over(remaining[1:])
                    total.value = fold.combine(total.value, inner)
                return total.value
            steps, most = length // self.lanes if across else length, 4 * _LONGEST_SUM
            short = isinstance(bounds(steps)[1], int) and is_below(steps, most + 1)
            with self.each(0, 1 if short else steps, step=1 if short else most) as first:
                part = partial_result(
                    first, steps if short else smaller(first + most, larger(steps, first))
                )
                total.value = fold.combine(total.value, part)
            if across and length % self.lanes != 0:
                add(total, steps, False)
            return total.value

        result = over(outer)
        for counter in counters:
            self._bound.pop(counter, None)
        return maths.across_lanes(result, fold.combine) if across else result


def _newest(atoms: Sequence[Atom]) -> float:
    serials = (counter.serial for atom in atoms for counter in atom.counters)
    return max(serials, default=-1) if atoms else math.inf


def _is_zero_unless_read(expression: Expression) -> bool:
    if expression.kind != "within":
        return expression.kind == "load"
    return expression.parts[3].parts[:1] in (("0",), ("0.0",)) and _is_zero_unless_read(
        expression.parts[2]
    )
