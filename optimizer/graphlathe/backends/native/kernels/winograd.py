"""Convolutions by Winograd's minimal filtering, with both transforms in the kernel.

A block of tiles is transformed into memory that stays in the cache, multiplied point by point for
one panel of output channels, and transformed back. A strided or a long kernel is taken as a short
stride-1 one, whose channels are those of several pixels: its phases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels import tile as tiles
from graphlathe.backends.native.kernels.step import Part, Sink, Step
from graphlathe.backends.native.kernels.tile import Prefetch, Tile
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import Buffer, number, within
from graphlathe.backends.native.tensors.indices import (
    Index,
    flattened,
    larger,
    rounded_up,
    smaller,
    tuned,
    unflattened,
)
from graphlathe.backends.native.tensors.tensor import Indices, Tensor

# By their number, beside the one at infinity. Reciprocal pairs round the least.
_POINTS = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.6875, -0.6875, 1.5, -1.5),
    6: (0, 0.6875, -0.6875, 1.5, -1.5),
    7: (0.4375, -0.4375, 1, -1, 2.25, -2.25),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
# In floats, for a block's transformed tiles and products.
_BLOCK = 2**17
# A kernel with more taps along an axis is cut into pieces, since it would leave a tile no results.
_LONGEST, _PIECE = 5, 4


@dataclass(frozen=True)
class Convolution:
    """`image` is [batch, height, width, groups, channels], and each pair is height, then width."""

    image: Tensor
    # As [groups, taps down, taps across, channels, outputs].
    weights: torch.Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    # It must be 1 along an axis with a stride.
    dilation: tuple[int, ...]
    results: tuple[Index, ...]

    @property
    def outputs(self) -> int:
        return self.weights.shape[-1]


class Folding(NamedTuple):
    """A kernel's taps along one axis, as [pieces, taps, places in a stride]."""

    pieces: int
    taps: int
    places: int

    @classmethod
    def of(cls, taps: int, stride: int) -> "Folding":
        left = -(-taps // stride)
        pieces = -(-left // _PIECE) if left > _LONGEST else 1
        return cls(pieces, -(-left // pieces), min(taps, stride))

    @property
    def phases(self) -> int:
        return self.pieces * self.places


@dataclass(frozen=True)
class Filtering:
    # The results of one tile, down and across.
    sides: tuple[int, ...]
    tile: Tile
    by_columns: bool = False

    def __str__(self) -> str:
        shape = f"{'paired ' * self.tile.paired}{self.tile.height}x{self.tile.vectors}"
        return f"F({self.sides[0]}x{self.sides[1]}) {shape}{' by columns' * self.by_columns}"


@cache
def _matrices(side: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Into the points, for the weights, and back, by evaluating and interpolating polynomials."""
    count = side + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(np.array(_POINTS[count], float), terms, increasing=True)
        return np.vstack([finite.reshape(-1, terms), np.eye(terms)[-1:]])

    into = np.linalg.inv(evaluation(count)).T
    into[abs(into) < 1e-12] = 0
    # The weights take each row's last factor, which saves a multiplication.
    last = np.array([row[np.flatnonzero(row)[-1]] for row in into])[:, None]
    return into / last, evaluation(taps) * last, evaluation(side).T


def _combination(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(zip(factors, values, strict=True), key=lambda term: abs(term[0] - 1) > 1e-9)
    (factor, total), *rest = [(factor, x) for factor, x in terms if factor]
    total = total if abs(factor - 1) < 1e-9 else total * float(factor)
    for factor, x in rest:
        total = total + x if abs(factor - 1) < 1e-9 else x.times_plus(float(factor), total)
    return total


def _into_points(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """The rows of a point and of its negative share their even and their odd part."""
    found: list[Value] = []
    while (at := len(found)) < len(matrix):
        row, other = matrix[at], matrix[min(at + 1, len(matrix) - 1)]
        if at + 1 < len(matrix) and np.allclose(abs(row), abs(other)):
            alike = np.isclose(row, other)
            same, opposite = row * alike, row * ~alike
            factor = float(opposite[np.flatnonzero(opposite)[-1]])
            even, odd = _combination(same, values), _combination(opposite / factor, values)
            found += [odd.times_plus(factor, even), odd.times_plus(-factor, even)]
        else:
            found.append(_combination(row, values))
    return found


def _from_points(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """A point and its negative enter only by their sum and their difference."""
    matrix, values = matrix.copy(), list(values)
    for at in range(len(values) - 1):
        first, second = matrix[:, at].copy(), matrix[:, at + 1].copy()
        if len(matrix) > 1 and first.all() and np.allclose(abs(first), abs(second)):
            matrix[:, at], matrix[:, at + 1] = (first + second) / 2, (first - second) / 2
            values[at], values[at + 1] = values[at] + values[at + 1], values[at] - values[at + 1]
    return [_combination(row, values) for row in matrix]


def winograd(spec: Convolution, plan: Filtering, sink: Sink) -> Step:
    """`sink` gets the batch, row, column, group and channel."""
    kernel = _Kernel(spec, plan, sink)
    batch, groups, per_result = spec.image.shape[0], kernel.groups, spec.weights.numel()
    vectors = -(-spec.outputs // plan.tile.lanes)
    return Step(
        f"winograd {plan}",
        kernel.count,
        groups * kernel.panels,
        kernel.write,
        products=batch * spec.results[0] * spec.results[1] * per_result,
        work=kernel.count * groups * kernel.points * kernel.depth * vectors,
        scratch=kernel.points * (kernel.into_pitch + kernel.back_pitch),
        by_columns=plan.by_columns,
    )


class _Kernel:
    def __init__(self, spec: Convolution, plan: Filtering, sink: Sink) -> None:
        self.spec, self.plan, self.sink, self.tile = spec, plan, sink, plan.tile
        self.folds = list(map(Folding.of, spec.weights.shape[1:3], spec.stride))
        self.phases = [fold.phases for fold in self.folds]
        self.matrices = [
            _matrices(n, fold.taps) for n, fold in zip(plan.sides, self.folds, strict=True)
        ]
        self.spans = [len(into) for into, _, _ in self.matrices]
        self.points = self.spans[0] * self.spans[1]
        batch, _, _, self.groups, channels = spec.image.shape
        self.channels, self.panels = tuned(channels), -(-spec.outputs // self.tile.width)
        self.depth = self.channels * math.prod(self.phases)
        # A dilated convolution is a plain one on each of its interleaved images.
        self.grid = [batch]
        for results, side, step in zip(spec.results, plan.sides, spec.dilation, strict=True):
            self.grid += [rounded_up(results, side * step), step]
        self.count = batch * self.grid[1] * self.grid[2] * self.grid[3] * self.grid[4]
        self.pitch, height = self.tile.row_size(self.depth), self.tile.height
        fitting = _BLOCK // (self.points * (self.pitch + self.tile.width))
        resident = self.points * self.depth * spec.outputs <= _BLOCK * 5 // 4
        self.block = height * (1 if resident else max(fitting // height, -(-25 // height)))
        self.block = max(self.block, 12 // height * height)
        self.into_pitch = self.block * self.pitch + self.tile.lanes
        self.back_pitch = self.block * self.tile.width + self.tile.lanes
        self.size = self.tile.panel_size(self.depth)
        count = self.groups * self.panels * self.points * self.size
        self.weights = Buffer("weights", F32, count, "weight", data=self._packed)

    def _packed(self) -> torch.Tensor:
        down, across = (torch.from_numpy(kernel) for _, kernel, _ in self.matrices)
        weights = self.spec.weights
        for axis, fold in zip((2, 1), self.folds[::-1], strict=True):
            lacking = [0, 0] * (4 - axis) + [0, math.prod(fold) - weights.shape[axis]]
            weights = torch.nn.functional.pad(weights, lacking).unflatten(axis, fold)
            weights = weights.movedim((axis, axis + 2), (3, 4)).flatten(3, 5)
        at_points = torch.kron(down, across) @ weights.double().flatten(1, 2).flatten(2)
        return self.tile.packed(at_points.float().unflatten(2, weights.shape[3:])).transpose(1, 2)

    def _corner(self, tile: Index) -> tuple[Index, Index, Index]:
        batch, down, row, across, column = unflattened(tile, self.grid)
        (tall, wide), (row_step, column_step) = self.plan.sides, self.spec.dilation
        return batch, down * tall * row_step + row, across * wide * column_step + column

    def write(self, code: Writer, part: Part) -> None:
        rows = code.bind(code.index(part.end_row - part.first_row), self.count + 1)
        size = rounded_up(rows, larger(rounded_up(rows, self.block), 1))
        size = rounded_up(size, self.tile.height) * self.tile.height
        groups = part.first_column // self.panels, rounded_up(part.end_column, self.panels)
        with (
            code.each(*(groups if self.groups != 1 else (0, 1)), self.groups) as group,
            code.loop(
                code.index(part.first_row), code.index(part.end_row), code.index(size)
            ) as top,
        ):
            first = code.bind(top, self.count)
            count = code.bind(
                (code.index(part.end_row) - top).at_most(code.index(size)), self.block + 1
            )
            with code.each(0, count) as row:
                place = code.address(part.scratch, row * self.pitch)
                corner = self._corner(first + row)
                with code.each(0, math.prod(self.phases)) as phase:
                    given = code.address(place, phase * self.channels), corner, group, phase
                    code.vectors(self.channels, partial(self._transform, code, *given))
                if self.tile.paired:
                    with code.each(0, self.points) as point:
                        self.tile.prepare(
                            code, code.address(place, point * self.into_pitch), self.depth
                        )
            start = larger(part.first_column - group * self.panels, 0)
            end = smaller(part.end_column - group * self.panels, self.panels)
            body = partial(self._panel, code, part.scratch, group, first, count)
            tiles.each_panel(code, self.tile, self.spec.outputs, start, end, body)

    def _transform(
        self, code: Writer, place: Value, corner: Indices, group: Index, phase: Index, run: Index
    ) -> None:
        spec, (batch, top, left) = self.spec, corner
        (tall, wide), lanes = self.spans, code.lanes
        halfway = code.on_stack(code.vector, self.points)
        phases = unflattened(phase, self.phases)

        def position(axis: int, first: Index, point: Index) -> Index:
            fold = self.folds[axis]
            piece, within_stride = unflattened(phases[axis], [fold.pieces, fold.places])
            step = first + (piece * fold.taps + point) * spec.dilation[axis]
            return step * spec.stride[axis] + within_stride - spec.padding[axis]

        with code.each(0, tall) as down:
            y, pixels = position(0, top, down), []
            for across in range(wide):
                x = position(1, left, across)
                pixel = within(
                    x, spec.image.shape[2], spec.image[batch, y, x, group, run], number(0)
                )
                pixel = within(y, spec.image.shape[1], pixel, number(0))
                pixels.append(code.value(code.evaluate(pixel), code.vector))
            for across, value in enumerate(_into_points(self.matrices[1][0], pixels)):
                code.store(code.address(halfway, (down * wide + across) * lanes), value)
        for across in range(wide):
            column = [
                code.load(halfway.offset((at * wide + across) * lanes), code.vector)
                for at in range(tall)
            ]
            for at, value in enumerate(_into_points(self.matrices[0][0], column)):
                code.write(place, (at * wide + across) * self.into_pitch + run, value)

    def _panel(
        self,
        code: Writer,
        scratch: Value,
        group: Index,
        first: Index,
        count: Index,
        panel: Index,
        vectors: int,
    ) -> None:
        tile, lanes = self.tile, code.lanes
        products = scratch.offset(self.points * self.into_pitch)
        with code.each(0, self.points) as point:
            number = flattened([group, panel, point], [self.groups, self.panels, self.points])
            weights = code.address(code.pointer(self.weights), number * self.size)
            expected = min(tuned(self.count) // (2 - self.plan.by_columns), self.block)
            prefetch = Prefetch(code, weights.offset(self.size), tile, count, expected)

            def keep(row: Index, totals: list[Value]) -> None:
                for at, total in enumerate(totals):
                    offset = point * self.back_pitch + row * tile.width + at * lanes
                    code.store(code.address(products, offset), total)

            rows = code.address(scratch, point * self.into_pitch)
            given = count, tile.heights(self.count, exact=False), self.depth, weights, vectors, keep
            tiles.sweep_packed(code, tile, rows, *given, prefetch)
        with code.each(0, count) as row, code.each(0, vectors) as vector:
            run = code.run(
                panel * tile.width + vector * lanes,
                self.spec.outputs,
                self.spec.outputs % lanes == 0,
            )
            place = code.address(products, row * tile.width + vector * lanes)
            self._transform_back(code, place, self._corner(first + row), group, run)

    def _transform_back(
        self, code: Writer, place: Value, corner: Indices, group: Index, run: Index
    ) -> None:
        spec, (batch, top, left) = self.spec, corner
        (tall, wide), lanes = self.spans, code.lanes
        halfway = code.on_stack(code.vector, self.points)
        for across in range(wide):
            column = [
                code.load(place.offset((at * wide + across) * self.back_pitch), code.vector)
                for at in range(tall)
            ]
            for at, value in enumerate(_from_points(self.matrices[0][2], column)):
                code.store(halfway.offset((at * wide + across) * lanes), value)
        inside = smaller(rounded_up(spec.results[0] - top, spec.dilation[0]), self.plan.sides[0])
        with code.each(0, inside) as down:
            places = (
                code.address(halfway, (down * wide + across) * lanes) for across in range(wide)
            )
            row = _from_points(
                self.matrices[1][2], [code.load(each, code.vector) for each in places]
            )
            whole = spec.results[1] % (self.plan.sides[1] * spec.dilation[1]) == 0
            for across, value in enumerate(row):
                x = left + across * spec.dilation[1]
                with code.when(whole or code.holds(x, spec.results[1])):
                    self.sink(code, [batch, top + down * spec.dilation[0], x, group, run], value)
