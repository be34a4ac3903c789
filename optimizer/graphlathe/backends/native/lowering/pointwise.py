"""Elementwise operators, and those that make a tensor from nothing."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.values import BOOL, F32, I64, Type, Value
from graphlathe.backends.native.lowering.state import LOWERINGS, TYPES, State, lowers
from graphlathe.backends.native.tensors.expressions import (
    Expression,
    apply,
    cast,
    maximum,
    minimum,
    number,
    position,
)
from graphlathe.backends.native.tensors.indices import Sum, tuned
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import arguments, dtype, value


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


def _clamp_to_tensors(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _rounded(name: str) -> Callable[[Value], Value]:
    return lambda x: x.code.intrinsic(name, x) if x.type.is_float else x


def _divisor(y: Value) -> Value:
    """The hardware traps on 0, which a check reports, and on the least integer over -1."""
    return (y.equals(0) | (y.equals(-1) if y.type.signed else False)).choose(1, y)


def _truncated(x: Value, y: Value) -> Value:
    if x.type.is_float:
        return _rounded("trunc")(x / y)
    return y.equals(-1).choose(-x, x // _divisor(y)) if y.type.signed else x // _divisor(y)


def _fmod(x: Value, y: Value) -> Value:
    return maths.from_the_c_library("fmodf", x, y) if x.type.is_float else x % _divisor(y)


def _steps_down(rest: Value, y: Value) -> Value:
    return rest.differs(0) & ((rest < 0) ^ (y < 0))


def _remainder(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    return _steps_down(rest, y).choose(rest + y, rest)


def _floor_divide(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    down = _steps_down(rest, y).to(x.type * 1)
    if not x.type.is_float:
        return _truncated(x, y) - down
    quotient = (x - rest) / y - down
    whole = _rounded("floor")(quotient)
    return y.equals(0).choose(x / y, (quotient - whole > 0.5).choose(whole + 1, whole))


def _divide(x: Value, y: Value, rounding: str | None = None) -> Value:
    return (
        x / y if rounding is None else (_floor_divide if rounding == "floor" else _truncated)(x, y)
    )


def _add(x: Value, y: Value, alpha: Value | None = None) -> Value:
    y = y if alpha is None else y * alpha
    return x | y if x.type.bits == 1 else x + y


def _expm1(x: Value) -> Value:
    """With t = tanh(x / 2) it is 2 t / (1 - t), which cancels nothing near zero."""
    half = maths.tanh(x * 0.5)
    return (abs(x) < 1).choose(2 * half / (1 - half), maths.exp(x) - 1)


def _log1p(x: Value) -> Value:
    rounded = x + 1
    exact = rounded.equals(1) | rounded.equals(math.inf)
    return exact.choose(x, maths.log(rounded) * (x / (rounded - 1)))


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return (x > 0).choose(x * scale, _expm1(x * input_scale) * (alpha * scale))


def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return (x * beta > threshold).choose(x, _log1p(maths.exp(x * beta)) / beta)


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return maths.gelu(x)
    slope = -2 * math.sqrt(2 / math.pi) / math.log(2)
    return x / maths.one_plus_exp2(x * (x * x).times_plus(slope * 0.044715, slope))


def _sqrt(x: Value) -> Value:
    return x.code.intrinsic("sqrt", x)


def _gate(x: Value) -> Value:
    return _clamp(x + 3, 0, 6)  # type: ignore[arg-type]


def _nan_to_num(x: Value, *given: Value | None) -> Value:
    if not x.type.is_float:
        return x
    top = torch.finfo(torch.float32).max
    nan, high, low = (
        default if each is None else each
        for each, default in zip(given, (0, top, -top), strict=True)
    )
    return x.differs(x).choose(
        nan, x.equals(math.inf).choose(high, x.equals(-math.inf).choose(low, x))
    )


def _floats_only(test: Callable[[Value], Value], otherwise: bool) -> Callable[[Value], Any]:
    return lambda x: test(x) if x.type.is_float else otherwise


_IN_THE_C_LIBRARY = """tan asin acos atan atan2 sinh cosh asinh acosh atanh exp2 log2 log10
    erfc hypot copysign"""
# Each takes its operator's arguments, with tensors and numbers in the type of its result.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda x, y, alpha=None: x - (y if alpha is None else y * alpha),
    "rsub": lambda x, y, alpha=None: y - (x if alpha is None else x * alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "neg": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": _sqrt,
    "rsqrt": lambda x: 1 / _sqrt(x),
    "sign": lambda x: (x > 0).to(x.type * 1) - (x < 0).to(x.type * 1),
    **{name: _rounded(name) for name in ("floor", "ceil", "trunc")},
    "round": _rounded("roundeven"),
    "maximum": maximum,
    "minimum": minimum,
    **dict.fromkeys(("clamp", "clip", "clamp_min", "hardtanh"), _clamp),
    "clamp_max": lambda x, high: x.at_most(high),
    "relu": lambda x: x.at_least(0),
    "leaky_relu": lambda x, slope: (x > 0).choose(x, x * slope),
    "hardsigmoid": lambda x: _gate(x) / 6,
    "hardswish": lambda x: x * _gate(x) * (1 / 6),
    "exp": maths.exp,
    "expm1": _expm1,
    "log": maths.log,
    "log1p": _log1p,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "sigmoid": maths.sigmoid,
    "silu": maths.silu,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "mish": lambda x: x * maths.tanh(_softplus(x)),
    "log_sigmoid": lambda x: x.at_most(0) - _log1p(maths.exp(-abs(x))),
    "nan_to_num": _nan_to_num,
    "bitwise_not": operator.invert,
    **dict.fromkeys(("bitwise_and", "__and__", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "__or__", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "__xor__", "logical_xor"), operator.xor),
    "logical_not": operator.invert,
    "sin": maths.sin,
    "cos": maths.cos,
    **{name: partial(maths.from_the_c_library, f"{name}f") for name in _IN_THE_C_LIBRARY.split()},
}
maths.SLOW.update(FUNCTIONS[name] for name in ("gelu", "elu", "softplus", "mish", "log_sigmoid"))
# These give a mask, and take their operands in the type that they have in common.
_TESTS: dict[str, Callable[..., Any]] = {
    "eq": Value.equals,
    "ne": Value.differs,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": _floats_only(lambda x: x.differs(x), False),
    "isinf": _floats_only(lambda x: abs(x).equals(math.inf), False),
    "isfinite": _floats_only(lambda x: abs(x) < math.inf, True),
}
_POWERS: dict[Any, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _sqrt,
    -0.5: lambda x: 1 / _sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
_POWER = partial(maths.from_the_c_library, "powf")


def scalar(given: Any, kind: Type) -> Any:
    """A number or a size as an expression. Anything else stays what it is."""
    if isinstance(given, Sum):
        return position(given, kind)
    least = -(2 ** (kind.bits - 1)) * kind.signed
    whole = isinstance(given, int) and not kind.is_float and kind != BOOL
    if whole and not least <= given < least + 2**kind.bits:
        raise Decline("a number does not fit its type")
    return (
        number(bool(given) if kind == BOOL else given, kind)
        if isinstance(given, int | float)
        else given
    )


def mapped(
    state: State,
    shape: Indices,
    function: Callable[..., Any],
    kind: Type,
    *operands: tuple[Any, Type],
) -> Tensor:
    """`function` of each operand, broadcast and in the type beside it."""
    count = tuned(math.prod(shape))
    tensors = [x for x, _ in operands if isinstance(x, Tensor)]
    leader = next(
        (x for x in tensors if x.shape == tuple(shape) and state.value_of(x) is None), None
    )

    def source(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        missing = len(shape) - len(x.shape)
        if leader and (held := state.value_of(x)) is not None:
            x = state.constant(held, [axis - missing for axis in leader.order if axis >= missing])
        # What is read many times over is computed once.
        return (state.stored(x) if tuned(x.count) < count and x.sample.loads() else x).broadcast(
            shape
        )

    sources = [(source(x), own) for x, own in operands]

    def element(at: Indices) -> Expression:
        given = (
            cast(x[at], own) if isinstance(x, Tensor) else scalar(x, own) for x, own in sources
        )
        return apply(function, kind, *given)

    return Tensor(shape, kind, element)


def _elementwise(function: Callable[..., Any], state: State, node: Node, *given: Any) -> Tensor:
    kind, names = TYPES[dtype(node)], list(arguments(node))
    if "decimals" in names:
        raise Decline("it rounds to decimals")
    if function in (_clamp, FUNCTIONS["clamp_max"]) and any(
        isinstance(x, Tensor) for x in given[1:]
    ):
        function, given = (
            _clamp_to_tensors,
            (given[0], *[None] * (function is not _clamp), *given[1:]),
        )
    if "alpha" in names[2:] and given[-1] == 1:
        given = given[:-1]
    return mapped(state, state.shape(node), function, kind, *((x, kind) for x in given))


def _test(function: Callable[..., Any], state: State, node: Node, *given: Any) -> Tensor:
    sides: list[Any] = [value(x) if isinstance(x, Node) else x for x in node.args]
    common = torch.result_type(
        *(1 if isinstance(x, torch.SymInt) else x for x in (sides[0], sides[-1]))
    )
    if common not in TYPES:
        raise Decline(f"it compares in {common}")
    return mapped(state, state.shape(node), function, BOOL, *((x, TYPES[common]) for x in given))


LOWERINGS.update({name: partial(_elementwise, function) for name, function in FUNCTIONS.items()})
LOWERINGS.update({name: partial(_test, function) for name, function in _TESTS.items()})


@lowers("pow")
def _power(state: State, node: Node, x: Any, exponent: Any) -> Tensor:
    known = _POWERS.get(exponent) if isinstance(exponent, int | float) else None
    if not dtype(node).is_floating_point and not (known and exponent > 0):
        raise Decline("it raises integers to a power")
    return (
        _elementwise(known, state, node, x)
        if known
        else _elementwise(_POWER, state, node, x, exponent)
    )


@lowers("where")
def _where(state: State, node: Node, mask: Tensor, yes: Any, no: Any) -> Tensor:
    kind = TYPES[dtype(node)]
    return mapped(
        state, state.shape(node), Value.choose, kind, (mask, BOOL), (yes, kind), (no, kind)
    )


@lowers("masked_fill")
def _masked_fill(state: State, node: Node, x: Tensor, mask: Tensor, fill: Any) -> Tensor:
    return _where(state, node, mask, fill, x)


@lowers("prelu")
def _prelu(state: State, node: Node, x: Tensor, slopes: Tensor) -> Tensor:
    slopes = slopes.reshaped([slopes.count, *[1] * (len(x.shape) - 2)] if len(x.shape) > 1 else [])
    return _elementwise(FUNCTIONS["leaky_relu"], state, node, x, slopes)


@lowers("_to_copy type_as")
def _cast(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    return x.cast(TYPES[dtype(node)])


@lowers("copy")
def _copy(state: State, node: Node, old: Tensor, new: Tensor, *settings: Any) -> Tensor:
    return _cast(state, node, new).broadcast(old.shape)


def _filled(fill: Any, state: State, node: Node, *given: Any) -> Tensor:
    """`fill` is the value, or the name of the argument that holds it."""
    fill = dict(zip(arguments(node), given, strict=True)).get(fill, fill)
    if isinstance(fill, Tensor):
        return _cast(state, node, fill).broadcast(state.shape(node))
    kind = TYPES[dtype(node)]
    return Tensor(state.shape(node), kind, lambda at: scalar(fill, kind))


for _fill, _names in {
    0: "zeros zeros_like new_zeros empty empty_like new_empty",
    1: "ones ones_like new_ones",
    "fill_value": "full full_like new_full",
    "value": "fill",
    "s": "scalar_tensor",
}.items():
    lowers(_names)(partial(_filled, _fill))


@lowers("arange")
def _arange(state: State, node: Node, *given: Any) -> Tensor:
    named = dict(zip(arguments(node), given, strict=True))
    start, step, kind = named.get("start", 0), named.get("step", 1), TYPES[dtype(node)]
    if any(isinstance(x, float) and not x.is_integer() for x in (start, step)):
        raise Decline("PyTorch counts its fractions in float64")
    start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    return Tensor(
        state.shape(node), kind, lambda at: cast(position(start + at[0] * step, I64), kind)
    )


def float_function(function: Callable[..., Any], *operands: Any) -> Expression:
    return apply(function, F32, *(scalar(x, F32) for x in operands))
