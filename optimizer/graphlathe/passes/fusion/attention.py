"""Turns spelled-out attention into the operator."""

import math
from typing import Any

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Fusion
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    dtype,
    is_tensor,
    known,
    op,
    operand,
    rank,
    shape,
    sole_reader,
    value,
)
from graphlathe.passes.fusion.products import PRODUCTS, number_in, product_of
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.projections import hidden_keys_are_harmless

RULES = Rules()
_ATTENTION = aten.scaled_dot_product_attention.default
_MOST_STEPS = 8
# No score of finite operands comes near this, so one that is set to it has no weight left.
_HIDDEN = -1e30
_LANES = 16


@RULES.add(Fusion.ATTENTION, aten.matmul.default)
def attention(graph: Graph, node: Node, context: Context) -> Node | None:
    """softmax(scale * Q K' + mask) V, with the softmax over the keys."""
    weights, values = operand(node), operand(node, 1)
    softmax, safe = _softmax(weights)
    if softmax is None or (path := _path_to_product(operand(softmax))) is None:
        return None
    product, *steps = path
    if arguments(softmax)["dim"] % rank(softmax) != rank(softmax) - 1:
        raise Decline("the softmax is not over the keys")
    if not sole_reader(weights):
        raise Decline("the attention weights have another reader")
    (query_scale, query), (key_scale, keys) = map(_unscaled, product.args)
    batch = shape(softmax)[:-2]
    if rank(softmax) not in (2, 3, 4) or shape(product) != shape(softmax):
        raise Decline("the scores change shape, or have more than two batch axes")
    if any(rank(x) != rank(softmax) or shape(x)[:-2] != batch for x in (query, keys, values)):
        raise Decline("its operands broadcast")
    if len({dtype(x) for x in (query, keys, values, softmax)}) > 1:
        raise Decline("the softmax is computed in another type")
    scale, mask = _replay(graph, product, steps, query_scale * key_scale)
    keys = _without_hidden(graph, keys, values, steps)
    held = known(mask) if mask else None
    if not safe and held is not None and held.isneginf().all(-1).any():
        raise Decline("the mask hides a whole row, which gives NaN")

    def rank_four(x: Node) -> Node:
        return graph.reshape(x, [1] * (4 - rank(x)) + shape(x))

    operands = map(rank_four, (query, graph.move_axis(keys, -1, -2), values))
    result = graph.call(_ATTENTION, *operands, mask and rank_four(mask), scale=scale)
    result = graph.reshape(result, shape(node))
    # The operator gives zeros where softmax gives NaN: for a row that is all hidden and, among
    # fewer keys than a vector holds, for one that is all NaN.
    suspects = [(mask, [-1])] if mask and held is None and not safe else []
    length = shape(softmax)[-1]
    if context.traits.eager and not mask and not (isinstance(length, int) and length >= _LANES):
        suspects += [(query, [-1]), (keys, [-2, -1])]
    for x, axes in suspects:
        top = graph.call(aten.amax.default, x, axes, True)
        result = graph.call(aten.add.Tensor, result, graph.call(aten.mul.Tensor, top, 0))
    return result


def _softmax(weights: Node) -> tuple[Node | None, bool]:
    """The softmax, and whether rows that are all hidden give zeros."""
    if op(weights) in (aten.softmax.int, aten._safe_softmax.default):
        return weights, op(weights) is not aten.softmax.int
    # Decomposed: where(not any(not (scores == -inf)), 0, softmax(scores)).
    if (
        op(weights) is not aten.where.self
        or op(softmax := operand(weights, 2)) is not aten.softmax.int
    ):
        return None, False
    test = operand(weights)
    for target in (aten.logical_not.default, aten.any.dim, aten.logical_not.default):
        if op(test) is not target or (target is aten.any.dim and test.args[1:] != (-1, True)):
            return None, False
        test = operand(test)
    if op(test) is not aten.eq.Scalar or test.args != (operand(softmax), -math.inf):
        return None, False
    zeros, held = operand(weights, 1), known(operand(weights, 1))
    is_zero = op(zeros) is aten.full_like.default and operand(zeros, 1) == 0
    return (softmax, True) if is_zero or (held is not None and not held.any()) else (None, False)


def _path_to_product(scores: Any, depth: int = _MOST_STEPS) -> list[Node] | None:
    """From a matrix product through scaling and masking to `scores`."""
    shared = depth < _MOST_STEPS and isinstance(scores, Node) and len(scores.users) > 1
    if shared or not depth or op(scores) is None:
        return None
    if op(scores) is aten.matmul.default:
        return [scores] if min(map(rank, scores.args)) > 1 else None
    if op(scores) in (aten.add.Tensor, aten.mul.Tensor) and not scores.kwargs:
        sources = [x for x in scores.args if is_tensor(x) and shape(x) == shape(scores)]
    elif op(scores) in (aten.div.Tensor, aten.masked_fill.Scalar, aten.reshape.default):
        sources = [x for x in scores.args[:1] if shape(x)[-2:] == shape(scores)[-2:]]
    else:
        return None
    path = next(filter(None, (_path_to_product(x, depth - 1) for x in sources)), None)
    return path and [*path, scores]


def _unscaled(x: Any) -> tuple[float, Node]:
    if op(x) in PRODUCTS and sole_reader(x):
        coefficient, factors = product_of(x)
        if len(factors) == 1 and is_tensor(factors[0]) and dtype(factors[0]) == dtype(x):
            return coefficient, factors[0]
    return 1, x


def _replay(
    graph: Graph, scores: Node, steps: list[Node], scale: float
) -> tuple[float, Node | None]:
    """The scale and the one additive mask that these steps amount to."""
    mask = None
    for step in steps:
        other: Any = next((x for x in step.args if x is not scores), scores)
        if op(step) in PRODUCTS:
            if not (number := number_in(other)):
                raise Decline("the scores are scaled by a tensor")
            number = 1 / number if op(step) is aten.div.Tensor else number
            scale, mask = scale * number, mask and graph.fold(aten.mul.Tensor, mask, number)
        elif op(step) is aten.masked_fill.Scalar:
            mask = _overwritten(graph, mask, other, operand(step, 2), step)
        elif op(step) is aten.reshape.default:
            mask = mask and _reshaped(graph, mask, scores, step)
        else:
            if (
                not is_tensor(other)
                or other is scores
                or dtype(other) != dtype(step)
                or not rank(other)
            ):
                raise Decline("what is added to the scores is not a mask")
            mask = graph.fold(aten.add.Tensor, mask, other) if mask else other
        scores = step
    if scale <= 0:
        raise Decline("the scale is not positive")
    return scale, mask


def _reshaped(graph: Graph, mask: Node, before: Node, after: Node) -> Node:
    if all(size == 1 for size in shape(mask)[:-2]):
        return graph.reshape(mask, shape(mask)[-2:])
    whole = graph.call(aten.expand.default, mask, list(map(graph.size, shape(before))))
    return graph.reshape(whole, shape(after))


def _overwritten(graph: Graph, mask: Node | None, hidden: Node, fill: Any, scores: Node) -> Node:
    """Overwriting a score equals adding to it only if nothing is left of it."""
    held = known(hidden)
    every_row_sees = held is not None and held.dim() > 0 and not held.all(-1).any()
    if not isinstance(fill, int | float) or not (
        fill == -math.inf or (fill <= _HIDDEN and every_row_sees)
    ):
        raise Decline("the masked scores could still have weight")
    fill, zero = (graph.constant(_number(n, scores)) for n in (-math.inf, 0))
    return graph.fold(aten.where.self, hidden, fill, mask or zero)


def _without_hidden(graph: Graph, keys: Node, values: Node, steps: list[Node]) -> Node:
    """Overwriting a score hides a NaN or an overflow in its key, and adding a mask does not."""
    masks = [operand(step, 1) for step in steps if op(step) is aten.masked_fill.Scalar]
    if not masks or hidden_keys_are_harmless(keys, values):
        return keys
    reshaped = any(op(step) is aten.reshape.default for step in steps)
    if reshaped or any(shape(hidden)[-2:-1] not in ([], [1]) for hidden in masks):
        raise Decline("a NaN or an overflow in a hidden key would get through")
    for hidden in masks:
        keys = graph.call(aten.masked_fill.Scalar, keys, hidden, 0)
    return keys


def _number(number: float, like: Node) -> torch.Tensor:
    return torch.tensor(number, dtype=dtype(like), device=value(like).device)


@RULES.add(Fusion.ATTENTION, _ATTENTION)
def constant_mask(graph: Graph, node: Node, context: Context) -> Node | None:
    """A mask that hides nothing goes; a boolean one becomes the floats that are added."""
    mask = arguments(node)["attn_mask"]
    if mask is None or (held := known(mask)) is None or not held.numel():
        return None
    held = held[tuple(slice(1 if stride == 0 else None) for stride in held.stride())]
    # With no mask, PyTorch's kernel hides NaN among fewer keys than a vector holds.
    few = context.traits.eager and graph.tuned(shape(operand(node, 1))[-2]) < _LANES
    if not few and (held.all() if held.dtype == torch.bool else not held.any()):
        return graph.again(node, attn_mask=None)
    if held.dtype != torch.bool or held.shape[-1] != shape(mask)[-1] or not held.any(-1).all():
        return None
    added = torch.where(held, _number(0, node), _number(-math.inf, node))
    return graph.again(node, attn_mask=graph.constant(added, "mask"))
