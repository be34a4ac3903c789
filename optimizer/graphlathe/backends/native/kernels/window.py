"""Depthwise convolutions and pooling: a window slides over each channel alone."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch

from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels.step import Part, Reach, Sink, Step
from graphlathe.backends.native.kernels.tile import CHAINS, Tile, each_panel
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import SUM, Buffer, Fold
from graphlathe.backends.native.tensors.indices import (
    Index,
    larger,
    rounded_up,
    smaller,
    tuned,
    unflattened,
)
from graphlathe.backends.native.tensors.tensor import Place, Tensor


@dataclass(frozen=True)
class Window:
    """`image` is [batch, height, width, channels], and each pair is height, then width."""

    image: Tensor
    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    results: Sequence[Index]
    # Gives [taps down, taps across, channels]. Without weights, the pixels are folded as they are.
    weights: Callable[[], torch.Tensor] | None = None
    fold: Fold = SUM


def window(spec: Window, lanes: int, registers: int, sink: Sink) -> Step:
    """`sink` gets the batch, row, column and channel. The width must be static."""
    batch, height, _, channels = spec.image.shape
    width, results, blocks = (
        tuned(spec.image.shape[2]),
        tuned(spec.results[1]),
        rounded_up(channels, lanes),
    )
    taps = spec.taps[0] * spec.taps[1]
    most = max(2, min(14, registers - spec.taps[1] - 3))
    wide = -(-results // -(-results // most))

    def packed() -> torch.Tensor:
        assert spec.weights is not None
        padded = torch.nn.functional.pad(spec.weights(), (0, -tuned(channels) % lanes))
        return padded.unflatten(2, (-1, lanes)).movedim(2, 0)

    weights = Buffer("weights", F32, blocks * taps * lanes, "weight", data=packed)

    def reached(start: int) -> tuple[tuple[int, int, int], ...]:
        """For a tile of results, each pixel in the image with the result and tap that use it."""
        found = (
            (result * spec.stride[1] + tap * spec.dilation[1], result, tap)
            for result in range(min(wide, results - start))
            for tap in range(spec.taps[1])
        )
        left = start * spec.stride[1] - spec.padding[1]
        return tuple(sorted(each for each in found if 0 <= left + each[0] < width))

    def tile(
        code: Writer,
        line: Sequence[Index],
        start: Index,
        count: int,
        uses: Sequence[tuple[int, int, int]],
        block: Index,
        vectors: int,
    ) -> None:
        run = code.run(block * lanes, channels)
        totals = [code.variable(spec.fold.start(F32), code.vector) for _ in range(count)]
        top, step = line[1] * spec.stride[0] - spec.padding[0], spec.dilation[0]
        inside = (
            larger(rounded_up(-top, step), 0),
            smaller(rounded_up(height - top, step), spec.taps[0]),
        )
        with code.each(*inside, spec.taps[0]) as down:
            factors: dict[int, Value] = {}
            for across, result, tap in uses:
                x = start * spec.stride[1] - spec.padding[1] + across
                pixel = code.value(
                    code.evaluate(spec.image[line[0], top + down * step, x, run]), code.vector
                )
                if spec.weights and tap not in factors:
                    offset = ((block * spec.taps[0] + down) * spec.taps[1] + tap) * lanes
                    factors[tap] = code.load(
                        code.address(code.pointer(weights), offset), code.vector
                    )
                total = totals[result]
                total.value = (
                    pixel.times_plus(factors[tap], total.value)
                    if spec.weights
                    else spec.fold.combine(total.value, pixel)
                )
        sums = [total.value for total in totals]
        together = -(-count // -(-count // CHAINS))
        for first in range(0, count, together):
            with code.side_by_side() if sink.slow else nullcontext():
                for result in range(first, min(first + together, count)):
                    sink(code, [*line, start + result, run], sums[result])

    def write(code: Writer, part: Part) -> None:
        shapes = ((min(wide, results - start), reached(start)) for start in range(0, results, wide))
        with code.each(part.first_row, part.end_row, rows) as row:
            line, done = unflattened(row, [batch, spec.results[0]]), 0
            # Tiles at the edges skip the padding, and those between them share their code.
            for (count, uses), alike in groupby(shapes):
                repeats = len(list(alike))
                with code.each(0, repeats) as number:
                    body = partial(tile, code, line, (done + number) * wide, count, uses)
                    each_panel(
                        code, Tile(1, 1, lanes), channels, part.first_column, part.end_column, body
                    )
                done += repeats

    rows = batch * spec.results[0]
    return Step(
        "depthwise" if spec.weights else "pool",
        rows,
        blocks,
        write,
        products=rows * results * channels * taps * bool(spec.weights),
        work=rows * results * blocks * (taps + 8),
        pitch=results * tuned(channels),
        reads=_lines_read(spec),
    )


def _lines_read(spec: Window) -> dict[Buffer, Reach]:
    """If the image is all of a buffer, and lies in it in its own order."""
    image, (height, results) = spec.image, (spec.image.shape[1], spec.results[0])
    loads = image.sample.loads()
    if not isinstance(height, int) or not isinstance(results, int) or len(loads) != 1:
        return {}
    offset = Place.dense(loads[0][0], image.shape, range(4)).offset(
        [c.index for c in image.counters]
    )
    line, tall = tuned(math.prod(image.shape[2:])), (spec.taps[0] - 1) * spec.dilation[0] + 1

    def start_of(row: Value, down: int) -> Value:
        y = row % results * spec.stride[0] + (down - spec.padding[0])
        return (row // results * height + y.at_least(0).at_most(height)) * line

    reach = Reach(
        lambda first, end: (start_of(first, 0), start_of(end - 1, tall)),
        lambda rows: (rows * spec.stride[0] + (rows // results + 2) * tall) * line,
    )
    return {loads[0][0]: reach} if loads[0][1] == offset else {}
