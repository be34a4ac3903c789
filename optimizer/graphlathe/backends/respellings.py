"""Operators in terms of others, for runtimes whose own version is wrong somewhere.

Each takes the operator, then its arguments. A runtime's table says where one is used.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

RESPELLINGS: dict[str, Callable[..., Any]] = {}
# Below this, six terms of a series are exact in float32, and above it little cancels.
_NEAR_ZERO = 0.06


def _respells(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RESPELLINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _series(x: Tensor, coefficients: list[float], otherwise: Tensor) -> Tensor:
    """x (1 + c0 x + c1 x x + ...) near zero."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in (*coefficients[-2::-1], 1):
        total = total * x + coefficient
    return torch.where(x.abs() < _NEAR_ZERO, total * x, otherwise)


def _log1p(x: Tensor) -> Tensor:
    return _series(x, [(-1) ** n / (n + 1) for n in range(1, 6)], (x + 1).log())


def _expm1(x: Tensor) -> Tensor:
    return _series(x, [1 / math.factorial(n) for n in range(2, 7)], x.exp() - 1)


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x < 0, 0, x) + _log1p((-x.abs()).exp())


def _sigmoid(x: Tensor) -> Tensor:
    small = (-x.abs()).exp()
    return torch.where(x < 0, small, 1) / (small + 1)


def _tanh(x: Tensor) -> Tensor:
    below = _expm1(x.abs() * -2)
    size = -below / (below + 2)
    return torch.where(x < 0, -size, size)


_respells("log1p")(lambda _, x: _log1p(x.to(torch.result_type(x, 1.0))))
_respells("expm1")(lambda _, x: _expm1(x.to(torch.result_type(x, 1.0))))
_respells("sigmoid")(lambda _, x: _sigmoid(x))
_respells("tanh")(lambda _, x: _tanh(x))
_respells("silu")(lambda _, x: x * _sigmoid(x))
_respells("mish")(lambda _, x: x * _tanh(_softplus(x)))
_respells("log_sigmoid")(lambda _, x: -_softplus(-x))
_respells("selu")(lambda _, x: _elu(None, x, 1.6732632423543772, 1.0507009873554805))
_respells("celu")(lambda _, x, alpha=1.0: _elu(None, x, alpha, 1, 1 / alpha))
_respells("square")(lambda _, x: x * x)
_respells("isfinite")(lambda _, x: x.abs() < math.inf)
_respells("isinf")(lambda _, x: x.abs() == math.inf)
_respells("isnan")(lambda _, x: x != x)


@_respells("elu")
def _elu(_: Any, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


@_respells("softplus")
def _scaled_softplus(_: Any, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, _softplus(x * beta) / beta)


@_respells("logaddexp")
def _logaddexp(_: Any, x: Tensor, y: Tensor) -> Tensor:
    apart = torch.where(x > y, x, y) + _log1p((-(x - y).abs()).exp())
    return torch.where(x == y, x + math.log(2), apart)


@_respells("relu relu6 hardtanh hardsigmoid hardswish clamp clamp_min clamp_max maximum minimum")
def _passing_nan(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = operator(*args, **kwargs)
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor) and x.is_floating_point():
            result = torch.where(x != x, math.nan, result)
    return result


@_respells("amax amin")
def _extreme(operator: Any, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """Some runtimes skip NaN, and start from the largest number instead of from infinity."""
    axes = list(dim) or list(range(x.dim()))
    start = -math.inf if "amax" in str(operator) else math.inf

    def count(found: Tensor) -> Tensor:
        return found.to(x.dtype).sum(axes, keepdim)

    result = torch.where(count(x != start) == 0, start, operator(x, axes, keepdim))
    return torch.where(count(x != x) > 0, math.nan, result)


@_respells("sign sgn")
def _sign(_: Any, x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _signs_differ(rest: Tensor, y: Any) -> Tensor:
    return (rest != 0) & torch.logical_xor(rest < 0, torch.zeros_like(rest) + y < 0)


def _tensors(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """In their common type. Compilers would multiply by the reciprocal of a known divisor."""
    kind = torch.result_type(x, y)
    if not isinstance(x, Tensor):
        x = torch.full_like(y, x, dtype=kind)
    x = x.to(kind)
    y = y.to(kind) if isinstance(y, Tensor) else torch.full_like(x, y)
    return x, torch.where(x != x, x, y) if kind.is_floating_point else y


@_respells("remainder")
def _remainder(_: Any, x: Any, y: Any) -> Tensor:
    x, y = _tensors(x, y)
    rest = torch.fmod(x, y)
    return torch.where(_signs_differ(rest, y), rest + y, rest)


@_respells("floor_divide")
def _floor_divide(_: Any, x: Any, y: Any) -> Tensor:
    """The quotient of what divides evenly, since x / y may round up to a whole number."""
    x, y = _tensors(x, y)
    rest = torch.fmod(x, y)
    if not x.is_floating_point():
        return torch.floor_divide(x - rest, y) - _signs_differ(rest, y).to(x.dtype)
    quotient = (x - rest) / y - _signs_differ(rest, y).to(x.dtype)
    whole = quotient.floor()
    return torch.where(y == 0, x / y, torch.where(quotient - whole > 0.5, whole + 1, whole))


@_respells("div")
def _divide(_: Any, x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return _floor_divide(None, x, y)
    x, y = _tensors(x, y)
    if rounding_mode is None:
        return x / y
    if x.is_floating_point():
        return torch.where((quotient := x / y) < 0, quotient.ceil(), quotient.floor())
    return torch.floor_divide(x - torch.fmod(x, y), y)


@_respells("scaled_dot_product_attention")
def _zero_blind_rows(result: Tensor, mask: Tensor) -> Tensor:
    """Unlike the others, it takes the operator's result. A query with no key gets zeros."""
    seeing = mask if mask.dtype == torch.bool else mask != -math.inf
    return torch.where(seeing.any(-1, True), result, 0)


@_respells("copy")
def _copy(_: Any, old: Tensor, new: Tensor, non_blocking: bool = False) -> Tensor:
    return new.to(old.dtype).expand(old.shape).clone()


@_respells("squeeze")
def _squeeze(operator: Any, x: Tensor, *axes: Any) -> Tensor:
    """The exporter fails where no axis has size one."""
    return x.reshape(operator(x, *axes).shape)


@_respells("flip")
def _flip(operator: Any, x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = operator(x, [axis])
    return x


@_respells("upsample_nearest2d")
def _nearest(operator: Any, x: Tensor, sizes: Any, factors: Any) -> Tensor:
    """Runtimes agree on which pixel is nearest only for whole factors."""
    sizes_made = sizes or [int(old * by) for old, by in zip(x.shape[2:], factors, strict=True)]
    pairs = list(zip(x.shape[2:], sizes_made, strict=True))
    ratios = factors or [new / old for old, new in pairs]
    if all(ratio % 1 == 0 for ratio in ratios):
        return operator(x, sizes, factors)
    for axis, ((old, new), ratio) in enumerate(zip(pairs, ratios, strict=True), start=2):
        places = torch.arange(new, dtype=torch.float32, device=x.device) * (1 / ratio)
        x = x.index_select(axis, places.floor().clamp(max=old - 1).long())
    return x


@_respells("upsample_bilinear2d")
def _bilinear(operator: Any, x: Tensor, sizes: Any, corners: bool, factors: Any) -> Tensor:
    """Runtimes take the factor from the sizes, which have been rounded."""
    exact = [old * factor for old, factor in zip(x.shape[2:], factors or (), strict=False)]
    if corners or all(size % 1 == 0 for size in exact):
        return operator(x, sizes, corners, factors)
    for axis, (size, factor) in enumerate(zip(exact, factors, strict=True), start=2):
        centres = torch.arange(int(size), dtype=x.dtype, device=x.device) + 0.5
        places = (centres * (1 / factor) - 0.5).clamp(min=0)
        below, share = places.floor().long(), (places - places.floor()).view(-1, *[1] * (3 - axis))
        above = (below + 1).clamp(max=x.shape[axis] - 1)
        x = x.index_select(axis, below) * (1 - share) + x.index_select(axis, above) * share
    return x
