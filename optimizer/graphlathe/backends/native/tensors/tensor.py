"""A tensor that is computed only where it is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphlathe.backends.native.code.values import Type
from graphlathe.backends.native.tensors.expressions import Buffer, Expression, cast, load
from graphlathe.backends.native.tensors.indices import (
    Counter,
    Index,
    counters_of,
    flattened,
    tuned,
    unflattened,
)

Indices = Sequence[Index]


class Tensor:
    def __init__(self, shape: Indices, kind: Type, element: Callable[[Indices], Expression]):
        self.shape, self.type, self._element = tuple(shape), kind, element
        self._read: dict[tuple[Index, ...], Expression] = {}

    def __getitem__(self, indices: Indices) -> Expression:
        key = tuple(0 if size == 1 else at for at, size in zip(indices, self.shape, strict=True))
        if key not in self._read:
            self._read[key] = self._element(key)
        return self._read[key]

    @property
    def count(self) -> Index:
        return math.prod(self.shape)

    def view(self, shape: Indices, source: Callable[[Indices], Indices]) -> "Tensor":
        """`source` gives its own indices for those of the view."""
        return Tensor(shape, self.type, lambda indices: self[source(indices)])

    def cast(self, kind: Type) -> "Tensor":
        return (
            self if kind == self.type else Tensor(self.shape, kind, lambda at: cast(self[at], kind))
        )

    def permuted(self, order: Sequence[int]) -> "Tensor":
        back = [order.index(axis) for axis in range(len(order))]
        return self.view([self.shape[axis] for axis in order], lambda at: [at[i] for i in back])

    def reshaped(self, shape: Indices) -> "Tensor":
        return self.view(shape, lambda at: reindexed(at, shape, self.shape))

    def broadcast(self, shape: Indices) -> "Tensor":
        return self.view(shape, lambda at: at[len(shape) - len(self.shape) :])

    def moved(self, axis: int, shape: Indices, source: Callable[[Index], Index]) -> "Tensor":
        """A view that changes the index on one axis."""
        return self.view(shape, lambda at: [*at[:axis], source(at[axis]), *at[axis + 1 :]])

    @cached_property
    def counters(self) -> list[Counter]:
        return [Counter(size) for size in self.shape]

    @cached_property
    def sample(self) -> Expression:
        """The element at `counters`."""
        return self[[counter.index for counter in self.counters]]

    @property
    def is_stored(self) -> bool:
        """Whether reading it computes nothing."""
        return self.sample.kind in ("load", "number")

    @cached_property
    def strides(self) -> list[float]:
        """Roughly how far each axis steps in the largest buffer that it reads. 0 is infinite."""

        def reach(found: tuple[Buffer, Index]) -> tuple[int, bool, bool]:
            axes = [counter for counter in self.counters if counter in counters_of(found[1])]
            count = math.prod(tuned(counter.extent or 0) for counter in axes)
            return count, found[0].home == "pending", found[0].home != "weight"

        offset = max(self.sample.loads(), key=reach, default=(None, 0))[1]
        steps = []
        for counter, size in zip(self.counters, self.shape, strict=True):
            last = max(tuned(size) - 1, 1)
            ends = [tuned(offset, {counter: at}) for at in (0, 1, last // 2, last // 2 + 1, last)]
            moves = abs(ends[1] - ends[0]), abs(ends[3] - ends[2]), abs(ends[4] - ends[0]) / last
            steps.append(min(filter(None, moves), default=math.inf))
        return steps

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the slowest to the fastest, as its source lies in memory."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def runs_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1


def reindexed(indices: Indices, shape: Indices, other: Indices) -> list[Index]:
    """The same element's indices in another shape. Axes that both have are passed straight on."""
    found: list[Index] = []
    mine = theirs = 0
    while theirs < len(other):
        ends = (
            (a, b)
            for a in range(mine, len(shape) + 1)
            for b in range(theirs + 1, len(other) + 1)
            if math.prod(shape[mine:a]) == math.prod(other[theirs:b])
        )
        until, other_until = next(ends, (len(shape), len(other)))
        flat = flattened(indices[mine:until], shape[mine:until])
        found += unflattened(flat, other[theirs:other_until])
        mine, theirs = until, other_until
    return found


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie in a buffer."""

    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    start: Index = 0

    @classmethod
    def dense(cls, buffer: Buffer, shape: Indices, order: Sequence[int]) -> "Place":
        """But for the buffer's gaps."""
        strides: list[Index] = [0] * len(shape)
        step: Index = 1
        for number, axis in enumerate(reversed(order)):
            strides[axis], step = step, step * shape[axis] + buffer.gap * (number == 0)
        return cls(buffer, tuple(shape), tuple(strides))

    def offset(self, indices: Indices) -> Index:
        moving = zip(indices, self.strides, self.shape, strict=True)
        return sum((index * stride for index, stride, size in moving if size != 1), self.start)

    def part(self, axis: int, start: Index, shape: Indices) -> "Place":
        return Place(
            self.buffer, tuple(shape), self.strides, self.start + start * self.strides[axis]
        )

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.shape, self.buffer.type, lambda at: load(self.buffer, self.offset(at)))
