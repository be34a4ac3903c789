"""The product kernel, behind linear layers, matrix products and convolutions."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels import tile as tiles
from graphlathe.backends.native.kernels.step import Part, Reach, Sink, Step
from graphlathe.backends.native.kernels.tile import Ending, Halved, Prefetch, Tile
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import Buffer, Expression
from graphlathe.backends.native.tensors.indices import (
    Counter,
    Index,
    flattened,
    is_below,
    is_nonnegative,
    larger,
    rounded_up,
    smaller,
    tuned,
    unflattened,
)
from graphlathe.backends.native.tensors.tensor import Indices

# In floats. A block of rows shares the second-level cache with two panels of weights.
_BLOCK, _SMALL_BLOCK, _DEEPEST = 2**16, 2**13, 1200
# Weights of this size stay in that cache, so the rows may come in blocks that fit the first level.
_RESIDENT = 2**16
# Up to this depth, finishing a tile is a good part of its time.
_SHALLOW = 64


@dataclass(frozen=True)
class Product:
    """For each of `batches`, `rows` by `depth` times `depth` by `columns`."""

    batches: Index
    rows: Index
    depth: tuple[Index, ...]
    columns: Index
    # By batch, row and the indices along the depth.
    left: Callable[[Index, Index, Indices], Expression]
    # Gives the weights as [batches, depth, columns], unless `right` computes them at each call.
    weights: Callable[[], torch.Tensor] | None = None
    right: Callable[[Index, Indices, Index], Expression] | None = None
    # Adds the products to a tile's totals. Any other kind takes the depth whole, and packs no rows.
    sums: Callable[..., None] = tiles.plain_sums


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    # Whether rows are computed into a block first, which fuses whatever makes them.
    packs: bool = False
    by_columns: bool = False

    def __str__(self) -> str:
        method = "paired" if self.tile.paired else "packed" if self.packs else "direct"
        shape = f"{self.tile.height}x{self.tile.vectors}{self.tile.halved.value}"
        return f"{method} {shape}{' by columns' * self.by_columns}"


def product(spec: Product, tiling: Tiling, sink: Sink) -> Step:
    """`sink` gets the batch, the row and the column."""
    kernel = _Kernel(spec, tiling, sink)
    depth, tile = math.prod(spec.depth), tiling.tile
    work = spec.batches * spec.rows * (depth + 8) * rounded_up(spec.columns, tile.lanes)
    return Step(
        f"product {tiling}{getattr(spec.sums, 'label', '')}",
        spec.rows,
        spec.batches * kernel.panels,
        kernel.write,
        products=spec.batches * spec.rows * depth * spec.columns,
        # A lone row waits for its weights.
        work=work + 4 * spec.batches * depth * rounded_up(spec.columns, tile.lanes),
        scratch=kernel.block * (kernel.pitch + kernel.partial_pitch),
        row_unit=tile.height,
        by_columns=tiling.by_columns,
        pitch=spec.columns if spec.batches == 1 and isinstance(spec.columns, int) else 0,
        reads=_own_rows(spec),
    )


def _own_rows(spec: Product) -> dict[Buffer, Reach]:
    """The buffers in which each row reads a stretch of its own, and nothing else."""
    row, length = Counter(spec.rows), math.prod(spec.depth)
    if (
        spec.batches != 1
        or spec.right
        or spec.sums is not tiles.plain_sums
        or not isinstance(length, int)
    ):
        return {}
    loads = spec.left(0, row.index, [Counter(size).index for size in spec.depth]).loads()
    rests = [(buffer, offset - row.index * length) for buffer, offset in loads]
    others = {x for x, rest in rests if not (is_nonnegative(rest) and is_below(rest, length))}
    reach = Reach(lambda first, end: (first * length, end * length), lambda n: n * length)
    return {buffer: reach for buffer, _ in loads if buffer not in others}


class _Kernel:
    def __init__(self, spec: Product, tiling: Tiling, sink: Sink) -> None:
        self.spec, self.tiling, self.sink, self.tile = spec, tiling, sink, tiling.tile
        self.panels = rounded_up(spec.columns, self.tile.width)
        self.axes = [size for size in spec.depth if size != 1] or [1]
        self.depth = [*self.axes]
        if len(self.axes) > 2 and tuned(math.prod(self.axes)) > _DEEPEST:
            # All of a kernel's taps as one axis, which has more ways to be cut.
            self.depth = [math.prod(self.axes[:-1]), self.axes[-1]]
        self.chunks = self._chunks() if spec.weights and spec.sums is tiles.plain_sums else 1
        self.depth[0] = self.depth[0] // self.chunks
        self.length = tuned(math.prod(self.depth))
        self.pitch = self.tile.row_size(self.length) * tiling.packs
        self.partial_pitch = self.panels * self.tile.width * (self.chunks > 1)
        size = self.length * self.chunks * tuned(spec.columns)
        self.streams = spec.weights is not None and size > _RESIDENT // 4
        floats = _SMALL_BLOCK if size <= _RESIDENT else _BLOCK
        self.block = (
            max(1, min(floats // max(self.length, 1), 512) // self.tile.height) * self.tile.height
        )
        self.ending = Ending.IN_A_LOOP
        if self.chunks == 1 and (sink.slow or self.length <= _SHALLOW):
            self.ending = Ending.SIDE_BY_SIDE if sink.slow else Ending.IN_REGISTERS
        if spec.weights:
            count = spec.batches * self.chunks * self.panels * self.tile.panel_size(self.length)
            self.weights = Buffer("weights", F32, count, "weight", data=self._packed)

    def _chunks(self) -> int:
        """A deep product is made in parts of its first axis, so that a panel stays in the cache."""
        first, whole = tuned(self.depth[0]), tuned(math.prod(self.depth))
        unit = self.tile.lanes if len(self.depth) == 1 else 1
        least = -(-whole // _DEEPEST)
        fitting = (count for count in range(least, 3 * least) if first % (count * unit) == 0)
        return next(fitting, 1) if least > 1 and tuned(self.spec.rows) > self.tile.height else 1

    def _packed(self) -> torch.Tensor:
        assert self.spec.weights is not None
        return self.tile.packed(self.spec.weights().unflatten(1, (self.chunks, -1)))

    def _along(self, chunk: Index, at: Indices) -> Indices:
        """As the product's own axes count it."""
        first = chunk * self.depth[0] + at[0]
        merged = len(self.depth) < len(self.axes)
        own = iter([*(unflattened(first, self.axes[:-1]) if merged else [first]), *at[1:]])
        return [0 if size == 1 else next(own) for size in self.spec.depth]

    def write(self, code: Writer, part: Part) -> None:
        spec, height = self.spec, self.tile.height
        # Blocks of equal size, so that no weights are read for the sake of a few rows.
        rows = code.bind(code.index(part.end_row - part.first_row), spec.rows + 1)
        size = (
            rounded_up(rounded_up(rows, larger(rounded_up(rows, self.block), 1)), height) * height
        )
        batches = part.first_column // self.panels, rounded_up(part.end_column, self.panels)
        with (
            code.each(*(batches if spec.batches != 1 else (0, 1)), spec.batches) as batch,
            code.loop(
                code.index(part.first_row), code.index(part.end_row), code.index(size)
            ) as top,
            code.each(0, self.chunks) as chunk,
        ):
            first = code.bind(top, spec.rows)
            count = code.bind(
                (code.index(part.end_row) - top).at_most(code.index(size)), self.block + 1
            )
            if self.tiling.packs:
                with code.each(0, count) as row:
                    self._pack(
                        code,
                        code.address(part.scratch, row * self.pitch),
                        batch,
                        first + row,
                        chunk,
                    )
            start = larger(part.first_column - batch * self.panels, 0)
            end = smaller(part.end_column - batch * self.panels, self.panels)
            body = partial(self._panel, code, part, batch, chunk, first, count)
            tiles.each_panel(code, self.tile, spec.columns, start, end, body)

    def _pack(self, code: Writer, place: Value, batch: Index, row: Index, chunk: Index) -> None:
        *outer, last = self.depth
        with code.each(0, math.prod(outer)) as tap:
            at = unflattened(tap, outer)

            def element(index: Index) -> Expression:
                return self.spec.left(batch, row, self._along(chunk, [*at, index]))

            code.hoist(element(Counter(last).index))
            code.vectors(
                last, lambda run: code.write(place, tap * last + run, code.evaluate(element(run)))
            )
        self.tile.prepare(code, place, self.length)

    def _panel(
        self,
        code: Writer,
        part: Part,
        batch: Index,
        chunk: Index,
        first: Index,
        count: Index,
        panel: Index,
        vectors: int,
    ) -> None:
        spec, tile, lanes = self.spec, self.tile, code.lanes
        full = spec.columns % lanes == 0 and isinstance(spec.columns, int)
        runs = [
            code.run(panel * tile.width + at * lanes, spec.columns, full) for at in range(vectors)
        ]
        heights, prefetch = tile.heights(spec.rows), None

        def finish(row: Index, totals: Sequence[Value]) -> None:
            if self.chunks > 1:
                totals = self._carry(code, part.scratch, chunk, row, panel, totals)
            with (
                code.when(code.index(chunk).equals(self.chunks - 1))
                if self.chunks > 1
                else nullcontext()
            ):
                for run, total in zip(runs, totals, strict=True):
                    self.sink(code, [batch, first + row, run], total)

        def computed(vector: int, at: Indices) -> Value:
            assert spec.right is not None
            return code.evaluate(spec.right(batch, self._along(chunk, at), runs[vector]))

        right: tiles.Right = computed
        if spec.weights:
            size = tile.panel_size(self.length)
            number = flattened([batch, chunk, panel], [spec.batches, self.chunks, self.panels])
            weights = code.address(code.pointer(self.weights), number * size)
            right = tiles.from_panel(
                code, weights, self.depth, vectors, tile.halved is Halved.WEIGHTS
            )
            if self.streams:
                expected = min(tuned(spec.rows) // (2 - self.tiling.by_columns), self.block)
                prefetch = Prefetch(code, weights.offset(size), tile, count, expected)
            if self.tiling.packs:
                given = count, heights, self.length, weights, vectors, finish, prefetch, self.ending
                return tiles.sweep_packed(code, tile, part.scratch, *given)

        def left(row: Index, at: Indices) -> Value:
            return code.evaluate(spec.left(batch, first + row, self._along(chunk, at)))

        def sums(totals: list[list[tiles.Variable]], top: Index) -> None:
            spec.sums(code, totals, top, self.depth, left, right, prefetch)

        return tiles.sweep(code, (0, count), heights, vectors, sums, finish, self.ending)

    def _carry(
        self,
        code: Writer,
        scratch: Value,
        chunk: Index,
        row: Index,
        panel: Index,
        totals: Sequence[Value],
    ) -> list[Value]:
        """Add what the earlier chunks gave, and keep that for the later ones."""
        start = self.block * self.pitch + (panel * self.block + row) * self.tile.width
        later, found = code.index(chunk) > 0, []
        for at, total in enumerate(totals):
            place = code.address(scratch, start + at * code.lanes)
            found.append(later.choose(total + code.load(place, code.vector), total))
            code.store(place, found[-1])
        return found
