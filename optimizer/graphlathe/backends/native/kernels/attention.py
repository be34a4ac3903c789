"""Attention in one kernel.

Each lane holds a query, so the softmax needs no sum across lanes, keys and values are read where
they lie, and a head may have any size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

from graphlathe.backends.native.code import maths
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import Value
from graphlathe.backends.native.kernels import tile as tiles
from graphlathe.backends.native.kernels.general import transpose
from graphlathe.backends.native.kernels.step import Part, Sink, Step
from graphlathe.backends.native.kernels.tile import Tile
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index, larger, rounded_up, smaller, tuned
from graphlathe.backends.native.tensors.tensor import Tensor


@dataclass(frozen=True)
class Attention:
    """Each is [heads, rows, features], and the mask, which is added, [heads, queries, keys]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    scale: float
    causal: bool


def attention(spec: Attention, isa: InstructionSet, sink: Sink) -> Step:
    """`sink` gets the head, the query and the feature."""
    heads, count, depth = spec.queries.shape
    _, length, features = spec.values.shape
    needed, most = tuned(rounded_up(count, isa.lanes)), 4 if isa.registers > 16 else 2
    # No last block of a single vector, whose products would wait for their loads.
    vectors = min(range(min(most, needed), 1, -1), key=lambda each: needed % each == 1, default=1)
    tile = Tile.tallest(isa, vectors if isinstance(count, int) else 2)
    tile = Tile(min(tile.height, 8), tile.vectors, tile.lanes)

    def write(code: Writer, part: Part) -> None:
        with code.each(part.first_row, part.end_row, heads) as head:
            body = partial(_block, code, spec, tile, sink, part.scratch, head)
            tiles.each_panel(code, tile, count, part.first_column, part.end_column, body)

    return Step(
        "attention",
        heads,
        rounded_up(count, tile.width),
        write,
        products=heads * count * length * (depth + features),
        work=heads * rounded_up(count, isa.lanes) * (length + 8) * (depth + features + 16),
        scratch=(depth + length + features + isa.lanes) * tile.width,
    )


def _block(
    code: Writer,
    spec: Attention,
    tile: Tile,
    sink: Sink,
    scratch: Value,
    head: Index,
    panel: Index,
    vectors: int,
) -> None:
    _, count, depth = spec.queries.shape
    _, length, features = spec.values.shape
    lanes, first = code.lanes, panel * tile.width
    runs = [code.run(first + at * lanes, count) for at in range(vectors)]
    # Three tables, each with a row of queries for every feature or key.
    queries, results, scores = (
        code.address(scratch, at * tile.width) for at in (0, depth, depth + features + lanes)
    )
    seen = smaller(length, first + vectors * lanes) if spec.causal else length

    def slot(table: Value, row: Index, vector: Index) -> Value:
        return code.address(table, (row * vectors + vector) * lanes)

    def each_square(size: Index, body: Callable[[Index, Index, Index, Index], None]) -> None:
        with code.each(0, vectors) as vector, code.each(0, rounded_up(size, lanes)) as block:
            present = larger(smaller(count - first - vector * lanes, lanes), 0)
            body(
                vector,
                present,
                block * lanes,
                lanes if size % lanes == 0 else smaller(size - block * lanes, lanes),
            )

    def take_queries(vector: Index, present: Index, start: Index, across: Index) -> None:
        run = code.run(start, depth, depth % lanes == 0)
        transpose(
            code,
            (lanes, across),
            lambda row: code.evaluate(
                spec.queries[head, smaller(first + vector * lanes + row, count - 1), run]
            ),
            lambda feature, x: code.store(slot(queries, start + feature, vector), x * spec.scale),
        )

    each_square(depth, take_queries)
    tops = [code.variable(-math.inf, code.vector) for _ in range(vectors)]

    def keep_scores(key: Index, totals: list[Value]) -> None:
        for at, (score, run, top) in enumerate(zip(totals, runs, tops, strict=True)):
            if spec.mask:
                score = score + code.evaluate(spec.mask[head, run, key])
            if spec.causal:
                score = (code.index(run) < code.index(key)).choose(-math.inf, score)
            top.value = top.value.at_least(score)
            code.store(slot(scores, key, at), score)

    def multiply(
        rows: Index, along: Index, left: tiles.Left, table: Value, finish: tiles.Finish
    ) -> None:
        right = tiles.from_panel(code, table, [along], vectors)
        # Tiles of like height, since one of a few rows would wait for its own sums.
        even = (
            replace(tile, height=-(-rows // -(-rows // tile.height)))
            if isinstance(rows, int)
            else tile
        )
        heights = even.heights(rows)
        sums = partial(tiles.plain_sums, code, depth=[along], left=left, right=right)
        tiles.sweep(code, (0, rows), heights, vectors, sums, finish)

    multiply(
        seen,
        depth,
        lambda key, at: code.evaluate(spec.keys[head, key, at[0]]),
        queries,
        keep_scores,
    )
    # A query whose keys are all hidden gets zeros.
    shifts = [(top.value > -math.inf).choose(top.value, 0) for top in tops]
    sums = [code.variable(0, code.vector) for _ in range(vectors)]

    def weigh(keys: Sequence[Index]) -> None:
        with code.side_by_side():
            for at, (shift, total) in enumerate(zip(shifts, sums, strict=True)):
                places = [slot(scores, key, at) for key in keys]
                weights = [
                    maths.exp2_below_one((code.load(x, code.vector) - shift) * math.log2(math.e))
                    for x in places
                ]
                for place, weight in zip(places, weights, strict=True):
                    code.store(place, weight)
                total.value = total.value + reduce(add, weights)

    together = -(-tiles.CHAINS // vectors)
    with code.each(0, seen // together) as group:
        weigh([group * together + more for more in range(together)])
    if seen % together != 0:
        with code.each(seen // together * together, seen) as key:
            weigh([key])
    factors = [total.value.equals(0).choose(0, 1 / total.value) for total in sums]

    def keep_results(feature: Index, totals: list[Value]) -> None:
        for at, (total, factor) in enumerate(zip(totals, factors, strict=True)):
            code.store(slot(results, feature, at), total * factor)

    multiply(
        features,
        seen,
        lambda feature, at: code.evaluate(spec.values[head, at[0], feature]),
        scores,
        keep_results,
    )

    def give_results(vector: Index, present: Index, start: Index, across: Index) -> None:
        run = code.run(start, features, features % lanes == 0)
        transpose(
            code,
            (across, present),
            lambda feature: code.load(slot(results, start + feature, vector), code.vector),
            lambda row, x: sink(code, [head, first + vector * lanes + row, run], x),
        )

    each_square(features, give_results)
