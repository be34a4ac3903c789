"""Running sums."""

import math

from graphlathe.backends.native.code.values import F32, Type
from graphlathe.backends.native.kernels.step import Part, Step
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import unflattened
from graphlathe.backends.native.tensors.tensor import Place, Tensor

# PyTorch keeps a running sum of floats in float64.
_DOUBLE = Type("double", 64)


def running_sum(x: Tensor, axis: int, place: Place) -> Step:
    others = [1 if at == axis else size for at, size in enumerate(x.shape)]
    rows = math.prod(others)

    def write(code: Writer, part: Part) -> None:
        with code.each(part.first_row, part.end_row, rows) as row:
            at, zero = unflattened(row, others), code.value(0, x.type)
            total = code.variable(
                code.emit(_DOUBLE, f"fpext {zero} to double") if x.type == F32 else zero
            )
            with code.each(0, x.shape[axis]) as at[axis]:
                term = code.evaluate(x[at])
                if x.type == F32:
                    wide = code.emit(_DOUBLE, f"fpext {term} to double")
                    total.value = code.emit(_DOUBLE, f"fadd {total.value}, {wide.text}")
                    result = code.emit(F32, f"fptrunc {total.value} to float")
                else:
                    total.value = result = total.value + term
                code.write(place.buffer, place.offset(at), result)

    return Step("scan", rows, 1, write, work=4 * x.count)
