"""Pooling and resizing."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels.step import Sink
from graphlathe.backends.native.kernels.window import Window, window
from graphlathe.backends.native.lowering.lookups import position_in
from graphlathe.backends.native.lowering.pointwise import float_function
from graphlathe.backends.native.lowering.reductions import mean, reduced
from graphlathe.backends.native.lowering.state import Pending, State, lowers
from graphlathe.backends.native.lowering.views import padded
from graphlathe.backends.native.tensors.expressions import (
    MAXIMUM,
    SUM,
    Expression,
    Fold,
    reduction,
)
from graphlathe.backends.native.tensors.indices import Counter, Index, larger, rounded_up, smaller
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import arguments, short_name
from graphlathe.support.strides import channels_last

# Resizing is probed with an identity matrix of the axis's size.
_LONGEST_AXIS = 4096


def _spatial(node: Node) -> int:
    return int(re.findall(r"(\d)d", short_name(node))[0])


def as_plane(x: Tensor) -> Tensor:
    """[batch, channels, ...] of one or two spatial axes as [batch, height, width, channels]."""
    return x.reshaped([*x.shape[:2], *[1] * (4 - len(x.shape)), *x.shape[2:]]).permuted(
        (0, 2, 3, 1)
    )


def in_plane(numbers: Sequence[Any], fill: int) -> tuple[Any, ...]:
    return (*[fill] * (2 - len(numbers)), *numbers)


def slides(state: State, x: Tensor) -> bool:
    """Whether the window kernel can take it."""
    wide = isinstance(x.shape[1], int) and 2 * x.shape[1] >= state.isa.lanes
    return wide and x.type == F32 and len(x.shape) in (3, 4) and isinstance(x.shape[-1], int)


def sliding(
    state: State,
    x: Tensor,
    shape: Indices,
    geometry: Sequence[Sequence[int]],
    site: str | None = None,
    **more: Any,
) -> Pending:
    """`geometry` is the taps, the stride, the padding and the dilation."""
    taps, stride, padding, dilation = map(in_plane, geometry, (1, 1, 0, 1))
    # Without groups, each element is read alone.
    image = as_plane(state.stored(x, None if more.get("groups") == 1 else 1))
    spec = Window(image, taps, stride, padding, dilation, in_plane(shape[2:], 1), **more)

    def build(sink: Sink) -> Any:
        by_channel = sink.at(lambda *at: [at[0], at[3], *at[5 - len(shape) : 3]])
        return replace(window(spec, state.isa.lanes, state.isa.registers, by_channel), site=site)

    return Pending(shape, channels_last(len(shape)), build)


def windows(
    x: Tensor, shape: Indices, geometry: Sequence[Sequence[int]], fill: float = 0
) -> Tensor:
    """The result's axes, then one for the taps along each spatial axis."""
    taps, stride, padding, dilation = geometry
    first = len(x.shape) - len(taps)
    # One size more than is read, so that it counts as padded at its far end too.
    reach = [
        size * s + k * d + 1
        for size, k, s, d in zip(shape[first:], taps, stride, dilation, strict=True)
    ]
    whole = padded(x, [*[0] * first, *padding], [*x.shape[:first], *reach], fill)

    def source(at: Indices) -> Indices:
        steps = zip(at[first : len(shape)], at[len(shape) :], stride, dilation, strict=True)
        return [*at[:first], *(result * s + tap * d for result, tap, s, d in steps)]

    return whole.view([*x.shape[:first], *shape[first:], *taps], source)


def _geometry(node: Node) -> list[list[int]]:
    given, count = arguments(node), _spatial(node)
    listed = [
        given["kernel_size"],
        given["stride"] or given["kernel_size"],
        given["padding"],
        given.get("dilation", 1),
    ]
    each = [[x] if isinstance(x, int) else list(x) for x in listed]
    if not all(isinstance(number, int) for numbers in each for number in numbers):
        raise Decline("its window is dynamic")
    return [numbers * count if len(numbers) == 1 else numbers for numbers in each]


def _pooled(
    state: State, x: Tensor, shape: Indices, geometry: Sequence[Sequence[int]], fold: Fold
) -> Any:
    if slides(state, x) and len(x.shape) == len(geometry[0]) + 2:
        return sliding(state, x, shape, geometry, fold=fold)
    taps = windows(state.stored(x), shape, geometry, fold.start(x.type))
    return reduced(fold, taps, range(len(shape), len(taps.shape))).reshaped(shape)


@lowers("max_pool1d max_pool2d max_pool3d")
def _max_pool(state: State, node: Node, x: Tensor, *settings: Any) -> Any:
    return _pooled(state, x, state.shape(node), _geometry(node), MAXIMUM)


@lowers("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(state: State, node: Node, x: Tensor, *settings: Any) -> Any:
    given, geometry = arguments(node), _geometry(node)

    def count(at: Indices) -> Index:
        found: Index = 1
        first = len(at) - len(geometry[0])
        for result, size, taps, step, margin, _ in zip(
            at[first:], x.shape[first:], *geometry, strict=True
        ):
            start, counted = result * step - margin, margin * given["count_include_pad"]
            found *= smaller(start + taps, size + counted) - larger(start, -counted)
        return given.get("divisor_override") or found

    return _divided(state, x, state.shape(node), geometry, count)


def _divided(
    state: State, x: Tensor, shape: Indices, geometry: Sequence[Sequence[int]], count: Any
) -> Any:
    if x.type != F32:
        raise Decline("it averages integers")
    sums = _pooled(state, x, shape, geometry, SUM)
    if isinstance(sums, Tensor):
        return Tensor(shape, F32, lambda at: float_function(operator.truediv, sums[at], count(at)))
    return sums.then(lambda code, at, total: total * (1 / code.index(count(at)).to(F32)))


@lowers("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d")
def _adaptive_pool(state: State, node: Node, x: Tensor, sizes: Any) -> Any:
    shape, first = state.shape(node), len(x.shape) - _spatial(node)
    pairs = list(zip(x.shape[first:], shape[first:], strict=True))
    if all(new == 1 for _, new in pairs):
        return mean(state.stored(x) if x.sample.reduces else x, range(first, len(shape)))
    if all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in pairs):
        taps: list[Any] = [old // new for old, new in pairs]
        return _divided(
            state,
            x,
            shape,
            [taps, taps, [0] * len(taps), [1] * len(taps)],
            lambda at: math.prod(taps),
        )
    # Each pixel has a window of its own size, so the vectors must run along the channels.
    if x.shape[first - 1] == 1:
        raise Decline("its windows differ in size, and it has one channel")
    x = state.stored(x, first - 1)

    def element(at: Indices) -> Expression:
        starts = [index * old // new for index, (old, new) in zip(at[first:], pairs, strict=True)]
        ends = [
            rounded_up((index + 1) * old, new)
            for index, (old, new) in zip(at[first:], pairs, strict=True)
        ]
        counters = [Counter(end - start) for start, end in zip(starts, ends, strict=True)]
        pixel = x[
            [
                *at[:first],
                *(start + each.index for start, each in zip(starts, counters, strict=True)),
            ]
        ]
        count = math.prod(each.extent for each in counters)  # type: ignore[misc]
        return float_function(operator.truediv, reduction(SUM, pixel, counters), count)

    return state.stored(Tensor(shape, F32, element), first - 1)


@lowers(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def _resize(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    """One axis after the other, with the weights that PyTorch itself gives to unit impulses."""
    shape, given = state.shape(node), arguments(node)
    factors, nearest = given.get("scale_factors"), "nearest" in short_name(node)
    if "scale_factors" not in given or (x.type != F32 and not nearest):
        raise Decline("it is not the usual form of resizing")
    x = state.stored(x)
    for axis in range(len(shape) - 1, 1, -1):
        new = [*x.shape[:axis], *shape[axis:]]
        if nearest and factors and factors[axis - 2] % 1 == 0:
            x = x.moved(axis, new, lambda at, by=int(factors[axis - 2]): at // by)  # type: ignore[misc]
        else:
            x = _blended(state, x, axis, new, _weights(node, x.shape, shape, axis), nearest)
            # What is to lie in rows is turned while it is still small.
            turned = state.wanted_fastest(node) == len(shape) - 1
            x = x if nearest or axis == 2 else state.stored(x, -1 if turned else None)
    return x


def _weights(node: Node, old: Indices, new: Indices, axis: int) -> torch.Tensor:
    """As a matrix of new positions by old ones."""
    size, given = old[axis], dict(arguments(node))
    if not isinstance(size, int) or not isinstance(new[axis], int) or size > _LONGEST_AXIS:
        raise Decline("its size is dynamic, or very large")
    # Two pixels on the other axes, since some kernels treat a single one apart.
    sizes = [size if at == axis else 2 for at in range(2, len(old))]
    impulses = torch.eye(size).reshape(
        size, 1, *(n if at == axis else 1 for at, n in enumerate(sizes, 2))
    )
    for name, own, same in (("output_size", new[axis], 2), ("scale_factors", None, 1.0)):
        if given[name] is not None:
            given[name] = [
                (own or given[name][at - 2]) if at == axis else same for at in range(2, len(old))
            ]
    given["input"] = impulses.expand(size, 1, *sizes).contiguous()
    responses: torch.Tensor = node.target(**given)  # type: ignore[operator]
    return responses.movedim(axis, 1).flatten(2)[..., 0].t()


def _blended(
    state: State, x: Tensor, axis: int, shape: Indices, weights: torch.Tensor, nearest: bool
) -> Tensor:
    count = int((weights != 0).sum(1).max())
    places = weights.abs().topk(count, 1).indices
    shares = weights.gather(1, places)
    # A tap that is not needed reads the first one's pixel, so that no other NaN gets in.
    places = places.where(shares != 0, places[:, :1])
    tables = [state.constant(table.t().contiguous()) for table in (places.int(), shares)]

    def element(at: Indices) -> Expression:
        total = None
        for tap in range(count):
            place, share = (table[[tap, at[axis]]] for table in tables)
            pixel = x[[*at[:axis], position_in(place, x.shape[axis]), *at[axis + 1 :]]]
            step = (
                (operator.mul, pixel, share)
                if total is None
                else (Value.times_plus, pixel, share, total)
            )
            total = pixel if nearest else float_function(*step)
        assert total is not None
        return total

    blended = Tensor(shape, x.type, element)
    blended.strides = x.strides
    return blended
