"""Reductions, norms and softmax."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.values import BOOL, F32, I64, Value
from graphlathe.backends.native.kernels.scan import running_sum
from graphlathe.backends.native.lowering.pointwise import FUNCTIONS, float_function
from graphlathe.backends.native.lowering.state import LOWERINGS, TYPES, State, lowers
from graphlathe.backends.native.tensors.expressions import (
    MAXIMUM,
    MINIMUM,
    PRODUCT,
    SUM,
    Expression,
    Fold,
    apply,
    position,
    reduction,
)
from graphlathe.backends.native.tensors.indices import Counter, Index
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import arguments, axes_of, dtype, short_name, tensors_in

_FOLDS = {"sum": SUM, "mean": SUM, "prod": PRODUCT, "any": MAXIMUM, "all": MINIMUM}
_FOLDS |= {"amax": MAXIMUM, "max": MAXIMUM, "argmax": MAXIMUM}
_FOLDS |= {"amin": MINIMUM, "min": MINIMUM, "argmin": MINIMUM}


def reduced(fold: Fold, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size one."""
    counters = {
        axis: Counter(x.shape[axis]) for axis in x.order if axis in axes and x.shape[axis] != 1
    }

    def element(at: Indices) -> Expression:
        whole = [
            counters[axis].index if axis in counters else index for axis, index in enumerate(at)
        ]
        return reduction(fold, x[whole], [*counters.values()])

    return Tensor(
        [1 if axis in axes else size for axis, size in enumerate(x.shape)], x.type, element
    )


def combined(function: Callable[..., Any], first: Tensor, *others: Any) -> Tensor:
    """Of floats and numbers, which broadcast to the shape of the first."""
    sources = [x.broadcast(first.shape) if isinstance(x, Tensor) else x for x in (first, *others)]
    return Tensor(
        first.shape,
        F32,
        lambda at: float_function(
            function, *(x[at] if isinstance(x, Tensor) else x for x in sources)
        ),
    )


def _count(x: Tensor, axes: Sequence[int]) -> Index:
    return math.prod(x.shape[axis] for axis in axes if x.shape)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return combined(operator.truediv, reduced(SUM, x, axes), _count(x, axes))


def _squared_distance(x: Value, centre: Value) -> Value:
    return (x - centre) * (x - centre)


def _inverse_deviation(variance: Value, eps: Value) -> Value:
    return FUNCTIONS["rsqrt"](variance + eps)


def _plain(state: State, x: Tensor) -> Tensor:
    """Without a reduction of its own, which would be made again for each element."""
    return state.stored(x) if x.sample.reduces else x


def _shared(state: State, x: Tensor, axes: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """What keeps a statistic of `x`: the loop over a row, or else memory."""
    moving = [axis for axis in axes if x.shape and x.shape[axis] != 1]
    by_rows = len(moving) == 1 and x.runs_along(moving[0])
    return (lambda statistic: statistic) if by_rows else state.stored


@lowers("sum mean prod any all amax amin")
def _reduction(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    name, kind, given = short_name(node), TYPES[dtype(node)], arguments(node).get("dim")
    if given in ([], ()) and name in ("any", "all"):
        raise Decline("it reduces no axis")
    x, inner, axes = (
        _plain(state, x),
        BOOL if name in ("any", "all") else kind,
        axes_of(given, len(x.shape)),
    )
    terms = x.cast(inner)
    found = mean(terms, axes) if name == "mean" else reduced(_FOLDS[name], terms, axes)
    return found.cast(kind).reshaped(state.shape(node))


def _place_if_best(x: Value, best: Value, place: Value) -> Value:
    return (x.equals(best) | x.differs(x)).choose(place, 2**62)


@lowers("max min argmax argmin")
def _extreme(state: State, node: Node, x: Tensor, *settings: Any) -> Any:
    name, axis = short_name(node), arguments(node).get("dim")
    if settings and isinstance(settings[0], Tensor):
        return LOWERINGS[f"{name}imum"](state, node, x, *settings)
    x = state.stored(x.reshaped([x.count]) if axis is None or not x.shape else x)
    axis, shape = (
        (axis or 0) % len(x.shape),
        [state.size(size) for size in tensors_in(node)[0].shape],
    )
    best = state.stored(reduced(_FOLDS[name], x, [axis]))
    spread = best.broadcast(x.shape)
    places = Tensor(
        x.shape,
        I64,
        lambda at: apply(_place_if_best, I64, x[at], spread[at], position(at[axis], I64)),
    )
    first = reduced(MINIMUM, places, [axis]).reshaped(shape)
    if name.startswith("arg"):
        return first
    return (best.reshaped(shape), first) if len(tensors_in(node)) > 1 else best.reshaped(shape)


@lowers("var std")
def _variance(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    given, x = arguments(node), state.stored(x)
    axes, correction = (
        axes_of(given.get("dim"), len(x.shape)),
        given.get("correction", given.get("unbiased")),
    )
    squares = reduced(SUM, combined(_squared_distance, x, state.stored(mean(x, axes))), axes)
    finish = _deviation if short_name(node) == "std" else _corrected
    found = combined(
        finish, squares, _count(x, axes), 1 if correction is None else float(correction)
    )
    return found.reshaped(state.shape(node))


def _corrected(squares: Value, count: Value, correction: Value) -> Value:
    return squares / (count - correction).at_least(0)


def _deviation(squares: Value, count: Value, correction: Value) -> Value:
    return FUNCTIONS["sqrt"](_corrected(squares, count, correction))


@lowers("linalg_vector_norm")
def _vector_norm(
    state: State, node: Node, x: Tensor, order: Any, axes: Any, *settings: Any
) -> Tensor:
    x, axes = _plain(state, x), axes_of(axes, len(x.shape))
    if order == 2:
        found = combined(FUNCTIONS["sqrt"], reduced(SUM, combined(FUNCTIONS["square"], x), axes))
    elif order in (1, math.inf):
        found = reduced(SUM if order == 1 else MAXIMUM, combined(abs, x), axes)
    else:
        raise Decline("its order is not 1, 2 or infinity")
    return found.reshaped(state.shape(node))


@lowers("cumsum")
def _running_sum(state: State, node: Node, x: Tensor, axis: int, *settings: Any) -> Tensor:
    if not x.shape:
        raise Decline("it sums a scalar")
    x, kind = _plain(state, x), TYPES[dtype(node)]
    place = state.allocate(x.shape, kind, x.order)
    state.add(running_sum(x.cast(kind), axis % len(x.shape), place))
    return place.tensor


def _affine(state: State, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    for function, factor in ((operator.mul, weight), (operator.add, bias)):
        x = x if factor is None else combined(function, x, state.stored(factor))
    return x


def _standardized(x: Value, centre: Value, scale: Value) -> Value:
    return (x - centre) * scale


@lowers("layer_norm")
def _layer_norm(
    state: State, node: Node, x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    axes = range(len(x.shape) - len(sizes), len(x.shape))
    x = state.stored(x, -1 if len(sizes) == 1 else None)
    keep = _shared(state, x, axes)
    centre = keep(mean(x, axes))
    scale = keep(
        combined(_inverse_deviation, mean(combined(_squared_distance, x, centre), axes), eps)
    )
    return _affine(state, combined(_standardized, x, centre, scale), weight, bias)


@lowers("rms_norm")
def _rms_norm(
    state: State, node: Node, x: Tensor, sizes: Any, weight: Any, eps: float | None
) -> Tensor:
    axes = range(len(x.shape) - len(sizes), len(x.shape))
    x = state.stored(x, -1 if len(sizes) == 1 else None)
    squares = mean(combined(FUNCTIONS["square"], x), axes)
    scale = _shared(state, x, axes)(
        combined(_inverse_deviation, squares, 2**-23 if eps is None else eps)
    )
    return _affine(state, combined(operator.mul, x, scale), weight, None)


def _spread_in_group(variance: Value, own: Value, centre: Value) -> Value:
    return variance + _squared_distance(own, centre)


@lowers("group_norm")
def _group_norm(
    state: State, node: Node, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    """A group's moments follow from its channels', so the image is read in its own order."""
    x, image = state.stored(x), range(2, len(x.shape))
    batch, channels = x.shape[:2]
    means = state.stored(mean(x, image))
    variances = state.stored(mean(combined(_squared_distance, x, means), image))

    def over_groups(
        statistic: Tensor, finish: Callable[[Tensor], Tensor] = lambda same: same
    ) -> Tensor:
        size = channels // groups
        found = state.stored(finish(mean(statistic.reshaped([batch, groups, size]), [2])))
        return state.stored(
            Tensor(
                means.shape, F32, lambda at: float_function(_same, found[[at[0], at[1] // size, 0]])
            ),
            1,
        )

    centre = over_groups(means)
    scale = over_groups(
        combined(_spread_in_group, variances, means, centre),
        lambda spread: combined(_inverse_deviation, spread, eps),
    )
    weight, bias = (
        None if f is None else f.reshaped([channels, *[1] * len(image)]) for f in (weight, bias)
    )
    return _affine(state, combined(_standardized, x, centre, scale), weight, bias)


def _same(x: Value) -> Value:
    return x


def _exp_below(x: Value, top: Value) -> Value:
    return maths.exp(x - top)


def _share(weight: Value, total: Value, top: Value | None = None) -> Value:
    """With `top`, a row that is all hidden gives zeros."""
    share = weight * (1 / total)
    return share if top is None else top.equals(-math.inf).choose(0, share)


def _log_share(x: Value, top: Value, total: Value) -> Value:
    return x - top - maths.log(total)


@lowers("softmax log_softmax _safe_softmax")
def _softmax(state: State, node: Node, x: Tensor, axis: int, *settings: Any) -> Tensor:
    if x.type != F32:
        raise Decline("it casts first")
    x, axes = state.stored(x), axes_of(axis, len(x.shape))
    keep = _shared(state, x, axes)
    top = keep(reduced(MAXIMUM, x, axes))
    weights = combined(_exp_below, x, top)
    total = keep(reduced(SUM, weights, axes))
    if short_name(node) == "log_softmax":
        return combined(_log_share, x, top, total)
    return combined(_share, weights, total, *[top] * (short_name(node) == "_safe_softmax"))
