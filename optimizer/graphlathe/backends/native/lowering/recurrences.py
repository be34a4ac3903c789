"""LSTMs, GRUs and plain recurrent layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels.product import Product, Tiling, product
from graphlathe.backends.native.kernels.recurrent import CELLS, Recurrence, recurrent
from graphlathe.backends.native.kernels.step import Sink
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.lowering import choices
from graphlathe.backends.native.lowering.state import State, lowers
from graphlathe.backends.native.tensors.indices import tuned, unflattened
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import arguments, short_name


@lowers(" ".join(CELLS))
def _recurrence(
    state: State, node: Node, x: Tensor, first: Any, *settings: Any
) -> Sequence[Tensor]:
    given, cell = arguments(node), CELLS[short_name(node)]
    if "batch_first" not in given or given["batch_first"] or x.count == 0:
        raise Decline("its sequences are packed or empty, or come batch first")
    held: list[Any] = [state.value_of(each) for each in settings[0]]
    directions, each = 1 + given["bidirectional"], 2 + 2 * given["has_biases"]
    if any(x is None for x in held) or len(held) != given["num_layers"] * directions * each:
        raise Decline("its weights are not constant, or it projects its state")
    firsts = [state.stored(part) for part in (first if isinstance(first, list) else [first])]
    lasts = [state.allocate(part.shape, F32, range(3)) for part in firsts]
    (steps, batch, _), units = x.shape, held[1].shape[1]
    gates, own = [directions, cell.gates, units], [directions, batch, units]
    for start in range(0, len(held) // each, directions):
        layer = held[start * each : (start + directions) * each]
        inputs, states, *biases = (torch.stack(layer[at::each]) for at in range(each))
        biases = biases or [torch.zeros(gates)] * 2
        results = state.allocate([steps, batch, directions, units], F32, range(4))
        spec = Recurrence(
            cell,
            _projected(state, x, inputs.flatten(0, 1), biases[0]).reshaped([steps, batch, *gates]),
            states.mT.unflatten(2, (cell.gates, units)),
            state.constant(biases[1].reshape(gates)),
            [part.moved(0, own, lambda at, by=start: at + by) for part in firsts],  # type: ignore[misc]
            [last.part(0, start, own) for last in lasts],
            results,
        )
        state.add(recurrent(spec, state.isa))
        x = results.tensor.reshaped([steps, batch, directions * units])
    return x, *(last.tensor for last in lasts)


def _projected(state: State, x: Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Tensor:
    """What the inputs of all steps add to the gates."""
    x, rows, (columns, depth) = state.stored(x), x.shape[:2], weight.shape
    count, shift = math.prod(rows), state.constant(bias.flatten())
    packable = x.runs_along(-1) and 2 * depth >= state.isa.lanes
    known = choices.Shape(1, tuned(count), depth, columns, packable=packable)
    tiling = state.choose(repr(known), choices.options(known, state.isa, torch.get_num_threads()))
    assert isinstance(tiling, Tiling)
    place = state.allocate([count, columns], F32, range(2))

    def store(code: Writer, at: Indices, total: Value) -> None:
        code.write(place.buffer, place.offset(at[1:]), total + code.evaluate(shift[at[2:]]))

    spec = Product(
        1,
        count,
        (depth,),
        columns,
        lambda _, row, at: x[[*unflattened(row, rows), *at]],
        lambda: weight.t()[None],
    )
    state.add(product(spec, tiling, Sink(store)))
    state.site = None
    return place.tensor
