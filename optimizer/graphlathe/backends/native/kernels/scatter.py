"""Replaces some entries of a tensor where it lies, as a cache is filled."""

import math

from graphlathe.backends.native.code.values import I64
from graphlathe.backends.native.kernels.step import Part, Step
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index, unflattened
from graphlathe.backends.native.tensors.tensor import Place, Tensor


def scatter(new: Tensor, ids: Tensor, place: Place, axis: int, from_the_end: bool) -> Step:
    """In order, so that the last write to an entry stands. An index outside writes nothing."""
    *outer, length = [1 if at == axis else size for at, size in enumerate(place.shape)]

    def write(code: Writer, part: Part) -> None:
        size = code.index(place.shape[axis])
        with code.each(part.first_row, part.end_row, rows) as row, code.each(0, ids.count) as which:
            index = code.evaluate(ids[[which]]).to(I64)
            index = (index < 0).choose(index + size, index) if from_the_end else index
            entry = code.bind(index, place.shape[axis])

            def one(run: Index) -> None:
                at = [*unflattened(row, outer), run]
                source, target = ([*at[:axis], own, *at[axis + 1 :]] for own in (which, entry))
                code.write(place.buffer, place.offset(target), code.evaluate(new[source]))

            with code.when((index >= 0) & (index < size)):
                code.vectors(length, one)

    rows = math.prod(outer)
    return Step("scatter", rows, 1, write, work=new.count // 2)
