"""The arithmetic of reshapes and permutes."""

from collections.abc import Callable, Sequence

import sympy

from graphlathe.ir.nodes import Size
from graphlathe.support.strides import Order


def moving(order: Sequence[int], sizes: Sequence[Size]) -> Order:
    """An order without its size-1 axes, whose place makes no difference to memory."""
    return tuple(axis for axis in order if sizes[axis] != 1)


def moves_data(order: Sequence[int], sizes: Sequence[Size]) -> bool:
    kept = moving(order, sizes)
    return list(kept) != sorted(kept)


def reshape_groups(
    before: Sequence[Size], after: Sequence[Size], tuned: Callable[[Size], int]
) -> tuple[Order, Order]:
    """Label the axes on both sides of a reshape; those with one label hold the same elements."""
    sides = (before, after)
    labels: tuple[list[int], list[int]] = ([], [])
    label = 0

    def upcoming(side: int) -> Size | None:
        done = len(labels[side])
        return sides[side][done] if done < len(sides[side]) else None

    while (heads := [upcoming(0), upcoming(1)]) != [None, None]:
        if 1 in heads:
            for side in (side for side in (0, 1) if heads[side] == 1):
                labels[side].append(label)
        else:
            products: list[Size] = [1, 1]
            while products[0] == 1 or not _equal(*products):
                side = int(tuned(products[1]) < tuned(products[0]))
                side = side if upcoming(side) is not None else 1 - side
                if (size := upcoming(side)) is None:
                    break
                products[side] *= size
                labels[side].append(label)
        label += 1
    return tuple(labels[0]), tuple(labels[1])


class Factors:
    """A chain of reshapes and permutes, as one reordering of the factors of its input's axes."""

    def __init__(self, sizes: Sequence[Size]):
        # Each factor's size by its place in the input; splitting one extends its place.
        self._sizes: dict[Order, Size] = {(a,): n for a, n in enumerate(sizes) if n != 1}
        self._axes: list[list[Order]] = [
            [(axis,)] if size != 1 else [] for axis, size in enumerate(sizes)
        ]

    def permute(self, order: Sequence[int]) -> None:
        self._axes = [self._axes[axis] for axis in order]

    def reshape(self, sizes: Sequence[Size]) -> bool:
        """False if the new axes cut across the factors; the object is then spent."""
        pending = [factor for axis in reversed(self._axes) for factor in reversed(axis)]
        self._axes = []
        for size in sizes:
            self._axes.append([])
            while size != 1:
                if not pending:
                    return False
                factor = pending.pop()
                if (rest := _quotient(size, self._sizes[factor])) is not None:
                    size = rest
                elif (rest := _quotient(self._sizes[factor], size)) is not None:
                    del self._sizes[factor]
                    self._sizes |= {(*factor, 0): size, (*factor, 1): rest}
                    pending.append((*factor, 1))
                    factor, size = (*factor, 0), 1
                else:
                    return False
                self._axes[-1].append(factor)
        return not pending

    def result(self, axis: int | None = None) -> tuple[list[Size], Order]:
        """The sizes to split the input (or one axis of it) into, and the order to put those in."""
        moved = [factor for own in self._axes for factor in own if axis in (None, factor[0])]
        places = sorted(moved)
        order = tuple(map(places.index, moved))
        return [self._sizes[place] for place in places], order

    def sole_axis(self) -> int | None:
        """If the chain only reorders the entries of one axis, that axis."""
        if any(factor[0] != axis for axis, own in enumerate(self._axes) for factor in own):
            return None
        mixed = [axis for axis, own in enumerate(self._axes) if own != sorted(own)]
        return mixed[0] if len(mixed) == 1 else None


def _equal(left: Size, right: Size) -> bool:
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    return bool(sympy.expand(left - right) == 0)


def _quotient(whole: Size, part: Size) -> Size | None:
    if isinstance(whole, int) and isinstance(part, int):
        return whole // part if part and whole and whole % part == 0 else None
    quotient = sympy.sympify(whole) / part
    if sympy.fraction(sympy.together(quotient))[1] != 1:
        return None
    return int(quotient) if quotient.is_Integer else quotient
