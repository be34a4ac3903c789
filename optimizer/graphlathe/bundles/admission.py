"""Holds a call's arguments to what the program was exported for. No torch here."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from graphlathe.archive import grammar
from graphlathe.bundles.manifest import Input, Signature
from graphlathe.errors import GraphlatheError, InvalidProgram

REMEMBERED_SHAPES = 1024
# Python finds the ends of fewer numbers sooner than NumPy is called.
_FEW = 64


class InvalidInputs(GraphlatheError, ValueError):
    """A result was called with arguments that its program was not exported for."""

    code = "invalid_inputs"


class Seen(NamedTuple):
    """All but the values of a tensor or an array, with the methods that guards call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str = "cpu"

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def storage_offset(self) -> int:
        """The files get a pointer to the first element."""
        return 0


class Arguments:
    """Binds a call's arguments to the names of the original's."""

    def __init__(
        self,
        names: list[str],
        positional: int,
        nested: bool,
        leaves: Callable[[Any], Sequence[Any]],
    ) -> None:
        """`leaves` flattens (args, kwargs), or raises `ValueError`."""
        self._names, self._named, self._positional = names, set(names), names[:positional]
        self._nested, self._leaves = nested, leaves
        # With so many positional arguments and no others, they are the leaves.
        self.plain_count = positional if not nested and positional == len(names) else -1

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        names = self._names
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != self._named:
            raise InvalidInputs(
                f"expected the arguments ({', '.join(names)}), but got {len(args)} positional"
                + (f" and {', '.join(kwargs)}" if kwargs else "")
            )
        if by_keyword := names[len(self._positional) : len(args)]:
            raise InvalidInputs(f"{', '.join(by_keyword)} must be passed by keyword, as at export")
        if not self._nested:
            return [given[name] for name in names]
        positional = tuple(given.pop(name) for name in self._positional)
        try:
            return self._leaves((positional, given))
        except ValueError as error:
            raise InvalidInputs(f"the arguments are not nested as exported: {error}") from None


def check(signature: Signature, leaves: Sequence[Any], devices: Mapping[str, str]) -> None:
    """Each tensor among the `leaves` is a `Seen`."""
    for described, leaf in zip(signature.inputs, leaves, strict=True):
        _check_kind(described, leaf, devices.get(str(described.device), described.device))
    sizes = {}
    for name, symbol in signature.symbols.items():
        leaf, place = leaves[symbol.input], signature.inputs[symbol.input].name
        if symbol.axis is not None:
            leaf, place = leaf.shape[symbol.axis], f"axis {symbol.axis} of {place}"
        sizes[name], rest = divmod(leaf - symbol.offset, symbol.scale)
        if rest:
            raise InvalidInputs(f"{place} must be {symbol.scale}*n + {symbol.offset}, not {leaf}")
        for word, limit, sign in (("least", symbol.min, -1), ("most", symbol.max, 1)):
            if limit is not None and (sizes[name] - limit) * sign > 0:
                bound = limit * symbol.scale + symbol.offset
                raise InvalidInputs(f"{place} must be at {word} {bound}, not {leaf}")

    for described, leaf in zip(signature.inputs, leaves, strict=True):
        if described.kind == "tensor":
            expected, actual = [size_of(size, sizes) for size in described.shape], list(leaf.shape)
            if expected != actual:
                raise InvalidInputs(f"{described.name} must have shape {expected}, not {actual}")
        elif described.kind == "number" and leaf != (number := size_of(described.value, sizes)):
            raise InvalidInputs(f"{described.name} must be {number}, not {leaf}")
    for guard in signature.guards:
        if not _evaluate(guard, leaves):
            named = re.sub(
                r"L\['inputs'\]\[(\d+)\]", lambda m: signature.inputs[int(m[1])].name, guard
            )
            raise InvalidInputs(f"the program was exported for inputs where {named}")


def size_of(size: int | str, symbols: Mapping[str, int]) -> Any:
    if isinstance(size, int):
        return size
    return _evaluate(
        re.sub(r"\b[a-z]+\d+\b(?!\()", lambda name: f"({symbols.get(name[0])})", size), ()
    )


def _check_kind(described: Input, leaf: Any, device: str | None) -> None:
    name, found = described.name, type(leaf).__name__
    if described.kind == "constant":
        same = not isinstance(leaf, Seen) and leaf == described.value
        if not same and repr(leaf) != repr(described.value):  # NaN is not equal to itself.
            raise InvalidInputs(f"{name} was fixed to {described.value!r} at export, not {leaf!r}")
    elif described.kind == "number":
        if not isinstance(leaf, int):
            raise InvalidInputs(f"{name} must be an integer, not {found}")
    elif not isinstance(leaf, Seen):
        raise InvalidInputs(f"{name} must be a tensor, not {found}")
    elif leaf.dtype != described.dtype:
        raise InvalidInputs(f"{name} must be {described.dtype}, not {leaf.dtype}")
    elif leaf.device != device:
        raise InvalidInputs(f"{name} must be on {device}, not {leaf.device}")
    elif len(leaf.shape) != len(described.shape):
        raise InvalidInputs(f"{name} must have shape {described.shape}, not {list(leaf.shape)}")


def check_indices(described: Input, values: np.ndarray) -> None:
    assert described.indices
    (least, most), few = described.indices, values.size <= _FEW and values.ravel().tolist()
    if values.size:
        low, high = (min(few), max(few)) if few else (values.min(), values.max())
        if not least <= low <= high <= most:
            raise InvalidInputs(
                f"{described.name} is looked up in a table, so it must hold {least} to {most}, "
                f"not {low} to {high}"
            )


def check_finite(described: Input, values: Any) -> None:
    """Of an array or a tensor, as far as the manifest asks."""
    above = described.refuses_nan and 0 not in values.shape and not values.max() < math.inf
    if above or (
        described.refuses_minus_infinity and 0 not in values.shape and values.min() == -math.inf
    ):
        raise InvalidInputs(
            f"{described.name} holds NaN or infinity, which this runtime would not pass on as the "
            "original does. Optimize again with such inputs, or use format 'pt2'."
        )


def check_flags(signature: Signature, flags: list[Any]) -> None:
    if any(flags):
        raise InvalidInputs(signature.checks[flags.index(1)])


def _evaluate(text: str, leaves: Sequence[Any]) -> Any:
    code, names = _compiled(text)
    return eval(code, {**names, "L": {"inputs": leaves}})


@lru_cache(maxsize=REMEMBERED_SHAPES)
def _compiled(text: str) -> tuple[Any, dict[str, Any]]:
    try:
        code = compile(grammar.guard(text), "manifest", "eval")
    except ValueError as error:
        raise InvalidProgram(f"the manifest's {error}") from None
    names = {"math": math, "inf": math.inf}
    if re.search("torch|Indicator|symbool", text):
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        names |= SYMPY_INTERP
    return code, names
