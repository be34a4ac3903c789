"""Functions on vectors of floats. Their polynomials are fitted here, to about one rounding."""

import math
from collections.abc import Callable
from functools import cache
from operator import or_

import numpy as np

from graphlathe.backends.native.code.values import F32, I32, Value

_LN2 = math.log(2)
# Past this, the normal distribution's tail is below a rounding of anything beside it.
_TAIL = 7.0
# Adding this rounds to a whole number, and leaves that in the low bits as a float's exponent.
_SHIFT = 1.5 * 2**23 + 127
# Pi / 2 as the sum of three floats, which is exact enough up to this angle.
_QUARTER_TURN = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_FURTHEST_ANGLE = 2.0**16


@cache
def _fit(
    function: Callable[[float], tuple[float, float]], low: float, high: float, degree: int
) -> list[float]:
    """Coefficients with a small largest weighted error. `function` gives value and weight."""
    points = low + (high - low) * (1 - np.cos(np.linspace(0.01, np.pi, 400))) / 2
    values, weights = np.array([function(float(point)) for point in points]).T
    emphasis = np.ones_like(points)
    for _ in range(30):
        fitted = np.polyfit(points, values, degree, w=weights * np.sqrt(emphasis))
        emphasis *= abs(np.polyval(fitted, points) - values) * weights + 1e-30
        emphasis /= emphasis.max()
    return [float(coefficient) for coefficient in fitted]


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total = x.times_plus(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = total.times_plus(x, coefficient)
    return total


def _exp_rest(x: float) -> tuple[float, float]:
    return math.expm1(x) / x, abs(x) / math.exp(x) + 1e-3


def _exp2_rest(x: float) -> tuple[float, float]:
    return math.expm1(x * _LN2) / x, abs(x) / 2**x + 1e-3


def _rounded(x: Value) -> tuple[Value, Value]:
    """The nearest whole number n, and 2^n. That is 0 for -127, and infinite for 128."""
    shifted = x + _SHIFT
    return shifted - _SHIFT, (shifted.bits_as(I32) << 23).bits_as(F32)


def exp(x: Value) -> Value:
    x = x.at_least(-110).at_most(100)
    # In two halves, so that results past the normal range come out right.
    half, scale = _rounded(x * (0.5 / _LN2))
    power, other_scale = _rounded(x.times_plus(1 / _LN2, -half))
    power = power + half
    # The first part of ln 2 is so short that its product is exact.
    rest = power.times_plus(0.693359375 - _LN2, power.times_plus(-0.693359375, x))
    return _polynomial(rest, [*_fit(_exp_rest, -_LN2 / 2, _LN2 / 2, 5), 1]) * scale * other_scale


def _exp2(x: Value) -> tuple[Value, Value]:
    """As two factors, for x from -127 to 128."""
    power, scale = _rounded(x)
    return _polynomial(x - power, [*_fit(_exp2_rest, -0.5, 0.5, 4), 1]), scale


def exp2_below_one(x: Value) -> Value:
    """For x up to 0, where its own rounding is the larger error."""
    near_one, scale = _exp2(x.at_least(-127))
    return near_one * scale


def one_plus_exp2(x: Value) -> Value:
    near_one, scale = _exp2(x.at_least(-127).at_most(128))
    return near_one.times_plus(scale, 1)


def _log_rest(square: float) -> tuple[float, float]:
    return 2 * math.atanh(square**0.5) / square**0.5, 1


def log(x: Value) -> Value:
    """x = m 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    tiny = x < 2.0**-126
    bits = tiny.choose(x * 2.0**24, x).bits_as(I32)
    power = (bits - 0x3F3504F3) >> 23
    near_one = (bits - (power << 23)).bits_as(F32)
    ratio = (near_one - 1) / (near_one + 1)
    rest = ratio * _polynomial(ratio * ratio, _fit(_log_rest, 0, 0.0295, 3))
    result = tiny.choose(power - 24, power).to(F32).times_plus(_LN2, rest)
    result = x.equals(0).choose(-math.inf, (x < math.inf).choose(result, x))
    return (x < 0).choose(math.nan, result)


def sigmoid(x: Value) -> Value:
    return 1 / one_plus_exp2(x * (-1 / _LN2))


def silu(x: Value) -> Value:
    return x / one_plus_exp2(x * (-1 / _LN2))


def _tanh_rest(square: float) -> tuple[float, float]:
    return math.tanh(square**0.5) / square**0.5, 1


def tanh(x: Value) -> Value:
    far = x.code.intrinsic("copysign", 1 - 2 / one_plus_exp2(abs(x) * (2 / _LN2)), x)
    return (abs(x) < 0.6).choose(x * _polynomial(x * x, _fit(_tanh_rest, 0, 0.36, 5)), far)


def _tail_exponent(x: float) -> tuple[float, float]:
    tail = math.erfc(x / 2**0.5) / 2
    return math.log2(tail), tail * max(x, 1) + 1e-7


def _tail(distance: Value) -> Value:
    """How much of a normal distribution lies further out."""
    near_one, scale = _exp2(_polynomial(distance, _fit(_tail_exponent, 0, _TAIL, 7)))
    return near_one * scale


def gelu(x: Value) -> Value:
    distance = abs(x).at_most(_TAIL)
    return (-distance).times_plus(_tail(distance), x.at_least(0))


def _erf_rest(square: float) -> tuple[float, float]:
    return math.erf(square**0.5) / square**0.5, 1


def erf(x: Value) -> Value:
    far = _tail((abs(x) * 2**0.5).at_most(_TAIL)).times_plus(-2, 1)
    near = x * _polynomial(x * x, _fit(_erf_rest, 0, 0.64, 5))
    return (abs(x) < 0.8).choose(near, x.code.intrinsic("copysign", far, x))


def _sine_rest(square: float) -> tuple[float, float]:
    return (math.sin(square**0.5) / square**0.5 - 1) / square, square


def _cosine_rest(square: float) -> tuple[float, float]:
    return (math.cos(square**0.5) - 1) / square, square


def _sine(x: Value, quarters: int, name: str) -> Value:
    """Of x plus so many quarter turns."""
    code, shifted = x.code, x.times_plus(2 / math.pi, 1.5 * 2**23)
    turns, rest = shifted - 1.5 * 2**23, x
    for part in _QUARTER_TURN:
        rest = turns.times_plus(-part, rest)
    square, quadrant = rest * rest, shifted.bits_as(I32) + quarters
    odd = rest * _polynomial(square, [*_fit(_sine_rest, 0, 0.63, 2), 1])
    even = _polynomial(square, [*_fit(_cosine_rest, 0, 0.63, 3), 1])
    near = (quadrant & 1).equals(0).choose(odd, even).bits_as(I32) ^ (quadrant & 2) << 30
    result = near.bits_as(F32)
    found = code.variable(result if quarters else x.equals(0).choose(x, result), x.type)
    far = abs(x) > _FURTHEST_ANGLE
    with code.when(across_lanes(far, or_) if x.type.lanes > 1 else far):
        found.value = far.choose(from_the_c_library(name, x), found.value)
    return found.value


def sin(x: Value) -> Value:
    return _sine(x, 0, "sinf")


def cos(x: Value) -> Value:
    return _sine(x, 1, "cosf")


def from_the_c_library(name: str, *given: Value) -> Value:
    """Lane by lane, for functions that models seldom spend time in."""
    code = given[0].code
    values = code.alike(*given)
    if (lanes := values[0].type.lanes) == 1:
        return code.call(name, F32, *values)
    places = [code.on_stack(code.vector) for _ in values]
    for place, value in zip(places, values, strict=True):
        code.store(place, value)
    with code.loop(0, lanes) as lane:
        result = code.call(name, F32, *(code.load(place.offset(lane), F32) for place in places))
        code.store(places[0].offset(lane), result)
    return code.load(places[0], code.vector)


def across_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := x.type.lanes // 2) > 1:
        x = combine(x.shuffled([*range(half)]), x.shuffled([*range(half, 2 * half)]))
    return combine(x.lane(0), x.lane(1))


def transposed(rows: list[Value]) -> list[Value]:
    """As many vectors as they have lanes. Each round swaps one bit of the row and of the lane."""
    count, bit = len(rows), 1
    while bit < count:
        low = [lane - bit + count if lane & bit else lane for lane in range(count)]
        high = [lane + count if lane & bit else lane + bit for lane in range(count)]
        rows = [
            rows[row ^ bit].shuffled(high, rows[row])
            if row & bit
            else rows[row].shuffled(low, rows[row | bit])
            for row in range(count)
        ]
        bit *= 2
    return rows


# Functions that are a long chain of instructions.
SLOW: set[Callable[..., Value]] = {exp, log, sigmoid, silu, tanh, gelu, erf}
