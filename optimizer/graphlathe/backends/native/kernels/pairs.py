"""Prepares the weights and the rows of a paired product.

That is Winograd's inner product, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1.
The last two terms belong to a row and to a column, so they are nearly free. With two of every three
products made this way, it also uses the adders that some cores have beside their multipliers.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

import torch

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.values import F32, I32, Value
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index

# A paired row is followed by its scale, its sum of a0 a1, and whether it needs plain products.
SCALE, CORRECTION, UNEVEN = range(3)
# The error follows a row's largest elements, so most must be within this of its root mean square.
_SMALLEST = 2**-8


def in_threes(weights: torch.Tensor, lanes: int) -> torch.Tensor:
    """Each column at unit size, in threes; then its sum of b0 b1, and its scale."""
    depth = weights.shape[-2]
    scale = torch.linalg.vector_norm(weights, dim=-2, keepdim=True, dtype=torch.float64)
    scale = (scale / math.sqrt(depth)).float()
    unit = (weights / scale.where(scale > 0, 1)).float()
    whole = depth // (3 * lanes) * 3 * lanes
    threes = unit[..., :whole, :].unflatten(-2, (-1, 3, lanes))
    # As in the rows, so that the sum of a0 a1 does not grow after a ReLU.
    threes[..., 0, 1::2, :] *= -1
    both = (threes[..., 0, :, :] * threes[..., 1, :, :]).sum((-2, -3), dtype=torch.float64)
    ordered = threes.transpose(-2, -3).flatten(-4, -2)
    return torch.cat([ordered, unit[..., whole:, :], both[..., None, :].float(), scale], -2)


def to_unit_size(code: Writer, row: Value, depth: int, notes: Value) -> None:
    """In place. `notes` gets what the products need to know of the row."""
    lanes, zero = code.lanes, code.value(0, code.vector)
    threes = depth // (3 * lanes)

    def each_three(body: Callable[[list[Index]], None]) -> None:
        with code.each(0, threes) as three:
            body([code.run((3 * three + at) * lanes, depth, full=True) for at in range(3)])
        for at in range(3 * threes * lanes, depth, lanes):
            body([code.run(at, depth)])

    squares = [code.variable(zero) for _ in range(3)]

    def add_squares(runs: list[Index]) -> None:
        for run, total in zip(runs, squares, strict=False):
            x = code.read(row, run)
            total.value = x.times_plus(x, total.value)

    each_three(add_squares)
    mean = maths.across_lanes(reduce(add, (total.value for total in squares)), add) * (1 / depth)
    in_range = (mean > 1e-30) & (mean < 1e30)
    size = in_range.choose(code.intrinsic("sqrt", mean), 1)
    factor = code.value(1 / size, code.vector)
    signed = factor * code.listed([(-1) ** lane for lane in range(lanes)], F32)
    both, balance = code.variable(zero), code.variable(0, I32 * lanes)

    def rescale(runs: list[Index]) -> None:
        factors = [signed, factor, factor] if len(runs) == 3 else [factor]
        scaled = [code.read(row, run) * by for run, by in zip(runs, factors, strict=True)]
        for run, x in zip(runs, scaled, strict=True):
            code.write(row, run, x)
        if len(runs) == 3:
            both.value = scaled[0].times_plus(scaled[1], both.value)
        # One up for each element that is not zero, and two down for each that is large.
        for x in scaled:
            count = x.differs(0).choose(balance.value + 1, balance.value)
            balance.value = (abs(x) >= _SMALLEST).choose(count - 2, count)

    each_three(rescale)
    uneven = (maths.across_lanes(balance.value, add) > 0) | ~(in_range | mean.equals(0))
    # A row of zeros gives exactly zero.
    nothing = mean.equals(0) & ~uneven
    code.store(notes.offset(SCALE), nothing.choose(0, size))
    code.store(notes.offset(CORRECTION), maths.across_lanes(both.value, add))
    code.store(notes.offset(UNEVEN), uneven.to(I32))
