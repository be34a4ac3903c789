"""Integer arithmetic on loop counters and sizes, simplified as it is built.

An index is an `int` or a `Sum` of products of atoms. Reshapes divide and take remainders, and most
of those cancel here, so that the address of a view is as plain as that of its source.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

_SERIALS = count()
_REMEMBERED = 2**12
_DERIVED: "WeakValueDictionary[Any, Derived]" = WeakValueDictionary()


class Atom:
    """`low` and `high` bound it by sizes alone. Each is None where that is not known."""

    def __init__(self, low: "Index | None", high: "Index | None", counters: Iterable["Counter"]):
        self.serial, self.low, self.high = next(_SERIALS), low, high
        self.counters = frozenset(counters)

    @property
    def index(self) -> "Sum":
        return Sum({(self,): 1})


class Size(Atom):
    """A dynamic size: the call's size number `place`, or else a `formula` of others."""

    def __init__(self, tuned: int, place: int | None = None, formula: "Index | None" = None):
        super().__init__(None, None, ())
        self.low = self.high = self.index
        self.tuned, self.place, self.formula = tuned, place, formula


class Counter(Atom):
    """It runs from 0 to below `extent`. A kernel binds it to a value, or to a run of lanes."""

    def __init__(self, extent: "Index | None") -> None:
        super().__init__(0, None if extent is None else bounds(extent - 1)[1], ())
        self.extent, self.counters = extent, frozenset([self])


class Derived(Atom):
    """`//`, `%`, `min` or `max` of two indices, or `given`: a value of the data, below a length."""

    def __init__(
        self, kind: str, left: Any, right: "Index", low: "Index | None", high: "Index | None"
    ):
        own = left.counters if kind == "given" else counters_of(left)
        super().__init__(low, high, own | counters_of(right))
        self.kind, self.left, self.right = kind, left, right


Product = tuple[Atom, ...]


class Sum:
    __slots__ = ("_key", "counters", "terms")

    def __init__(self, terms: dict[Product, int]) -> None:
        self.terms, self._key = terms, frozenset(terms.items())
        self.counters = frozenset[Counter]().union(*(a.counters for each in terms for a in each))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self._key == other._key

    def __add__(self, other: "Index") -> "Index":
        if isinstance(other, int):
            return _plain({**self.terms, (): self.terms.get((), 0) + other}) if other else self
        terms = dict(self.terms)
        for product, factor in terms_of(other).items():
            terms[product] = terms.get(product, 0) + factor
        return _sum(terms)

    def __mul__(self, other: "Index") -> "Index":
        if isinstance(other, int):
            return self if other == 1 else _plain({p: f * other for p, f in self.terms.items()})
        terms: dict[Product, int] = {}
        for mine, factor in self.terms.items():
            for theirs, other_factor in terms_of(other).items():
                product = tuple(sorted(mine + theirs, key=lambda atom: atom.serial))
                terms[product] = terms.get(product, 0) + factor * other_factor
        return _sum(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Index":
        return self * -1

    def __sub__(self, other: "Index") -> "Index":
        return self + -other

    def __rsub__(self, other: "Index") -> "Index":
        return -self + other

    def __floordiv__(self, other: "Index") -> "Index":
        return _divided(self, other)[0]

    def __rfloordiv__(self, other: "Index") -> "Index":
        return _divided(other, self)[0]

    def __mod__(self, other: "Index") -> "Index":
        return _divided(self, other)[1]

    def __rmod__(self, other: "Index") -> "Index":
        return _divided(other, self)[1]


Index = int | Sum


def terms_of(index: Index) -> dict[Product, int]:
    return index.terms if isinstance(index, Sum) else {(): index}


def counters_of(index: Index) -> frozenset[Counter]:
    return index.counters if isinstance(index, Sum) else frozenset()


def _plain(terms: Mapping[Product, int]) -> Index:
    kept = {product: factor for product, factor in terms.items() if factor}
    return Sum(kept) if kept.keys() - {()} else kept.get((), 0)


def _sum(terms: dict[Product, int]) -> Index:
    """With each k d (x // d) + k (x % d) put together again as k x."""
    for product, factor in terms.items():
        for atom in product if factor else ():
            if isinstance(atom, Derived) and atom.kind == "%":
                rest = _plain({tuple(other for other in product if other is not atom): factor})
                whole = terms_of(rest * atom.right * (atom.left // atom.right))
                if product.count(atom) == 1 and all(terms.get(p) == f for p, f in whole.items()):
                    others = {p: f for p, f in terms.items() if p != product and p not in whole}
                    return _sum(others) + rest * atom.left
    return _plain(terms)


@lru_cache(_REMEMBERED)
def bounds(index: Index) -> tuple[Index | None, Index | None]:
    ends: list[Any] = [0, 0]
    for product, factor in terms_of(index).items():
        if len(product) > 1 and not all(is_nonnegative(atom.low) for atom in product):
            return None, None
        for side, names in enumerate((("low", "high"), ("high", "low"))):
            parts = [getattr(atom, names[factor < 0]) for atom in product]
            known = ends[side] is not None and not any(part is None for part in parts)
            ends[side] = ends[side] + math.prod(parts, start=factor) if known else None
    return ends[0], ends[1]


def is_nonnegative(index: Index | None) -> bool:
    """Whether that can be shown."""
    low = bounds(index)[0] if isinstance(index, Sum) and not _of_sizes(index) else index
    return low is not None and all(factor >= 0 for factor in terms_of(low).values())


@lru_cache(_REMEMBERED)
def is_below(index: Index, limit: Index) -> bool:
    return is_nonnegative(limit - 1 - index)


def _of_sizes(index: Sum) -> bool:
    return all(isinstance(atom, Size) for product in index.terms for atom in product)


def _derived(kind: str, left: Any, right: Index, low: Index | None, high: Index | None) -> Sum:
    if (atom := _DERIVED.get((kind, left, right))) is None:
        atom = _DERIVED[kind, left, right] = Derived(kind, left, right, low, high)
    return atom.index


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """index = divisor * first + second, with the terms that it divides in the first."""
    if len(terms_of(divisor)) > 1:
        return 0, index
    ((atoms, step),) = terms_of(divisor).items()
    whole, rest = {}, {}
    for product, factor in terms_of(index).items():
        left = list(product)
        divides = all(atom in left and not left.remove(atom) for atom in atoms)  # type: ignore[func-returns-value]
        if divides and (not product or factor % step == 0):
            whole[tuple(left)], rest[product] = divmod(factor, step)
        else:
            rest[product] = factor
    return _plain(whole), _plain(rest)


@lru_cache(_REMEMBERED)
def _divided(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Rounding down, for a positive divisor."""
    whole, rest = _split(index, divisor)
    if rest == 0 or (is_nonnegative(rest) and is_below(rest, divisor)):
        return whole, rest
    for common in _common_factors(rest, divisor):
        large, small = _split(rest, common)
        if small == 0 or (is_nonnegative(small) and is_below(small, common)):
            quotient, remainder = _divided(large, _split(divisor, common)[0])
            return whole + quotient, remainder * common + small
    (product, factor), *others = terms_of(rest).items()
    inner = product[0] if len(product) == 1 and factor == 1 and not others else None
    if isinstance(inner, Derived) and inner.kind == "//":
        quotient = inner.left // (inner.right * divisor)
    else:
        low, high = bounds(rest)
        if isinstance(divisor, int) and isinstance(low, int) and isinstance(high, int):
            low, high = low // divisor, high // divisor
        else:
            most, over = _split(high + 1, divisor) if high is not None else (0, 1)
            low, high = 0 if is_nonnegative(low) else None, most - 1 if over == 0 else None
        quotient = _derived("//", rest, divisor, low, high)
    if isinstance(inner, Derived) and inner.kind == "%" and _split(inner.right, divisor)[1] == 0:
        return whole + quotient, inner.left % divisor
    return whole + quotient, _derived("%", rest, divisor, 0, bounds(divisor - 1)[1])


def _common_factors(index: Index, divisor: Index) -> list[Index]:
    """What the divisor shares with each term."""
    if len(terms_of(divisor)) > 1:
        return []
    ((atoms, step),) = terms_of(divisor).items()
    shared = (
        _plain(
            {
                tuple(atom for atom in dict.fromkeys(atoms) if atom in product): math.gcd(
                    step, factor
                )
            }
        )
        for product, factor in terms_of(index).items()
        if product
    )
    return sorted(
        (f for f in dict.fromkeys(shared) if f not in (1, divisor)), key=tuned, reverse=True
    )


def smaller(left: Index, right: Index) -> Index:
    if is_nonnegative(right - left) or is_nonnegative(left - right):
        return left if is_nonnegative(right - left) else right
    low = 0 if is_nonnegative(left) and is_nonnegative(right) else None
    return _derived("min", left, right, low, bounds(right)[1])


def larger(left: Index, right: Index) -> Index:
    if is_nonnegative(right - left) or is_nonnegative(left - right):
        return right if is_nonnegative(right - left) else left
    return _derived("max", left, right, bounds(right)[0], None)


def given(value: Any, length: Index) -> Index:
    """An integer expression as a position. It is clamped, so that no read leaves its buffer."""
    return _derived("given", value, length, 0, bounds(length - 1)[1])


def rounded_up(index: Index, step: Index) -> Index:
    """In steps."""
    return (index + step - 1) // step


def rewritten(index: Index, of_atom: Callable[[Atom], Index | None]) -> Index:
    """With each atom for which `of_atom` gives an index replaced by that."""

    def atom_value(atom: Atom) -> Index:
        if (found := of_atom(atom)) is not None:
            return found
        if not isinstance(atom, Derived) or atom.kind == "given":
            return atom.index
        return _OPERATIONS[atom.kind](
            *(rewritten(side, of_atom) for side in (atom.left, atom.right))
        )

    products = terms_of(index).items()
    return sum(math.prod(map(atom_value, atoms), start=factor) for atoms, factor in products)


_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "//": lambda left, right: left // (right or 1),
    "%": lambda left, right: left % (right or 1),
    "min": smaller,
    "max": larger,
}


def tuned(index: Index, counters: Mapping[Atom, int] = {}) -> int:
    """At the sizes that are tuned for. Counters that are not given are 0."""

    def number(atom: Atom) -> int | None:
        if isinstance(atom, Derived) and atom.kind != "given":
            return None
        return atom.tuned if isinstance(atom, Size) else counters.get(atom, 0)

    found = index if isinstance(index, int) else rewritten(index, number)
    assert isinstance(found, int)
    return found


def stride_of(index: Index, counter: Counter) -> Index | None:
    """How far the index moves with each step of the counter, or None if that varies."""
    stride = {}
    for product, factor in terms_of(index).items():
        moving = [atom for atom in product if counter in atom.counters]
        if moving == [counter]:
            stride[tuple(atom for atom in product if atom is not counter)] = factor
        elif moving:
            return None
    return _plain(stride)


def flattened(indices: Iterable[Index], shape: Iterable[Index]) -> Index:
    flat: Index = 0
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def unflattened(flat: Index, shape: Iterable[Index]) -> list[Index]:
    indices = []
    for size in [*shape][:0:-1]:
        indices.append(flat % (size or 1))
        flat = flat // (size or 1)
    return [flat, *indices[::-1]][: len([*shape])]
