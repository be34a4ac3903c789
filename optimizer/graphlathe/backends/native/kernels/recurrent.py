"""The steps of a recurrent layer. A thread takes some sequences of one direction to their end.

What the inputs add to the gates has been computed for all steps beforehand, as one product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from graphlathe.backends.native.code.maths import sigmoid, tanh
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels import tile as tiles
from graphlathe.backends.native.kernels.step import Part, Step
from graphlathe.backends.native.kernels.tile import Tile
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.expressions import Buffer
from graphlathe.backends.native.tensors.indices import Index, rounded_up, tuned
from graphlathe.backends.native.tensors.tensor import Place, Tensor

Values = Sequence[Value]
# Sequences that go through the steps together, in tiles.
_TILES = 4


def _lstm(given: Values, own: Values, state: Values) -> Values:
    enter, forget, new, leave = (x + y for x, y in zip(given, own, strict=True))
    cell = sigmoid(forget).times_plus(state[1], sigmoid(enter) * tanh(new))
    return sigmoid(leave) * tanh(cell), cell


def _gru(given: Values, own: Values, state: Values) -> Values:
    new = tanh(sigmoid(given[0] + own[0]).times_plus(own[2], given[2]))
    return [(state[0] - new).times_plus(sigmoid(given[1] + own[1]), new)]


class Cell(NamedTuple):
    gates: int
    # From the gates' shares of the input and of the state, and the state, the next state.
    advance: Callable[[Values, Values, Values], Values]


CELLS = {
    "lstm": Cell(4, _lstm),
    "gru": Cell(3, _gru),
    "rnn_tanh": Cell(1, lambda given, own, _: [tanh(given[0] + own[0])]),
    "rnn_relu": Cell(1, lambda given, own, _: [(given[0] + own[0]).at_least(0)]),
}


@dataclass(frozen=True)
class Recurrence:
    cell: Cell
    # As [steps, batch, directions, gates, units].
    given: Tensor
    # As [directions, units, gates, units], and [directions, gates, units].
    weights: torch.Tensor
    bias: Tensor
    # Each part of the state, as [directions, batch, units]. The first is the layer's result.
    first: Sequence[Tensor]
    last: Sequence[Place]
    # As [steps, batch, directions, units].
    results: Place


def recurrent(spec: Recurrence, isa: InstructionSet) -> Step:
    kernel = _Kernel(spec, isa)
    steps, batch, directions, gates, units = spec.given.shape
    each = steps * batch * directions * gates
    return Step(
        "recurrent",
        batch,
        directions,
        kernel.write,
        products=each * units * units,
        work=each * (units + 16) * rounded_up(units, isa.lanes),
        scratch=kernel.block * kernel.pitch,
        by_columns=True,
    )


class _Kernel:
    def __init__(self, spec: Recurrence, isa: InstructionSet) -> None:
        self.spec, self.units = spec, len(spec.weights[0])
        self.padded = -(-self.units // isa.lanes) * isa.lanes
        self.columns = spec.cell.gates * self.padded
        # Few rows need many vectors, or their sums would wait for each other.
        vectors = {1: 8, 2: 4, 3: 3}.get(tuned(spec.given.shape[1]), 2 if isa.registers < 32 else 4)
        self.tile = Tile.tallest(isa, vectors)
        self.block = _TILES * self.tile.height
        # A sequence's memory holds the gates' sums, and then each part of its state.
        self.pitch = self.columns + len(spec.first) * self.padded + isa.lanes
        self.panels = -(-self.columns // self.tile.width)
        count = len(spec.weights) * self.panels * self.tile.panel_size(self.units)
        self.weights = Buffer("weights", F32, count, "weight", data=self._packed)

    def _packed(self) -> torch.Tensor:
        whole = torch.nn.functional.pad(self.spec.weights, (0, self.padded - self.units))
        return self.tile.packed(whole.flatten(2))

    def _state(self, row: Index, number: int) -> Index:
        return row * self.pitch + self.columns + number * self.padded

    def write(self, code: Writer, part: Part) -> None:
        spec, (steps, batch, directions, _, _) = self.spec, self.spec.given.shape
        end = code.index(part.end_row)
        with (
            code.each(part.first_column, part.end_column, directions) as direction,
            code.each(part.first_row, part.end_row, batch, self.block) as top,
        ):
            count = code.bind((end - code.index(top)).at_most(self.block), self.block + 1)

            def each_vector(body: Callable[[Index, Index], None]) -> None:
                with code.each(0, count) as row:
                    code.vectors(self.units, partial(body, row))

            def begin(row: Index, run: Index) -> None:
                for number, first in enumerate(spec.first):
                    held = code.evaluate(first[direction, top + row, run])
                    code.write(part.scratch, self._state(row, number) + run, held)

            def finish(row: Index, run: Index) -> None:
                for number, last in enumerate(spec.last):
                    held = code.read(part.scratch, self._state(row, number) + run)
                    code.write(last.buffer, last.offset([direction, top + row, run]), held)

            each_vector(begin)
            with code.each(0, steps) as taken:
                backwards = code.index(direction).equals(1)
                step = backwards.choose(code.index(steps - 1 - taken), code.index(taken))
                panel = partial(self._panel, code, part.scratch, direction, count)
                tiles.each_panel(code, self.tile, self.columns, 0, self.panels, panel)
                at = code.bind(step, steps), top, direction
                each_vector(partial(self._advance, code, part.scratch, *at))
            each_vector(finish)

    def _panel(
        self,
        code: Writer,
        scratch: Value,
        direction: Index,
        count: Index,
        panel: Index,
        vectors: int,
    ) -> None:
        tile, number = self.tile, direction * self.panels + panel
        weights = code.address(code.pointer(self.weights), number * tile.panel_size(self.units))

        def left(row: Index, at: Sequence[Index]) -> Value:
            return code.read(scratch, self._state(row, 0) + at[0])

        def keep(row: Index, totals: list[Value]) -> None:
            for at, total in enumerate(totals):
                offset = row * self.pitch + panel * tile.width + at * code.lanes
                code.store(code.address(scratch, offset), total)

        right = tiles.from_panel(code, weights, [self.units], vectors)
        sums = partial(tiles.plain_sums, code, depth=[self.units], left=left, right=right)
        heights = sorted(
            {*tile.heights(tile.height, exact=False), min(tile.height, 2)}, reverse=True
        )
        tiles.sweep(code, (0, count), heights, vectors, sums, keep)

    def _advance(
        self,
        code: Writer,
        scratch: Value,
        step: Index,
        top: Index,
        direction: Index,
        row: Index,
        run: Index,
    ) -> None:
        spec, gates, at = self.spec, range(self.spec.cell.gates), [step, top + row, direction]
        places = [self._state(row, number) + run for number in range(len(spec.first))]
        with code.side_by_side():
            given = [code.evaluate(spec.given[[*at, gate, run]]) for gate in gates]
            own = [
                code.read(scratch, row * self.pitch + gate * self.padded + run)
                + code.evaluate(spec.bias[direction, gate, run])
                for gate in gates
            ]
            before = [code.read(scratch, place) for place in places]
            state = spec.cell.advance(
                *([code.value(x, code.vector) for x in each] for each in (given, own, before))
            )
        for place, value in zip(places, state, strict=True):
            code.write(scratch, place, value)
        code.write(spec.results.buffer, spec.results.offset([*at, run]), state[0])
