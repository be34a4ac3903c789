"""Recognizes arithmetic with a constant as scale * x + shift."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import arguments, aten, constant, dtype, is_tensor, op, rank, shape, value
from graphlathe.rewriting.layers import cancels, stored

AFFINE = (aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor, aten.neg.default)
Factor = torch.Tensor | None
# Image normalization subtracts no more than this.
_WHITEST_PIXEL = 256
# A smaller shift guards against zero, and would vanish beside any other.
_GUARD = 1e-4


@dataclass
class Affine:
    """The factors are float64 and broadcast against `x`. None stands for 1, or for 0."""

    x: Node
    scale: Factor = None
    shift: Factor = None
    operators: int = 1

    def then(self, other: "Affine") -> "Affine":
        scale, shift = self.scale, self.shift
        if other.scale is not None:
            scale = other.scale if scale is None else scale * other.scale
            shift = None if shift is None else shift * other.scale
        if other.shift is not None:
            shift = other.shift if shift is None else shift + other.shift
        return Affine(self.x, scale, shift, self.operators + other.operators)

    def loses_digits(self, first_shift: torch.Tensor) -> bool:
        """x - c is exact near c, where s * x - s * c keeps only the digits that s * c leaves."""
        moved = first_shift if self.scale is None else first_shift * self.scale
        return self.is_far(first_shift) or cancels(moved, self.x)

    @staticmethod
    def is_far(shift: torch.Tensor) -> bool:
        return bool(shift.abs().max() > _WHITEST_PIXEL)

    def axes(self) -> set[int]:
        """The axes of `x` along which the factors vary."""
        factors = [factor for factor in (self.scale, self.shift) if factor is not None]
        return {
            rank(self.x) - factor.dim() + axis
            for factor in factors
            for axis, size in enumerate(factor.shape)
            if size != 1
        }

    def along(self, axis: int) -> tuple[Factor, Factor] | None:
        """The factors as one number per entry of `axis`, if they vary along no other."""
        size = shape(self.x)[axis]
        if not self.axes() <= {axis} or not isinstance(size, int):
            return None
        scale, shift = (
            None if f is None else f.flatten().expand(size) for f in (self.scale, self.shift)
        )
        return scale, shift

    def steps(self) -> list[tuple[Any, torch.Tensor]]:
        both = [(aten.mul.Tensor, self.scale, 1), (aten.add.Tensor, self.shift, 0)]
        return [(t, f) for t, f, neutral in both if f is not None and not (f == neutral).all()]

    def emit(self, graph: Graph) -> Node:
        x = self.x
        for target, factor in self.steps():
            x = graph.call(
                target, x, float(factor) if factor.dim() == 0 else stored(graph, factor, x)
            )
        return x


def affine_of(node: Any) -> Affine | None:
    """`node` with the like operators before it that nothing else reads."""
    if (found := _step(node)) is None:
        return None
    while len(found.x.users) == 1 and found.operators < 4 and (earlier := _step(found.x)):
        # Factors along different axes would multiply out into a table.
        mine, theirs = found.axes(), earlier.axes()
        if not (mine <= theirs or theirs <= mine):
            break
        if earlier.shift is not None and earlier.then(found).loses_digits(earlier.shift):
            break
        found = earlier.then(found)
    return found


def per_channel(vector: torch.Tensor, x: Node, axis: int) -> torch.Tensor:
    return vector.reshape(-1, *[1] * (rank(x) - 1 - axis))


def _step(node: Any) -> Affine | None:
    target = op(node)
    if target not in AFFINE or not dtype(node).is_floating_point:
        return None
    given = arguments(node)
    x, other = given["self"], given.get("other", -1)
    if flipped := constant(x) is not None:
        x, other = other, x
    if not is_tensor(x) or (shape(x), dtype(x)) != (shape(node), dtype(node)):
        return None
    factor = constant(other) if isinstance(other, Node) else other
    if factor is None or given.get("alpha", 1) != 1 or (flipped and target is aten.div.Tensor):
        return None
    factor = torch.as_tensor(factor, dtype=torch.float64, device=value(x).device)
    factor = 1 / factor if target is aten.div.Tensor else factor
    largest, shifts = factor.abs().max() if factor.numel() else torch.inf, "alpha" in given
    # Masks are not shifts: folding them would lose the values beside them to rounding.
    if not largest < (1e4 if shifts else 1e12) or (shifts and 0 < largest < _GUARD):
        return None
    if target is aten.add.Tensor:
        return Affine(x, shift=factor)
    if target is aten.sub.Tensor:
        return Affine(x, factor.new_tensor(-1), factor) if flipped else Affine(x, shift=-factor)
    return Affine(x, scale=factor)
