"""The ways to compute a layer, in the order of a cost model. Timing tries the first few."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from graphlathe.backends.native.code.targets import InstructionSet, has_spare_adders
from graphlathe.backends.native.kernels.halves import words_for
from graphlathe.backends.native.kernels.product import Tiling
from graphlathe.backends.native.kernels.tile import Halved, Tile
from graphlathe.backends.native.kernels.window import Sliding, tile_width
from graphlathe.backends.native.kernels.winograd import Filtering, Folding

_MOST_OPTIONS = 6
# What is expected to take this much longer than the best is not worth timing.
_HOPELESS = 1.5
# Past this many along an axis, the rounding error is no longer of the order of eager's.
_MOST_POINTS, _MOST_RESULTS = 7, 5
# In cycles: a vector of weights from the shared cache or from memory, and a vector of activations.
_WEIGHT, _COPY, _PREPARE, _ROW = 5.0, 1.2, 2.0, 25
# A piece of a row that does not fill its last vector.
_RUN = 6
# A line of the cache that no prefetcher expects.
_SCATTERED = 20
# In floats. The window kernel reads all of its weights for each few pixels.
_MOST_SLID = 2**17
Option = Tiling | Filtering | Sliding


class Plane(NamedTuple):
    """A convolution in one or two axes. Each pair is height, then width."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    results: tuple[int, ...]
    # Whether Winograd's kernel can read its image.
    filters: bool
    # If the window kernel can take it, the inputs and outputs of a group, as the model has them.
    slides: tuple[int, int] | None


@dataclass(frozen=True)
class Shape:
    """What the time of a product depends on, at the tuned sizes."""

    batches: int
    rows: int
    depth: int
    columns: int
    # Whether its rows can be read where they lie at no further cost, and be computed into a block.
    stored: bool = True
    packable: bool = True
    # Whether it may round otherwise than a plain sum of products.
    regroups: bool = True
    # How many elements of a row lie side by side, if not all.
    run: int | None = None
    plane: Plane | None = None
    # Whether the right side is known when it is built.
    fixed: bool = True


@cache
def options(shape: Shape, isa: InstructionSet, threads: int) -> list[Option]:
    priced = sorted(costed(shape, isa, threads), key=lambda pair: pair[0])
    # The best of each method first, since the model is surer within one than between them.
    firsts = {_method(option): (cost, option) for cost, option in reversed(priced)}
    ranked = [*sorted(firsts.values(), key=lambda pair: pair[0]), *priced]
    hopeful = (option for cost, option in ranked if cost <= _HOPELESS * priced[0][0])
    return list(dict.fromkeys(hopeful))[:_MOST_OPTIONS]


def _method(option: Option) -> tuple[object, ...]:
    if isinstance(option, Sliding):
        return ()
    if isinstance(option, Filtering):
        return option.sides, option.tile.paired
    return option.packs, option.tile.paired, option.tile.halved, option.by_columns


def _tiles(
    isa: InstructionSet, rows: int, depth: int, columns: int, regroups: bool
) -> Iterator[Tile]:
    needed = -(-columns // isa.lanes)
    pairs = (
        regroups
        and isa.lanes == 16
        and has_spare_adders()
        and depth >= 48
        and needed > 1
        and rows > 4
    )
    for paired in (False, True)[: 1 + pairs]:
        for vectors in range(
            min(needed, 2), min(needed, 3 if paired or isa.registers < 32 else 4) + 1
        ):
            tallest = Tile.tallest(isa, vectors, paired)
            for height in {
                tallest.height,
                *(h for h in (7,) if rows % h == 0 and h < tallest.height),
            }:
                yield Tile(height, vectors, isa.lanes, paired)


def _product_tiles(shape: Shape, isa: InstructionSet) -> Iterator[Tile]:
    regroups = shape.regroups and shape.packable
    for tile in _tiles(isa, shape.rows, shape.depth, shape.columns, regroups):
        yield tile
        if isa.halves and shape.regroups and shape.fixed and not tile.paired:
            if tile.vectors % 2 == 0:
                yield replace(tile, halved=Halved.WEIGHTS)
            if isa.half_dots and shape.packable:
                yield replace(tile, halved=Halved.BOTH)


def _cycles(tile: Tile, rows: int, depth: int, columns: int) -> float:
    """Of one thread's products, with their weights at hand."""
    needed, total = -(-columns // tile.lanes), 0.0
    depth = words_for(depth, tile.lanes) if tile.halved is Halved.BOTH else depth
    paired = depth // 48 * 48 * tile.paired
    for vectors, panels in ((tile.vectors, needed // tile.vectors), (needed % tile.vectors, 1)):
        for height, count in ((tile.height, rows // tile.height), (rows % tile.height, 1)):
            if vectors and height:
                loads = (height + 1.5 * vectors) / 2
                plain, both = (
                    max(height * vectors / 2, loads, 4),
                    max(height * vectors / 2.8, loads, 2.7),
                )
                total += (
                    panels
                    * count
                    * ((depth - paired) * plain + paired * both + 2 * height * vectors + 20)
                )
    return total


def _shares(rows: int, unit: int, panels: int, threads: int, by_columns: bool) -> tuple[int, float]:
    """The rows, and the share of the columns, that the busiest thread gets."""
    units = -(-rows // unit)
    across = min(threads, panels) if by_columns else min(max(threads // max(units, 1), 1), panels)
    down = max(1, min(threads // across, units))
    return min(rows, -(-units // down) * unit), -(-panels // across) / panels


def costed(shape: Shape, isa: InstructionSet, threads: int) -> Iterator[tuple[float, Option]]:
    along, across = -(-shape.depth // isa.lanes), -(-shape.columns // isa.lanes)
    for by_columns in (False, True)[: 1 + (threads > 1)]:
        for tile in _product_tiles(shape, isa):
            dots = tile.halved is Halved.BOTH
            panels = shape.batches * -(-across // tile.vectors)
            rows, share = _shares(shape.rows, tile.height, panels, threads, by_columns)
            for packs in [True] * shape.packable + [False] * (not tile.paired and not dots):
                products = _cycles(tile, rows, shape.depth, shape.columns) * share
                weights = _WEIGHT * shape.depth * across * share
                weights /= 1 + (tile.halved is not Halved.NOTHING)
                copies = _COPY * (packs or 2 * (not shape.stored)) + _PREPARE * (
                    tile.paired or dots
                )
                reading = rows * (
                    along * (copies + by_columns * _COPY) + _ROW * tile.paired + 4 * packs
                )
                if packs and shape.run and shape.run % isa.lanes:
                    reading += rows * shape.depth // shape.run * _RUN
                if shape.batches > 1 and shape.plane and shape.run and shape.run < 32:
                    # Each group goes over the whole image for a small part of every pixel.
                    reading += rows * math.prod(shape.plane.stride) * _SCATTERED
                reading *= max(share, 1 / shape.batches)
                cost = max(products, weights) + 0.2 * min(products, weights) + reading
                yield shape.batches * cost, Tiling(tile, packs, by_columns)
        if shape.plane and shape.plane.filters and shape.regroups:
            yield from _filterings(shape, shape.plane, isa, threads, by_columns)
    if shape.plane and shape.plane.slides:
        yield from _slidings(shape, shape.plane, *shape.plane.slides, isa, threads)


def _slidings(
    shape: Shape, plane: Plane, inputs: int, outputs: int, isa: InstructionSet, threads: int
) -> Iterator[tuple[float, Sliding]]:
    (down, across), width = plane.taps, plane.results[1]
    blocks = -(-shape.batches * shape.columns // isa.lanes)
    wide = tile_width(width, across, isa.registers)
    if blocks * isa.lanes * inputs * down * across > _MOST_SLID or across + wide >= isa.registers:
        return
    pixels = len(
        {
            n * plane.stride[1] + tap * plane.dilation[1]
            for n in range(wide)
            for tap in range(across)
        }
    )
    shuffles = pixels / 4 * (outputs < isa.lanes < shape.batches * shape.columns)
    line = max(wide * across / 2 + shuffles, (pixels + across) / 2, 4 * across) + 1
    tiles = shape.rows / width * -(-width // wide) * blocks
    yield tiles * (inputs * down * line + 2 * wide + 20) / threads, Sliding()


def _filterings(
    shape: Shape, plane: Plane, isa: InstructionSet, threads: int, by_columns: bool
) -> Iterator[tuple[float, Filtering]]:
    results, dilation = plane.results, plane.dilation
    # With a stride along both axes, the weights grow over tenfold and cost more than is saved.
    if any(min(pair) > 1 for pair in (plane.stride, *zip(plane.stride, dilation, strict=True))):
        return
    folds = list(map(Folding.of, plane.taps, plane.stride))
    taps, phases = [fold.taps for fold in folds], [fold.phases for fold in folds]
    depth = shape.depth // math.prod(plane.taps) * math.prod(phases)
    images = shape.rows // max(math.prod(results), 1)
    along, across = -(-depth // isa.lanes), -(-shape.columns // isa.lanes)
    for side in range(2, _MOST_RESULTS + 1):
        sides = tuple(
            max(1, min(side, _MOST_POINTS + 1 - k, n)) if k > 1 else 1
            for k, n in zip(taps, results, strict=True)
        )
        if max(sides) != side:
            continue
        points = math.prod(m + k - 1 for m, k in zip(sides, taps, strict=True))
        count = images * math.prod(
            -(-n // (m * d)) * d for n, m, d in zip(results, sides, dilation, strict=True)
        )
        for tile in _tiles(isa, count, depth, shape.columns, True):
            panels = shape.batches * -(-across // tile.vectors)
            rows, share = _shares(count, 1, panels, threads, by_columns)
            products = points * _cycles(tile, rows, depth, shape.columns) * share
            weights = points * _WEIGHT * depth * across * share
            into = along * (4 + _PREPARE * tile.paired + by_columns) + _ROW * tile.paired
            transforms = rows * points * (into * max(share, 1 / shape.batches) + 3 * across * share)
            cost = max(products, weights) + 0.2 * min(products, weights) + transforms
            yield shape.batches * cost, Filtering(sides, tile, by_columns)
