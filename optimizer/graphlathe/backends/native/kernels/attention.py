"""Attention in one kernel.

Each lane holds a query, so the softmax needs no sum across lanes, keys and values are read where
they lie, and a head may have any size. Queries too few for that, as in decoding, go one by one.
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
from graphlathe.backends.native.tensors.indices import (
    Index,
    counters_of,
    larger,
    rounded_up,
    smaller,
    tuned,
)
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
    one_by_one = spec.keys.runs_along(-1) and spec.values.runs_along(-1)
    one_by_one &= not isinstance(count, int) or count < isa.lanes // 2

    # Threads share the blocks of all heads, since the heads alone may not divide evenly.
    blocks = rounded_up(count, tile.width)

    def write(code: Writer, part: Part) -> None:
        ends = part.first_column, part.end_column
        with code.each(ends[0] // blocks, rounded_up(ends[1], blocks), heads) as head:
            own = larger(ends[0] - head * blocks, 0), smaller(ends[1] - head * blocks, blocks)
            few = one_by_one and code.holds(count, isa.lanes // 2)
            if few is not False:
                with code.when(few), code.each(0, count) as query:
                    _one_query(code, spec, sink, part.scratch, head, query)
            if few is not True:
                with code.when(few is False or ~few):
                    body = partial(_block, code, spec, tile, sink, part.scratch, head)
                    tiles.each_panel(code, tile, count, *own, body)

    return Step(
        "attention",
        1,
        heads * blocks,
        write,
        products=heads * count * length * (depth + features),
        work=heads * rounded_up(count, isa.lanes) * (length + 8) * (depth + features + 16),
        scratch=(depth + length + features + isa.lanes) * tile.width,
    )


def _weight(score: Value, shift: Value) -> Value:
    return maths.exp2_below_one((score - shift) * math.log2(math.e))


def _shift(top: Value) -> Value:
    """A query whose keys are all hidden gets zeros."""
    return (top > -math.inf).choose(top, 0)


def _one_query(
    code: Writer, spec: Attention, sink: Sink, scratch: Value, head: Index, query: Index
) -> None:
    depth, (_, length, features), lanes = spec.queries.shape[2], spec.values.shape, code.lanes
    seen = code.bind(code.index(smaller(length, query + 1)), length + 1) if spec.causal else length
    scores = code.address(scratch, rounded_up(depth, lanes) * lanes)
    code.vectors(
        depth,
        lambda run: code.write(
            scratch, run, code.evaluate(spec.queries[head, query, run]) * spec.scale
        ),
    )
    with code.each(0, seen, length) as key:
        dot = code.variable(0, code.vector)

        def add_products(run: Index) -> None:
            own = code.evaluate(spec.keys[head, key, run])
            dot.value = _present(code, run, code.read(scratch, run) * own, 0) + dot.value

        code.vectors(depth, add_products)
        code.store(code.address(scores, key), maths.across_lanes(dot.value, add))
    top, total = code.variable(-math.inf, code.vector), code.variable(0, code.vector)

    def add_the_mask(run: Index) -> None:
        score = code.read(scores, run)
        score = score + code.evaluate(spec.mask[head, query, run]) if spec.mask else score
        code.write(scores, run, score)
        top.value = top.value.at_least(_present(code, run, score, -math.inf))

    code.vectors(seen, add_the_mask)
    shift = _shift(maths.across_lanes(top.value, Value.at_least))

    def weigh(run: Index) -> None:
        weight = _weight(code.read(scores, run), shift)
        code.write(scores, run, weight)
        total.value = total.value + _present(code, run, weight, 0)

    code.vectors(seen, weigh)
    whole = maths.across_lanes(total.value, add)
    factor, tile = whole.equals(0).choose(0, 1 / whole), Tile(1, 8, lanes)

    def mix(panel: Index, vectors: int) -> None:
        full = features % tile.width == 0 or (isinstance(features, int) and features % lanes == 0)
        runs = [code.run(panel * tile.width + at * lanes, features, full) for at in range(vectors)]
        sums = [code.variable(0, code.vector) for _ in runs]
        tiles.plain_sums(
            code,
            [sums],
            0,
            [seen],
            lambda _, at: code.read(scores, at[0]),
            lambda vector, at: code.evaluate(spec.values[head, at[0], runs[vector]]),
        )
        for run, own in zip(runs, sums, strict=True):
            sink(code, [head, query, run], own.value * factor)

    tiles.each_panel(code, tile, features, 0, rounded_up(features, tile.width), mix)


def _present(code: Writer, run: Index, value: Value, otherwise: float) -> Value:
    """In the lanes that count."""
    mask = code.mask(next(iter(counters_of(run))))
    return value if mask is None else mask.choose(value, otherwise)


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
    shifts = [_shift(top.value) for top in tops]
    sums = [code.variable(0, code.vector) for _ in range(vectors)]

    def weigh(keys: Sequence[Index]) -> None:
        with code.side_by_side():
            for at, (shift, total) in enumerate(zip(shifts, sums, strict=True)):
                places = [slot(scores, key, at) for key in keys]
                weights = [_weight(code.load(x, code.vector), shift) for x in places]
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
