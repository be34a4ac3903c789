"""The innermost product of integers: words of four unsigned inputs times four signed weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch

from graphlathe.backends.native.code.builder import Variable
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import F32, I8, I16, I32, U8, Value
from graphlathe.backends.native.kernels.tile import Left, Prefetch, Right, Tile
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index, tuned, unflattened
from graphlathe.backends.native.tensors.tensor import Indices
from graphlathe.quantizing import lanes

_SPANS = (8, 4, 2, 1)
_UNROLLED_WORDS = 8
# By the lanes of a vector: bytes to 16-bit sums of two products, and those to 32-bit ones.
_OF_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_OF_HALVES = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Dots:
    """`vnni` and `sdot` are instructions for it. None of the other ways can saturate either.

    `narrow` keeps 16-bit sums over a `span` of words, for weights that allow it. `wide` multiplies
    in 16 bits, and `plain` in 32.
    """

    method: str
    span: int = 2

    @classmethod
    def of(cls, isa: InstructionSet, runs: torch.Tensor) -> "Dots":
        if isa.dots or isa.machine != "x86_64":
            return cls(isa.dots or "plain")
        for span in (span for span in _SPANS if span < 2 * runs.shape[2]):
            if lanes.largest_sums(lanes.in_spans(runs, span)).max() <= lanes.MOST:
                return cls("narrow", span)
        return cls("wide", 1)

    @property
    def label(self) -> str:
        return f" int8 {self.method}" + f" {self.span}" * (self.method == "narrow")

    @property
    def shift(self) -> int:
        """What it subtracts from each input."""
        return 128 * (self.method == "sdot")

    def tiles(self, isa: InstructionSet, columns: int) -> list[Tile]:
        """The likeliest first."""
        needed = -(-columns // isa.lanes)
        per_vector, spare = {"narrow": (1, 3), "wide": (2, 4), "plain": (4, 8)}.get(
            self.method, (1, 1)
        )
        widths = dict.fromkeys(
            min(needed, n) for n in ((2, 3) if isa.registers < 32 else (4, 3, 2))
        )
        heights = ((isa.registers - spare - per_vector * n) // n for n in widths)
        return [
            Tile(min(max(h, 1), 12), n, isa.lanes) for h, n in zip(heights, widths, strict=True)
        ]

    def __call__(
        self,
        code: Writer,
        totals: list[list[Variable]],
        first_row: Index,
        depth: Sequence[Index],
        left: Left,
        right: Right,
        prefetch: Prefetch | None,
    ) -> None:
        """As `plain_sums`. The last axis of the depth is a run of words."""
        *outer, run = map(tuned, depth)
        words, vectors = I32 * code.lanes, len(totals[0])
        # The 16-bit sums need all the registers.
        in_memory = self.method == "narrow" and self.span > 1
        places = [[code.on_stack(words) for _ in row] for row in totals]

        def get(place: Value) -> Value:
            return code.emit(words, f"load {'volatile ' * in_memory}{words}, {place}")

        def put(place: Value, value: Value) -> None:
            code.do(f"store {'volatile ' * in_memory}{value}, {place}")

        def one_span(each: list[Indices]) -> None:
            fetch()
            halves: dict[Value, Value] = {}
            for at in each:
                columns = [
                    self._weights(right(vector, at).bits_as(I32)) for vector in range(vectors)
                ]
                for down, row in enumerate(places):
                    inputs = self._inputs(code.value(left(first_row + down, at), words))
                    for place, column in zip(row, columns, strict=True):
                        if self.method != "narrow":
                            put(place, code.in_order(self._added(get(place), inputs, column)))
                            continue
                        half = code.call(
                            _OF_BYTES[code.lanes], I16 * (2 * code.lanes), *inputs, *column
                        )
                        halves[place] = code.in_order(
                            halves[place] + half if place in halves else half
                        )
            for place, half in halves.items():
                put(place, get(place) + _of_halves(half, code.value(1, half.type)))

        for row in places:
            for place in row:
                put(place, code.value(0, words))
        span = self.span
        fetch: Callable[[], None] = (
            prefetch.steps(min(span, run) * vectors * code.lanes) if prefetch else lambda: None
        )
        with code.each(0, math.prod(outer)) as tap:
            taps = unflattened(tap, outer)
            looped = run // span * (run > _UNROLLED_WORDS)
            if looped:
                with code.each(0, looped) as number:
                    one_span([[*taps, number * span + more] for more in range(span)])
            for start in range(looped * span, run, span):
                one_span([[*taps, word] for word in range(start, min(start + span, run))])
        for sums, row in zip(totals, places, strict=True):
            for total, place in zip(sums, row, strict=True):
                total.value = get(place).to(F32)

    def _inputs(self, words: Value) -> list[Value]:
        if self.method == "wide":
            halves = words.bits_as(I16)
            return [halves & 255, (words >> 8).bits_as(I16) & 255]
        if self.method == "plain":
            return [(words >> 8 * byte) & 255 for byte in range(4)]
        return [(words ^ 0x80808080 if self.shift else words).bits_as(I8)]

    def _weights(self, words: Value) -> list[Value]:
        if self.method == "wide":
            halves = words.bits_as(I16)
            return [(halves << 8) >> 8, halves >> 8]
        if self.method == "plain":
            return [(words << 24 - 8 * byte) >> 24 for byte in range(4)]
        return [words.bits_as(I8)]

    def _added(self, total: Value, inputs: list[Value], weights: list[Value]) -> Value:
        code, kind = total.code, total.type
        if self.method == "vnni":
            name = f"llvm.x86.avx512.vpdpbusd.{32 * kind.lanes}"
            return code.call(name, kind, total, *(x.bits_as(I32) for x in (*inputs, *weights)))
        if self.method == "sdot":
            return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, *inputs, *weights)
        times = _of_halves if self.method == "wide" else Value.__mul__
        return reduce(add, map(times, inputs, weights), total)


def _of_halves(left: Value, right: Value) -> Value:
    code = left.code
    return code.call(_OF_HALVES[code.lanes], I32 * code.lanes, left, right)


_MAGIC = 1.5 * 2**23


def to_codes(x: Value, inverse: Value, zero: int | Value, low: int, high: int) -> Value:
    """round(x * inverse) + zero, clamped. Adding a large number leaves it in a float's low bits."""
    rounded = x.times_plus(inverse, _MAGIC)
    if not isinstance(zero, int) or zero:
        rounded = rounded + zero
    return rounded.at_least(_MAGIC + low).at_most(_MAGIC + high).bits_as(I32).to(U8)
