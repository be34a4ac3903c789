"""A window slides along a row of pixels, and each pixel that it loads serves several results.

That suits pooling, and convolutions that read few channels for each result: depthwise ones, those
with narrow groups, and a network's first.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels.step import Part, Reach, Sink, Step
from graphlathe.backends.native.kernels.tile import CHAINS, Tile, each_panel
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import SUM, Buffer, Fold
from graphlathe.backends.native.tensors.indices import (
    Index,
    flattened,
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
    # As [inputs of a group, taps down, taps across, outputs]. Without them, pixels are only folded.
    weights: torch.Tensor | None = None
    # Unless each channel is one.
    groups: int | None = None
    fold: Fold = SUM


@dataclass(frozen=True)
class Sliding:
    """The choice of this kernel for a convolution."""

    def __str__(self) -> str:
        return "window"


def can_slide(groups: int, inputs: int, outputs: int, lanes: int) -> bool:
    """A vector of results must lie within one group, or be whole groups that read its own lanes."""
    return groups == 1 or outputs % lanes == 0 or (inputs == outputs and lanes % outputs == 0)


def tile_width(results: int, taps: int, registers: int) -> int:
    most = max(2, min(14, registers - taps - 3))
    return -(-results // -(-results // most))


def window(spec: Window, lanes: int, registers: int, sink: Sink) -> Step:
    """`sink` gets the batch, row, column and channel. The width must be static."""
    batch, height, _, channels = spec.image.shape
    weighs, inputs = spec.weights is not None, 1
    if spec.weights is not None:
        inputs, *_, channels = spec.weights.shape
    members = tuned(channels) // spec.groups if spec.groups else 1
    shuffles = spec.groups != 1 and members < lanes
    width, results = tuned(spec.image.shape[2]), tuned(spec.results[1])
    blocks, taps = rounded_up(channels, lanes), inputs * spec.taps[0] * spec.taps[1]
    wide = tile_width(results, spec.taps[1], registers)

    def packed() -> torch.Tensor:
        assert spec.weights is not None
        padded = torch.nn.functional.pad(spec.weights, (0, -tuned(channels) % lanes))
        return padded.unflatten(3, (-1, lanes)).movedim(3, 0)

    weights = Buffer("weights", F32, blocks * taps * lanes, "weight", data=packed)

    def read(code: Writer, at: Sequence[Index], block: Index, run: Index, member: Any) -> Value:
        """For each lane, that member of its group."""
        if not shuffles:
            group = 0 if spec.groups == 1 else block // (members // lanes)
            return code.value(
                code.evaluate(spec.image[[*at, group * inputs + member]]), code.vector
            )
        own = code.value(code.evaluate(spec.image[[*at, run]]), code.vector)
        return own.shuffled([n - n % members + member for n in range(lanes)]) if inputs > 1 else own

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
        left = start * spec.stride[1] - spec.padding[1]

        def add_line(member: Index, down: Index) -> None:
            factors: dict[int, Value] = {}
            line_at = flattened([block, member, down], [blocks, inputs, spec.taps[0]])
            for across, result, tap in uses:
                pixel = read(code, [line[0], top + down * step, left + across], block, run, member)
                if weighs and tap not in factors:
                    place = code.address(
                        code.pointer(weights), (line_at * spec.taps[1] + tap) * lanes
                    )
                    factors[tap] = code.load(place, code.vector)
                total = totals[result]
                total.value = (
                    pixel.times_plus(factors[tap], total.value)
                    if weighs
                    else spec.fold.combine(total.value, pixel)
                )

        # A shuffle needs its member as a constant.
        for known in range(inputs if shuffles else 1):
            with (
                code.each(*inside, spec.taps[0]) as down,
                nullcontext(known) if shuffles else code.each(0, inputs) as member,
            ):
                add_line(member, down)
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
        "window" if spec.groups else "depthwise" if weighs else "pool",
        rows,
        blocks,
        write,
        products=rows * results * channels * taps * weighs,
        work=rows * results * blocks * (taps + 8),
        pitch=results * tuned(channels),
        reads=_lines_read(spec),
        follows_columns=spec.groups != 1,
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
    line = tuned(image.shape[2] * (image.shape[3] + loads[0][0].gap))
    tall = (spec.taps[0] - 1) * spec.dilation[0] + 1

    def start_of(row: Value, down: int) -> Value:
        y = row % results * spec.stride[0] + (down - spec.padding[0])
        return (row // results * height + y.at_least(0).at_most(height)) * line

    reach = Reach(
        lambda first, end: (start_of(first, 0), start_of(end - 1, tall)),
        lambda rows: (rows * spec.stride[0] + (rows // results + 2) * tall) * line,
    )
    return {loads[0][0]: reach} if loads[0][1] == offset else {}
