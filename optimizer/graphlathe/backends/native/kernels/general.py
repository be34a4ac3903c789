"""Computes any tensor into memory: elementwise chains, reductions, norms, lookups and copies."""

import math
from collections.abc import Callable, Sequence

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels.step import Part, Step
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import Expression
from graphlathe.backends.native.tensors.indices import (
    Counter,
    Derived,
    Index,
    Sum,
    counters_of,
    rounded_up,
    smaller,
    stride_of,
    terms_of,
    tuned,
    unflattened,
)
from graphlathe.backends.native.tensors.tensor import Indices, Place, Tensor, reindexed


class _Nest:
    """Loops over a tensor's elements in its source's order. The innermost is the vectors'."""

    def __init__(self, tensor: Tensor, place: Place, lanes: int) -> None:
        self._tensor, self._place = tensor, place
        self._axes = [axis for axis in tensor.order if tensor.shape[axis] != 1]
        self.loops = self._sizes = [tensor.shape[axis] for axis in self._axes] or [1]
        if period := self._period(self.loops):
            *outer, last = self.loops
            self.loops = (
                [*outer, last // period, period]
                if period % lanes and 2 * period > lanes
                else self.loops
            )
        # Lanes loop together, so they cannot span windows of different sizes.
        sums = (each.parts[2] for each in tensor.sample.walk() if each.kind == "reduce")
        ragged = any(counters_of(counter.extent) for counters in sums for counter in counters)
        while (
            not ragged
            and len(self.loops) > 1
            and (self.loops[-1] % lanes != 0 or tuned(self.loops[-1]) < 4 * lanes)
        ):
            merged = [*self.loops[:-2], self.loops[-2] * self.loops[-1]]
            if not self._steps_evenly(merged) and 4 * tuned(self.loops[-1]) > lanes:
                break
            self.loops = merged
        if not ragged and self._sums_along_memory(2 * lanes):
            self.loops = [*self.loops, 1]

    def _sums_along_memory(self, least: int) -> bool:
        """Whether lanes should run along what is reduced, and so make one result at a time."""
        counters, element, _ = self._probe(self.loops)
        sums = [
            x.parts for x in element.walk() if x.kind == "reduce" and counters[-1] in x.counters
        ]
        return bool(sums) and all(
            tuned(inner[-1].extent) >= least
            and all(stride_of(offset, inner[-1]) in (0, 1) for _, offset in body.loads())
            and any(stride_of(offset, counters[-1]) not in (0, 1) for _, offset in body.loads())
            for _, body, inner in sums
        )

    def at(self, indices: Indices, loops: Indices | None = None) -> tuple[Expression, Index]:
        """The element, and where it goes."""
        own = dict(
            zip(self._axes, reindexed(indices, loops or self.loops, self._sizes), strict=False)
        )
        whole = [own.get(axis, 0) for axis in range(len(self._tensor.shape))]
        return self._tensor[whole], self._place.offset(whole)

    def _probe(self, loops: Indices) -> tuple[list[Counter], Expression, list[Index]]:
        counters = [Counter(size) for size in loops]
        element, offset = self.at([counter.index for counter in counters], loops)
        indices = [part for each in element.walk() for part in each.parts if isinstance(part, Sum)]
        return counters, element, [offset, *indices]

    def _steps_evenly(self, loops: Indices) -> bool:
        counters, element, indices = self._probe(loops)
        return not element.reduces and all(stride_of(x, counters[-1]) is not None for x in indices)

    def _period(self, loops: Indices) -> int | None:
        """After how many steps of the last loop its addresses jump, as where heads are merged."""
        counters, _, indices = self._probe(loops)
        atoms = (atom for index in indices for product in terms_of(index) for atom in product)
        divisors = [
            atom.right
            for atom in atoms
            if isinstance(atom, Derived)
            and atom.kind in ("//", "%")
            and isinstance(atom.right, int)
            if stride_of(atom.left, counters[-1]) == 1 and loops[-1] % atom.right == 0
        ]
        return min(divisors, default=None)

    def written_along(self) -> int | None:
        """The outer loop that steps through the result's memory, if the innermost does not."""
        counters, element, (offset, *_) = self._probe(self.loops)
        strides = [stride_of(offset, counter) for counter in counters]
        turns = strides[-1] != 1 and 1 in strides and element.type == F32 and not element.reduces
        return strides.index(1) if turns else None


def general(tensor: Tensor, place: Place, lanes: int) -> Step:
    nest = _Nest(tensor, place, lanes)
    *outer, length = nest.loops
    if (turned := nest.written_along()) is not None:
        height, outer[turned] = outer[turned], rounded_up(outer[turned], lanes)

    def write(code: Writer, part: Part) -> None:
        with code.each(part.first_row, part.end_row, rows) as row:
            at = unflattened(row, outer)
            if turned is None:
                code.hoist(nest.at([*at, Counter(length).index])[0])
                code.vectors(
                    length, lambda run: one(code, [*at, run]), part.first_column, part.end_column
                )
            else:
                with code.each(part.first_column, part.end_column, columns) as block:
                    square(code, at, turned, block * lanes)

    def one(code: Writer, at: Indices) -> None:
        element, offset = nest.at(at)
        code.write(place.buffer, offset, code.evaluate(element))

    def square(code: Writer, at: Indices, axis: int, left: Index) -> None:
        top = at[axis] * lanes

        def spot(down: Index, along: Index) -> tuple[Expression, Index]:
            return nest.at([*at[:axis], down, *at[axis + 1 :], along])

        transpose(
            code,
            (smaller(height - top, lanes), smaller(length - left, lanes)),
            lambda down: code.evaluate(spot(top + down, code.run(left, length))[0]),
            lambda along, x: code.write(
                place.buffer, spot(code.run(top, height), left + along)[1], x
            ),
        )

    rows, columns = math.prod(outer), rounded_up(length, lanes)
    name = (
        "transpose" if turned is not None else "reduce" if tensor.sample.reduces else "elementwise"
    )
    vectors = rows * columns * (1 if turned is None else 3 * lanes)
    return Step(name, rows, columns, write, work=vectors * cost_of(tensor.sample, length, lanes))


def is_slow(element: Expression) -> bool:
    return any(each.kind == "apply" and each.parts[0] in maths.SLOW for each in element.walk())


def cost_of(element: Expression, length: Index = 1, lanes: int = 1) -> Index:
    """Roughly, in instructions. A row of this `length` shares a reduction that is as long."""
    cost: Index = 4
    for each in element.walk():
        terms: Index = 1
        for counter in each.parts[2] if each.kind == "reduce" else ():
            extent = counter.extent
            terms *= tuned(extent) + 1 if isinstance(extent, Sum) and extent.counters else extent
        cost += 2 if terms in (1, length) else 3 * terms
    return cost + 12 * is_slow(element)


def transpose(
    code: Writer,
    sizes: Sequence[Index],
    row: Callable[[Index], Value],
    take_column: Callable[[Index, Value], None],
) -> None:
    """A block of up to as many rows and columns as a vector has lanes."""
    block, lanes = code.on_stack(code.vector, code.lanes), code.lanes
    with code.each(0, sizes[0]) as down:
        code.store(code.address(block, down * lanes), code.value(row(down), code.vector))
    given = [
        code.load(block.offset(down * lanes), code.vector)
        if not isinstance(sizes[0], int) or down < sizes[0]
        else code.value(0, code.vector)
        for down in range(lanes)
    ]
    for along, column in enumerate(maths.transposed([code.frozen(x) for x in given])):
        if not isinstance(sizes[1], int) or along < sizes[1]:
            code.store(block.offset(along * lanes), column)
    with code.each(0, sizes[1]) as at:
        take_column(at, code.load(code.address(block, at * lanes), code.vector))
