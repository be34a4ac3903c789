"""The innermost product: a few rows by a few vectors, summed in registers."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from itertools import product
from operator import or_

import torch

from graphlathe.backends.native.code.builder import Variable
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import F32, I8, I32, Value
from graphlathe.backends.native.kernels import halves, pairs
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index, flattened, rounded_up, smaller, tuned
from graphlathe.backends.native.tensors.tensor import Indices

# An element by its row and its indices along the depth; a vector by its number and those.
Left = Callable[[Index, Indices], Value]
Right = Callable[[int, Indices], Value]
# Takes a row's number, and its vectors.
Finish = Callable[[Index, list[Value]], None]
_UNROLLED_PRODUCTS = 96
# So many long chains keep a core busy.
CHAINS = 6


class Ending(Enum):
    """How a tile's rows are finished. A loop spares code, and goes through memory."""

    IN_REGISTERS, IN_A_LOOP, SIDE_BY_SIDE = auto(), auto(), auto()


class Halved(Enum):
    """What of a product is in bfloat16."""

    NOTHING, WEIGHTS, BOTH = "", " bf16 weights", " bf16"


@dataclass(frozen=True)
class Tile:
    height: int
    vectors: int
    lanes: int
    paired: bool = False
    halved: Halved = Halved.NOTHING

    @classmethod
    def tallest(cls, isa: InstructionSet, vectors: int, paired: bool = False) -> "Tile":
        spare = isa.registers - (3 * vectors + 5 if paired else vectors + 1)
        return cls(min(max(spare // vectors, 1), 8 if paired else 14), vectors, isa.lanes, paired)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def heights(self, rows: Index, exact: bool = True) -> list[int]:
        """Enough to cover that many rows or, unless `exact`, any part of them."""
        if isinstance(rows, int) and exact:
            return sorted({min(self.height, rows), rows % self.height} - {0}, reverse=True)
        shorter = (4, 2) if exact else (min(4, self.height // 2),)
        return sorted({self.height, 1, *(h for h in shorter if 0 < h < self.height)}, reverse=True)

    def panel_size(self, depth: int) -> int:
        if self.halved is Halved.BOTH:
            return halves.words_for(depth, self.lanes) * self.width
        return (depth + 2 * self.paired) * self.width // (1 + (self.halved is Halved.WEIGHTS))

    def row_size(self, depth: int) -> int:
        """A vector more keeps rows from all falling into one set of the cache."""
        return (-(-depth // self.lanes) + 1) * self.lanes

    def packed(self, weights: torch.Tensor) -> torch.Tensor:
        """From [..., depth, columns] to [..., panels, `panel_size`], in the order that is read."""
        if self.halved is not Halved.NOTHING:
            both = self.halved is Halved.BOTH
            words = Tile(self.height, self.vectors // (2 - both), self.lanes)
            return words.packed(halves.in_words(weights, -1 - both, self.lanes))
        weights = weights.float() if weights.is_floating_point() else weights
        weights = pairs.in_threes(weights, self.lanes) if self.paired else weights
        *outer, depth, columns = weights.shape
        panels = weights.new_zeros(*outer, -(-columns // self.width), depth * self.width)
        whole = columns // self.width
        body = weights[..., : whole * self.width].unflatten(-1, (whole, self.width))
        panels[..., :whole, :].unflatten(-1, (depth, self.width)).copy_(body.transpose(-2, -3))
        if rest := columns % self.width:
            narrow = -(-rest // self.lanes) * self.lanes
            last = panels[..., whole, : depth * narrow].unflatten(-1, (depth, narrow))
            last[..., :rest] = weights[..., -rest:]
        return panels

    def prepare(self, code: Writer, row: Value, depth: int) -> None:
        """Change a packed row in place, to what this tile multiplies."""
        if self.halved is Halved.BOTH:
            halves.narrow_row(code, row, depth)
        elif self.paired:
            pairs.to_unit_size(code, row, depth, row.offset(self.row_size(depth) - self.lanes))


class Prefetch:
    """Fetches the next panel of weights, spread over the tiles that use the present one."""

    def __init__(self, code: Writer, start: Value, tile: Tile, rows: Index, expected: int) -> None:
        self._code, self._place = code, code.variable(start)
        self._expected = -(-expected // tile.height)
        self._share = code.index(rounded_up(rows, tile.height)).at_least(1)
        self._in_a_word = 1 + (tile.halved is Halved.WEIGHTS)

    def steps(self, floats: int) -> Callable[[], None]:
        """Gives what to call each time that so many floats of the present panel are read."""
        code, floats = self._code, floats // self._in_a_word
        count = min(4, -(-floats // (16 * max(1, self._expected))))
        stride = (4 * floats // count + self._share - 1) // self._share

        def fetch() -> None:
            for _ in range(count):
                code.prefetch(self._place.value)
                self._place.value = self._place.value.offset(stride, I8)

        return fetch


def plain_sums(
    code: Writer,
    totals: list[list[Variable]],
    first_row: Index,
    depth: Sequence[Index],
    left: Left,
    right: Right,
    prefetch: Prefetch | None = None,
    times_plus: Callable[[Value, Value, Value], Value] = Value.times_plus,
) -> None:
    """Add the products along the `depth`, which may have several axes, to a tile's totals."""
    vectors, budget = len(totals[0]), max(2, _UNROLLED_PRODUCTS // (len(totals) * len(totals[0])))
    loops, unrolled = list(depth), list[int]()
    while (
        loops and isinstance(loops[-1], int) and loops[-1] * math.prod(unrolled) <= max(budget, 9)
    ):
        unrolled.insert(0, loops.pop())  # type: ignore[arg-type]

    def one(at: Indices) -> None:
        columns = [code.value(right(vector, at), code.vector) for vector in range(vectors)]
        for down, row in enumerate(totals):
            element = code.value(left(first_row + down, at), code.vector)
            for total, column in zip(row, columns, strict=True):
                total.value = times_plus(element, column, total.value)

    def nest(at: list[Index]) -> None:
        if len(at) == len(loops):
            fetch()
            for rest in product(*map(range, unrolled)):
                one([*at, *rest])
        elif unrolled or len(at) < len(loops) - 1:
            with code.each(0, loops[len(at)]) as index:
                nest([*at, index])
        else:
            with code.each(0, loops[-1] // group) as block:
                fetch()
                for more in range(group):
                    one([*at, block * group + more])
            if loops[-1] % group != 0:
                with code.each(loops[-1] // group * group, loops[-1]) as index:
                    one([*at, index])

    group = math.prod(unrolled) if unrolled else 2 if budget < 8 else 4
    fetch = prefetch.steps(group * vectors * code.lanes) if prefetch else lambda: None
    nest([])


def sweep(
    code: Writer,
    rows: tuple[Index, Index],
    heights: Sequence[int],
    vectors: int,
    sums: Callable[[list[list[Variable]], Index], None],
    finish: Finish,
    ending: Ending = Ending.IN_REGISTERS,
) -> None:
    """Tile after tile down the rows."""
    lanes, end = code.lanes, code.index(rows[1])
    results, position = (
        code.on_stack(code.vector, heights[0] * vectors),
        code.variable(code.index(rows[0])),
    )

    def finish_stored(row: Index) -> None:
        places = (code.address(results, (row * vectors + at) * lanes) for at in range(vectors))
        finish(first + row, [code.load(place, code.vector) for place in places])

    with code.repeat_while(lambda: position.value < end):
        first, left, taken = code.bind(position.value), end - position.value, code.variable(0)
        for height in heights:
            with code.when(taken.value.equals(0) & (left >= height) if len(heights) > 1 else True):
                totals = [
                    [code.variable(0, code.vector) for _ in range(vectors)] for _ in range(height)
                ]
                sums(totals, first)
                for down, row in enumerate(totals):
                    if ending is Ending.IN_REGISTERS:
                        finish(first + down, [total.value for total in row])
                    else:
                        for at, total in enumerate(row):
                            code.store(results.offset((down * vectors + at) * lanes), total.value)
                taken.value = height
        if ending is not Ending.IN_REGISTERS:
            count = code.bind(taken.value, heights[0] + 1)
            together = (
                min(-(-CHAINS // vectors), heights[0]) if ending is Ending.SIDE_BY_SIDE else 1
            )
            with (
                code.each(0, count, step=together) as top,
                code.side_by_side() if together > 1 else nullcontext(),
            ):
                # A row that is finished twice comes out the same.
                for more in range(together):
                    finish_stored(
                        code.bind(code.index(top + more).at_most(code.index(count - 1)), heights[0])
                        if more
                        else top
                    )
        position.value = position.value + taken.value


def from_panel(
    code: Writer, panel: Value, depth: Sequence[Index], vectors: int, shared: bool = False
) -> Right:
    """If its words are `shared`, each holds two vectors in bfloat16."""
    if shared:
        words = from_panel(code, panel, depth, -(-vectors // 2))
        return lambda vector, at: halves.widened(words(vector // 2, at), vector % 2 == 1)
    return lambda vector, at: code.load(
        code.address(panel, (flattened(at, depth) * vectors + vector) * code.lanes), code.vector
    )


def sweep_packed(
    code: Writer,
    tile: Tile,
    rows: Value,
    count: Index,
    heights: Sequence[int],
    depth: int,
    panel: Value,
    vectors: int,
    finish: Finish,
    prefetch: Prefetch | None,
    ending: Ending = Ending.IN_REGISTERS,
) -> None:
    """`count` rows of `row_size`, prepared for the tile, times a packed panel."""
    lanes, pitch = code.lanes, tile.row_size(depth)
    right = from_panel(code, panel, [depth], vectors, tile.halved is Halved.WEIGHTS)
    dots = tile.halved is Halved.BOTH
    threes = depth // (3 * lanes) if tile.paired else 0
    done = 3 * lanes * threes

    def element(row: Index, at: Index, kind: object = F32) -> Value:
        return code.load(code.address(rows, row * pitch + at), kind)  # type: ignore[arg-type]

    def note(row: Index, which: int) -> Value:
        return element(row, pitch - lanes + which, I32 if which == pairs.UNEVEN else F32)

    def in_threes(totals: list[list[Variable]], first: Index, paired: bool) -> None:
        fetch = prefetch.steps(3 * vectors * lanes) if prefetch and paired else lambda: None
        with code.each(0, threes) as three, code.each(0, lanes) as lane:
            fetch()
            at = 3 * (three * lanes + lane)
            columns = [[right(vector, [at + k]) for k in range(3)] for vector in range(vectors)]
            for down, row in enumerate(totals):
                a0, a1, a2 = (
                    code.value(element(first + down, (3 * three + k) * lanes + lane), code.vector)
                    for k in range(3)
                )
                for total, (b0, b1, b2) in zip(row, columns, strict=True):
                    if paired:
                        one, other = a0 + b1, a1 + b0
                        pair = one.times_plus(other, total.value)
                        total.value = code.in_order(a2.times_plus(b2, pair), one, other, a2, b2)
                    else:
                        total.value = a2.times_plus(
                            b2, a1.times_plus(b1, a0.times_plus(b0, total.value))
                        )

    def sums(totals: list[list[Variable]], first: Index) -> None:
        if threes:
            uneven = reduce(or_, (note(first + down, pairs.UNEVEN) for down in range(len(totals))))
            with code.when(uneven.differs(0)):
                in_threes(totals, first, paired=False)
            with code.when(uneven.equals(0)):
                for down, row in enumerate(totals):
                    for vector, total in enumerate(row):
                        total.value = -right(vector, [depth]) - note(first + down, pairs.CORRECTION)
                in_threes(totals, first, paired=True)
        if done < depth:
            plain_sums(
                code,
                totals,
                first,
                [halves.words_for(depth, lanes) if dots else depth - done],
                lambda row, at: element(row, done + at[0]),
                lambda vector, at: right(vector, [done + at[0]]),
                prefetch,
                halves.dot_plus if dots else Value.times_plus,
            )

    def rescaled(row: Index, totals: list[Value]) -> None:
        finish(
            row, [x * right(v, [depth + 1]) * note(row, pairs.SCALE) for v, x in enumerate(totals)]
        )

    sweep(code, (0, count), heights, vectors, sums, rescaled if tile.paired else finish, ending)


def each_panel(
    code: Writer,
    tile: Tile,
    columns: Index,
    first: Index,
    end: Index,
    body: Callable[[Index, int], None],
) -> None:
    """Call `body` with each panel's number and vectors. The last panel may be narrower."""
    count = rounded_up(columns, tile.width)
    last = tuned(rounded_up(columns - (count - 1) * tile.width, tile.lanes))
    narrow = isinstance(columns, int) and columns % tile.width != 0
    if count != narrow:
        with code.each(first, smaller(end, count - narrow), count - narrow) as panel:
            body(panel, tile.vectors)
    if narrow:
        with code.when(code.holds(count - 1 - first, end - first)):
            body(count - 1, last)
