"""Awkward values of each dtype, and how far a runtime's answer on them can be trusted."""

import math

import torch

from graphlathe.backends.trust import Trust
from tests.operators.cases import GRID, Positions, Weight

DTYPES = [
    getattr(torch, name)
    for name in (
        "float32",
        "int64",
        "bool",
        "int32",
        "float16",
        "bfloat16",
        "float64",
        "uint8",
        "int8",
    )
]
CLOSE = {torch.float32: 2e-5, torch.float64: 1e-10, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Each kind of value, with what is left of the trust in an operator that fails on it.
FLOAT_KINDS = {
    "ordinary": Trust.OUT,
    "ties": Trust.OUT,
    "shifted": Trust.OUT,
    "edges": Trust.OUT,
    "extreme": Trust.OUT,
    "infinite": Trust.FINITE,
}
INTEGER_KINDS = {"ordinary": Trust.OUT, "ties": Trust.OUT, "large": Trust.SMALL}
_EDGES = [0.0, 1e-30, 1e-10, 1e-4, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 20, 80, 100, 12345.678, 1e9]
_SIDE = 32


def kinds(dtype):
    return FLOAT_KINDS if dtype.is_floating_point else INTEGER_KINDS


def _pool(kind, dtype, bits, random, exact):
    if dtype == torch.bool:
        return torch.rand(_SIDE, generator=random) < 0.5
    if dtype.is_floating_point:
        noise, top = torch.randn(_SIDE, generator=random), torch.finfo(dtype).max
        listed = {
            "edges": [sign * min(x, top**0.3) for x in _EDGES for sign in (1, -1)],
            "extreme": [
                sign * top**power for power in (0.25, 0.45, 0.5 + exact / 2) for sign in (1, -1)
            ]
            + [*noise[6:]],
            "infinite": [math.nan, math.inf, -math.inf, -math.inf, 0.0, *noise[5:]],
        }
        drawn = {"ordinary": noise, "ties": (noise * 2).round() / 2, "shifted": noise + 100}
        made = torch.tensor(listed[kind], dtype=torch.float64) if kind in listed else drawn[kind]
        return made.to(dtype)
    ends = torch.iinfo(dtype)
    low, high = max(ends.min, -(2 ** (bits - 1))) + 1, min(ends.max, 2 ** (bits - 1) - 1)
    reach = {"ordinary": 5, "ties": 2, "large": high}[kind]
    drawn = torch.randint(max(low, -reach), reach, (_SIDE,), generator=random)
    if kind == "large":
        known = [low, high, 1700000003, 123456789, 2**24 + 1, 65536, -7, -1, 1, 3]
        drawn[: len(known)] = torch.tensor(known).clamp(low, high)
    return drawn.to(dtype)


def operands(case, dtype, kind, bits=64, seed=0):
    """The case's inputs and weights. The weights are the same for every kind."""
    # Whether a sum overflows depends on the order of its terms.
    kind = "edges" if kind == "extreme" and not case.exact and GRID not in case.operands else kind
    random, made = torch.Generator().manual_seed(seed), []
    for place, wanted in enumerate(case.operands):
        pool = _pool(kind, dtype, bits, random, case.exact)
        if wanted == GRID:
            grid = pool.repeat(_SIDE) if place else pool.repeat_interleave(_SIDE)
            made.append(torch.cat([grid, grid[:3]]))
        elif isinstance(wanted, Weight):
            noise = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(place))
            made.append((noise.abs() + 0.1 if wanted.positive else noise).to(dtype))
        elif not isinstance(wanted, Positions):
            made.append(_filled(wanted, pool, kind, random))
        elif wanted.high is None:
            made.append(torch.rand(wanted.shape, generator=random) < 0.4)
        elif wanted.distinct:
            made.append(torch.randperm(wanted.high, generator=random)[: wanted.shape[0]])
        else:
            made.append(torch.randint(wanted.low, wanted.high, wanted.shape, generator=random))
    return made


def _filled(shape, pool, kind, random):
    if kind in ("ordinary", "shifted") and pool.is_floating_point():
        return (torch.randn(shape, generator=random) + 100 * (kind == "shifted")).to(pool.dtype)
    filled = pool[torch.randint(len(pool), shape, generator=random)].clone()
    if kind == "infinite" and len(shape) > 1:
        # Most rows stay finite, or NaN would be all that a sum ever gives.
        rare = torch.rand(shape, generator=random) < 0.1
        filled = torch.where(rare, filled, filled.nan_to_num(1, 2, 3))
        filled.view(-1, shape[-1])[0] = -math.inf
    return filled


def judge(wanted, got, nearby, pointwise):
    """The trust that one result leaves, or None if it is wrong. `nearby` shows its conditioning."""
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return None
    if not wanted.is_floating_point() or not wanted.numel():
        return Trust.AGREES if torch.equal(wanted, got) else None
    close, tiny = CLOSE[wanted.dtype], 16 * torch.finfo(wanted.dtype).tiny
    wanted, got = wanted.double(), got.double()
    slack = torch.zeros_like(wanted)
    for other in nearby:
        slack = slack.maximum((other.double() - wanted).abs().nan_to_num(0, 0, 0))
    finite = wanted.isfinite()
    size = wanted.abs().where(finite, 0)
    if not pointwise:
        size, slack = 5 * size.max(), slack.max()
    allowed = close * size + 4 * slack + tiny if nearby else 0
    error = (got - wanted).abs()
    right = (error <= allowed) | (wanted == got) | (wanted.isnan() & got.isnan())
    right |= finite & (slack > 0.01 * size)  # Such as the sine of a huge number.
    if right.all():
        return Trust.AGREES
    if (right | ~finite).all():
        return Trust.FINITE
    return Trust.ROUGH if nearby and (right | ~finite | (error < close / 10)).all() else None
