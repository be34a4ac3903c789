"""What one element of a tensor is, in terms of its indices. Equal expressions are one object."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from graphlathe.backends.native.code.values import BOOL, F32, Type, Value
from graphlathe.backends.native.tensors.indices import (
    Counter,
    Derived,
    Index,
    Sum,
    counters_of,
    is_below,
    is_nonnegative,
    terms_of,
)

_MADE: "WeakValueDictionary[Any, Expression]" = WeakValueDictionary()


@dataclass(eq=False)
class Buffer:
    """Memory of `count` elements: an `input`, an `output`, a `weight`, or a part of the `arena`.

    A `pending` one is never stored: it stands for the result of a kernel, inside that kernel.
    """

    name: str
    type: Type
    count: Index
    home: str = "arena"
    # Which input or output it is.
    place: int = 0
    # The unused elements after each row, which `count` includes.
    gap: int = 0
    # Gives a weight's tensor.
    data: Callable[[], Any] | None = field(default=None, repr=False)


class Expression:
    """One of the kinds that the functions below make, with its `parts`."""

    __slots__ = ("__weakref__", "counters", "depth", "kind", "parts", "reduces", "type")
    kind: str
    type: Type
    parts: tuple[Any, ...]
    # The counters that it depends on, how deep it nests, and whether a reduction is in it.
    counters: frozenset[Counter]
    depth: int
    reduces: bool

    def __new__(cls, kind: str, type: Type, *parts: Any) -> "Expression":
        if (made := _MADE.get(key := (kind, type, parts))) is None:
            made = _MADE[key] = super().__new__(cls)
            made.kind, made.type, made.parts = kind, type, parts
            inner = [part for part in parts if isinstance(part, Expression)]
            varying = [part.counters for part in parts if isinstance(part, Expression | Sum)]
            made.counters = frozenset[Counter]().union(*varying)
            made.depth = 1 + max((part.depth for part in inner), default=0)
            made.reduces = kind == "reduce" or any(part.reduces for part in inner)
            if kind == "reduce":
                made.counters = made.counters.difference(parts[2]).union(
                    *(counters_of(counter.extent) for counter in parts[2])
                )
        return made

    def walk(self) -> Iterator["Expression"]:
        """Itself and all that is in it, each once."""
        pending, seen = [self], {self}
        while pending:
            yield (expression := pending.pop())
            for part in expression.parts:
                new = [x for x in _expressions_in(part) if x not in seen]
                pending += new
                seen.update(new)

    def looks_up(self) -> bool:
        """Whether an index in it is read from memory."""
        indices = (part for each in self.walk() for part in each.parts if isinstance(part, Sum))
        return any(any(_expressions_in(index)) for index in indices)

    def loads(self) -> list[tuple[Buffer, Index]]:
        return [(each.parts[0], each.parts[1]) for each in self.walk() if each.kind == "load"]


def _expressions_in(part: Any) -> Iterator[Expression]:
    if isinstance(part, Expression):
        yield part
    for product in terms_of(part) if isinstance(part, Sum) else ():
        for atom in product:
            if isinstance(atom, Derived):
                yield from _expressions_in(atom.left)


def load(buffer: Buffer, offset: Index) -> Expression:
    return Expression("load", buffer.type, buffer, offset)


def number(value: Any, kind: Type = F32) -> Expression:
    # By its text, since 0.0 equals -0.0.
    return Expression("number", kind, repr(value), value)


def position(index: Index, kind: Type) -> Expression:
    """An index as a value."""
    return Expression("position", kind, index)


def apply(function: Callable[..., Value], kind: Type, *operands: Any) -> Expression:
    """`function` gets a `Value` for each expression among `operands`, and the rest as they are."""
    return Expression("apply", kind, function, *operands)


def cast(x: Expression, kind: Type) -> Expression:
    return x if x.type == kind else apply(Value.to, kind, x, kind)


def within(index: Index, size: Index, inner: Expression, outside: Expression) -> Expression:
    """`inner` where 0 <= index < size, and `outside` elsewhere. Neither reads memory there."""
    if is_nonnegative(index) and is_below(index, size):
        return inner
    if is_below(index, 0) or is_nonnegative(index - size):
        return outside
    return Expression("within", inner.type, index, size, inner, outside)


@dataclass(frozen=True)
class Fold:
    """How a reduction combines two values, and what it starts from for a type."""

    combine: Callable[[Value, Value], Value]
    start: Callable[[Type], Any]


def reduction(fold: Fold, body: Expression, counters: Sequence[Counter]) -> Expression:
    """Over all values of the counters. The last should be the one that steps through memory."""
    return Expression("reduce", body.type, fold, body, tuple(counters)) if counters else body


def _largest(kind: Type) -> Any:
    return float("inf") if kind.is_float else 2 ** (kind.bits - kind.signed) - 1


def maximum(x: Value, y: Value) -> Value:
    """NaN wins."""
    return y.differs(y).choose(y, x.at_least(y)) if x.type.is_float else x.at_least(y)


def minimum(x: Value, y: Value) -> Value:
    return y.differs(y).choose(y, x.at_most(y)) if x.type.is_float else x.at_most(y)


SUM = Fold(lambda x, y: x | y if x.type.bits == BOOL.bits else x + y, lambda kind: 0)
PRODUCT = Fold(lambda x, y: x * y, lambda kind: 1)
MAXIMUM = Fold(maximum, lambda kind: -_largest(kind) - 1 if kind.signed else 0)
MINIMUM = Fold(minimum, _largest)
