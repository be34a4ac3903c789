"""Quantizes each row of a matrix to a grid of its own."""

from functools import reduce
from operator import add

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.values import Value
from graphlathe.backends.native.kernels.dots import to_codes
from graphlathe.backends.native.kernels.general import cost_of
from graphlathe.backends.native.kernels.step import Part, Step
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Counter, Index, rounded_up, tuned
from graphlathe.backends.native.tensors.tensor import Place, Tensor

_WAYS = 2


def quantize_rows(x: Tensor, codes: Place, grids: Place, lanes: int) -> Step:
    """`grids` gets each row's scale and its zero point. A row with a NaN gets a scale of NaN."""
    rows, depth = x.shape[0], tuned(x.shape[1])

    def write(code: Writer, part: Part) -> None:
        with code.each(part.first_row, part.end_row, rows) as row:
            code.hoist(x[row, Counter(depth).index])
            code.vectors(
                depth, lambda run: code.write(part.scratch, run, code.evaluate(x[row, run]))
            )
            # Each is the least, the greatest, and zero unless a value is not finite.
            found = [[code.variable(0, code.vector) for _ in range(3)] for _ in range(_WAYS)]

            def note(way: int, run: Index) -> None:
                (low, high, poison), seen = found[way], code.read(part.scratch, run)
                low.value, high.value = low.value.at_most(seen), high.value.at_least(seen)
                poison.value = seen.times_plus(0, poison.value)

            whole = depth // (_WAYS * lanes)
            with code.each(0, whole) as block:
                for way in range(_WAYS):
                    note(way, code.run((block * _WAYS + way) * lanes, depth, full=True))
            for start in range(whole * _WAYS * lanes, depth, lanes):
                note(0, code.run(start, depth))
            low, high, poison = (
                maths.across_lanes(reduce(combine, (own[at].value for own in found)), combine)
                for at, combine in enumerate((Value.at_most, Value.at_least, add))
            )
            scale = ((high - low) / 255).at_least(2**-23) + poison
            zero, inverse = code.intrinsic("roundeven", -low / scale), 1 / scale
            for at, value in enumerate((scale, zero)):
                code.write(grids.buffer, grids.offset([row, at]), value)
            code.vectors(
                depth,
                lambda run: code.write(
                    codes.buffer,
                    codes.offset([row, run]),
                    to_codes(code.read(part.scratch, run), inverse, zero, 0, 255),
                ),
            )

    work = rows * rounded_up(depth, lanes) * (12 + cost_of(x.sample, depth, lanes))
    return Step("quantize-rows", rows, 1, write, work=work, scratch=depth + lanes)
