"""Compares what two calls gave."""

from dataclasses import dataclass
from typing import Any

import torch

from graphlathe.errors import VerificationFailed

# The allowed error, as a share of an output's largest magnitude.
BOUNDS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class OutOfBounds(VerificationFailed):
    """Values differ by more than is allowed; everything else holds."""


@dataclass
class Observation:
    """All that a caller can see of one call."""

    structure: Any
    # Outputs, then inputs and buffers as the call left them.
    values: dict[str, Any]
    strides: dict[str, list[int]]
    # For each tensor, the first of `values` whose memory it shares.
    aliases: dict[str, str]


def compare_form(expected: Observation, actual: Observation, changed: set[str]) -> None:
    if expected.structure != actual.structure:
        raise VerificationFailed("the result's outputs have another structure")
    for name, got in actual.values.items():
        wanted = expected.values[name]
        if isinstance(wanted, torch.Tensor) != isinstance(got, torch.Tensor):
            raise VerificationFailed(f"{name} is a {type(got).__name__}")
        if name in changed or not isinstance(got, torch.Tensor):
            continue
        if (wanted.dtype, wanted.device) != (got.dtype, got.device):
            raise VerificationFailed(f"{name} is {got.dtype} on {got.device}")
        # Where shapes depend on the data, a difference is one of values.
        if wanted.shape != got.shape:
            continue
        if expected.strides.get(name) != actual.strides.get(name):
            raise VerificationFailed(f"{name} has strides {got.stride()}, not {wanted.stride()}")
        if expected.aliases.get(name) != actual.aliases.get(name):
            raise VerificationFailed(f"{name} does not share memory as it does in the upload")


def relative_error(name: str, expected: Any, actual: Any) -> float:
    """The largest difference, as a share of the largest ordinary magnitude."""
    if not isinstance(expected, torch.Tensor):
        if expected != actual and expected == expected:
            raise OutOfBounds(f"{name} is {actual!r}, not {expected!r}")
        return 0
    if expected.shape != actual.shape:
        raise OutOfBounds(f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}")
    if torch.equal(expected, actual):
        return 0
    if not is_float(expected):
        raise OutOfBounds(f"{name} differs in {int((expected != actual).sum())} places")
    if expected.is_complex():
        expected, actual = (torch.view_as_real(side.resolve_conj()) for side in (expected, actual))
    # Masks write huge values, which would make any other error look small.
    sentinel = min(1e9, torch.finfo(expected.dtype).max / 2)
    closeness = BOUNDS.get(expected.dtype, 0)
    if expected.itemsize < 4:
        expected, actual = expected.float(), actual.float()
    ordinary = expected.abs() < sentinel
    for usual in (-1e4, 1e4):
        ordinary &= expected != usual
    if not ordinary.all():
        special = expected[~ordinary], actual[~ordinary]
        expected, actual = expected[ordinary], actual[ordinary]
        if not torch.allclose(special[1], special[0], rtol=closeness, atol=0, equal_nan=True):
            raise OutOfBounds(f"{name} differs in its NaNs, infinities or masked places")
    if not actual.isfinite().all():
        raise OutOfBounds(f"{name} has NaNs or infinities that the upload has not")
    if not expected.numel():
        return 0
    return float((expected - actual).abs().max()) / (float(expected.abs().max()) or 1)


def is_float(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and (given.is_floating_point() or given.is_complex())


def is_real(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and given.dtype in BOUNDS


def moving_strides(given: Any) -> list[int]:
    """Strides that move nowhere mean nothing."""
    if not isinstance(given, torch.Tensor) or not given.numel():
        return []
    return [stride for size, stride in zip(given.shape, given.stride(), strict=True) if size > 1]
