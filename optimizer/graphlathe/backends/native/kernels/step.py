"""A step: one kernel's work on a grid of rows and columns, any part of which can run alone."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import I64, POINTER, Value
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import Buffer
from graphlathe.backends.native.tensors.indices import Index
from graphlathe.backends.native.tensors.tensor import Indices


@dataclass(frozen=True)
class Sink:
    """Takes a finished vector of results, with its indices. The last of them is a run."""

    take: Callable[[Writer, Indices, Value], None]
    # Whether it computes so long a chain that several should run side by side.
    slow: bool = False

    def __call__(self, code: Writer, at: Indices, result: Value) -> None:
        self.take(code, at, result)

    def at(self, own: Callable[..., Indices]) -> "Sink":
        """For a kernel whose indices `own` turns into this one's."""
        return Sink(lambda code, at, result: self.take(code, own(*at), result), self.slow)


class Part(NamedTuple):
    """What one call of a kernel is to do, and memory of its own to do it in.

    Its rows start at a multiple of the step's unit, and end at one or at the last.
    """

    first_row: Index
    end_row: Index
    first_column: Index
    end_column: Index
    scratch: Value


class Reach(NamedTuple):
    """Which elements of a buffer some rows read."""

    # From the first row and the end of the rows, the first element and the end of the elements.
    span: Callable[[Value, Value], tuple[Value, Value]]
    # From how many rows, how many elements at most.
    most: Callable[[int], int]


@dataclass(eq=False)
class Step:
    name: str
    rows: Index
    columns: Index
    write: Callable[[Writer, Part], None]
    # Multiply-adds as the model states them, and the vector instructions that this kernel needs.
    products: Index = 0
    work: Index = 0
    # In floats.
    scratch: Index = 0
    # Threads divide the rows, in multiples of this, unless they are to divide the columns first.
    row_unit: int = 1
    by_columns: bool = False
    # Whether each column reads only the same one of the step before it.
    follows_columns: bool = False
    module: str = ""
    # What it is an instance of, if timing chooses how it is done.
    site: str | None = None
    # The floats in a row, if its results can lie row after row; and the buffer where they do.
    pitch: int = 0
    fills: Buffer | None = None
    reads: dict[Buffer, Reach] = field(default_factory=dict)
    calls: Sequence["Kernel"] = ()
    kernel: "Kernel | None" = None


class Kernel(NamedTuple):
    """A step's code. Steps that differ only in their buffers have the same `name` and `text`."""

    name: str
    text: str
    declarations: set[str]
    buffers: list[Buffer]


def kernel_of(step: Step, isa: InstructionSet) -> Kernel:
    """It takes the sizes, the fields of its `Part`, and its buffers."""
    if step.kernel:
        return step.kernel
    code = Writer(isa)
    ends: list[Index] = []
    for extent in (step.rows, step.columns):
        given = [code.parameter(I64) for _ in range(2)]
        ends += [0, 1] if extent == 1 else [code.bind(end, extent + 1) for end in given]
    step.write(code, Part(ends[0], ends[1], ends[2], ends[3], code.parameter(POINTER)))
    text = code.definition("NAME", apart=True)
    name = (
        f"{step.name.split()[0].replace('-', '_')}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    )
    step.kernel = Kernel(name, text.replace("NAME", name, 1), code.declarations, [*code.buffers])
    return step.kernel
