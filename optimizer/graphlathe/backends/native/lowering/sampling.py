"""Bilinear sampling of an image at computed points, as in warping and deformable attention."""

from itertools import product
from typing import Any

from torch.fx import Node

from graphlathe.backends.native.code.values import F32, I32, Value
from graphlathe.backends.native.lowering.pointwise import float_function
from graphlathe.backends.native.lowering.state import State, lowers
from graphlathe.backends.native.tensors.expressions import Expression, apply, number, within
from graphlathe.backends.native.tensors.indices import Index, given, tuned
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.support.strides import channels_last

_BILINEAR, _ZEROS, _BORDER = 0, 0, 1
# A point further outside than this reads no pixel either.
_MARGIN = 2


def _in_pixels(x: Value, size: int, corners: bool, clamps: bool) -> Value:
    x = (x + 1) * ((size - 1) / 2) if corners else (x + 1).times_plus(size / 2, -0.5)
    return x.at_least(0).at_most(size - 1) if clamps else x


def _before(x: Value, size: int) -> Value:
    """The pixel at or before it, counted from the margin."""
    return x.code.intrinsic("floor", x).at_least(-_MARGIN).at_most(size).to(I32) + _MARGIN


def _share(x: Value, side: int) -> Value:
    past = x - x.code.intrinsic("floor", x)
    return past if side else 1 - past


def _weighed(pixel: Value, down: Value, across: Value, total: Value) -> Value:
    return pixel.times_plus(down * across, total)


@lowers("grid_sampler grid_sampler_2d")
def _sample(state: State, node: Node, x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    (mode, padding, corners), shape = settings, state.shape(node)
    plain = mode == _BILINEAR and padding in (_ZEROS, _BORDER)
    if len(shape) != 4 or not plain or not all(isinstance(n, int) and n for n in x.shape[1:]):
        raise Decline("it is not bilinear sampling of an image of a fixed size")
    # With few channels, each lane takes a point of its own.
    order = channels_last(4) if 2 * tuned(shape[1]) >= state.isa.lanes else range(4)
    x, grid = state.stored(x, 1 if order[-1] == 1 else None), state.stored(grid)

    def neighbours(at: Indices, axis: int) -> list[tuple[Index, Expression]]:
        size = tuned(x.shape[axis])
        asked = grid[at[0], at[2], at[3], 3 - axis]
        point = apply(_in_pixels, F32, asked, size, corners, padding == _BORDER)
        first = given(apply(_before, I32, point, size), size + _MARGIN + 1) - _MARGIN
        return [(first + side, apply(_share, F32, point, side)) for side in (0, 1)]

    def element(at: Indices) -> Expression:
        total = number(0)
        for (row, down), (column, across) in product(neighbours(at, 2), neighbours(at, 3)):
            pixel = within(column, x.shape[3], x[at[0], at[1], row, column], number(0))
            pixel = within(row, x.shape[2], pixel, number(0))
            total = float_function(_weighed, pixel, down, across, total)
        return total

    sampled, place = Tensor(shape, F32, element), state.allocate(shape, F32, order)
    sampled.strides = place.tensor.strides
    return state.compute(sampled, place)
