"""The inputs that a program is tuned, timed and checked on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from graphlathe.errors import InvalidOptions
from graphlathe.ir.calls import flatten_call
from graphlathe.ir.nodes import aten, is_tensor, operand, operator_name, shape, value
from graphlathe.support.aliases import Call
from graphlathe.support.strides import is_dense
from graphlathe.support.torch_private import expression, pytree, traced_size, typical_sizes

Sizes = dict[sympy.Symbol, int]
_MOST_GROWTH = 8
_KEEP_ALL_VALUES = {
    *("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "expand"),
    *("permute", "transpose", "clone", "_to_copy", "cat"),
}
_KEEP_SOME_VALUES = {*_KEEP_ALL_VALUES, "slice", "select"}


class Inputs:
    """Makes calls of one functional program."""

    def __init__(self, program: ExportedProgram, sample: Call | None):
        self._program = program
        specs = user_inputs(program)
        self._nodes = list(specs)
        self._fixed = [getattr(spec.arg, "value", None) for spec in specs.values()]
        self._sample = self.leaves(sample) if sample else [None] * len(specs)
        self._random = torch.Generator().manual_seed(0)

    def leaves(self, call: Call) -> list[Any]:
        leaves, _ = flatten_call(self._program, call)
        if len(leaves) != len(self._nodes):
            names = ", ".join(node.name for node in self._nodes)
            raise InvalidOptions(f"the inputs hold {len(leaves)} values; the program takes {names}")
        sizes: Sizes = {}
        for node, leaf in zip(self._nodes, leaves, strict=True):
            wanted = value(node)
            if is_tensor(node) and not (
                isinstance(leaf, torch.Tensor)
                and (leaf.dtype, leaf.dim()) == (wanted.dtype, wanted.dim())
                and all(map(_bind, cycle([sizes]), shape(node), leaf.shape))
            ):
                raise InvalidOptions(
                    f"input {node.name!r} must be a {wanted.dtype} tensor of shape {shape(node)}"
                )
        return leaves

    def sizes_of(self, call: Call | None = None) -> Sizes:
        """The dynamic sizes in `call`, or else in the sample, or else those that were traced."""
        sizes: Sizes = {}
        for node, leaf in zip(
            self._nodes, self.leaves(call) if call else self._sample, strict=True
        ):
            traced = value(node).shape if is_tensor(node) else [value(node)]
            actual = traced if leaf is None else getattr(leaf, "shape", [leaf])
            for size, number in zip(traced, actual, strict=True):
                if isinstance(size, torch.SymInt):
                    _bind(sizes, expression(size), traced_size(number))
        return sizes

    def sizes_for(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        tensors = {node.name: node for node in self._nodes if is_tensor(node)}
        asked: Sizes = {}
        for name, wanted in shapes.items():
            if name not in tensors:
                known = ", ".join(tensors)
                raise InvalidOptions(f"shapes: no input is called {name!r}; the inputs are {known}")
            own = shape(tensors[name])
            if len(own) != len(wanted) or not all(map(_bind, cycle([asked]), own, wanted)):
                raise InvalidOptions(
                    f"shapes: {name} has shape {own}, which {list(wanted)} does not fit. Only "
                    "sizes exported as dynamic can change, and inputs that share one must agree."
                )
        for symbol, size in asked.items():
            allowed = self._program.range_constraints.get(symbol)
            if allowed and self._clamp(symbol, size) != size and size != allowed.lower:
                raise InvalidOptions(
                    f"shapes: {size} is outside the exported range {allowed.lower}..{allowed.upper}"
                )
        return self.sizes_of() | asked

    def other_sizes(self, sizes: Sizes) -> Iterator[Sizes]:
        """Sizes worth checking, best first. The program's guards may refuse some."""
        moves = [lambda n: n + 1, lambda n: 1, lambda n: n // 2 + 2, lambda n: n // 2]
        moves += [lambda n: n + 32 if n >= 32 else 2 * n]
        seen = [sizes]
        for group in [list(sizes), *([symbol] for symbol in list(sizes)[:6])]:
            for move in moves:
                changed = {symbol: self._clamp(symbol, move(sizes[symbol])) for symbol in group}
                if (other := sizes | changed) not in seen:
                    seen.append(other)
                    yield other

    def far_sizes(self, sizes: Sizes) -> list[Sizes]:
        """Well below and well above, within the exported ranges."""
        factor, most = 4 if len(sizes) == 1 else 2, _MOST_GROWTH * self.elements(sizes)
        ends = (
            {symbol: self._clamp(symbol, size * up // down) for symbol, size in sizes.items()}
            for up, down in ((1, 2 * factor), (factor, 1))
        )
        return [end for end in ends if end != sizes and self.elements(end) <= most]

    def elements(self, sizes: Sizes) -> int:
        counts = (math.prod(shape(node)) for node in self._nodes if is_tensor(node))
        return int(sympy.sympify(sum(counts)).xreplace(sizes))

    def make(self, sizes: Sizes, variety: int) -> Call:
        """Variety 0 stays closest to the sample; higher ones stray further from it."""
        leaves: list[Any] = []
        for node, fixed, sample in zip(self._nodes, self._fixed, self._sample, strict=True):
            if is_tensor(node):
                wanted = [int(sympy.sympify(size).xreplace(sizes)) for size in shape(node)]
                leaves.append(self._tensor(node, sample, wanted, variety))
            elif isinstance(value(node), torch.SymInt):
                leaves.append(int(sympy.sympify(expression(value(node))).xreplace(sizes)))
            else:
                leaves.append(fixed if sample is None else sample)
        call: Call = pytree.tree_unflatten(leaves, self._program.call_spec.in_spec)
        return call

    def altered(self, call: Call, change: Callable[[Node, torch.Tensor], torch.Tensor]) -> Call:
        """The call with each tensor changed, then placed and laid out as the traced one."""
        leaves = [
            _as_traced(node, change(node, leaf)) if is_tensor(node) else leaf
            for node, leaf in zip(self._nodes, self.leaves(call), strict=True)
        ]
        changed: Call = pytree.tree_unflatten(leaves, flatten_call(self._program, call)[1])
        return changed

    def _clamp(self, symbol: sympy.Symbol, size: int) -> int:
        allowed = self._program.range_constraints.get(symbol)
        if allowed is None:
            return size
        # Export traces with sizes from 2 up, yet accepts smaller ones.
        least = int(allowed.lower) if allowed.lower > 2 else 1
        return int(min(max(size, least), allowed.upper))

    def _tensor(self, node: Node, sample: Any, sizes: list[int], variety: int) -> torch.Tensor:
        like = value(node)
        sample = sample.detach().cpu() if sample is not None and sample.numel() else None
        boxes = holds_boxes(node)
        if boxes and sample is None:
            made = torch.arange(sizes[-1]).expand(sizes)
        elif sample is not None and (variety == 0 or boxes):
            made = sample.clone()
            for axis, size in enumerate(sizes):
                if size != made.shape[axis]:
                    made = made.index_select(axis, torch.arange(size) % made.shape[axis])
        elif like.dtype.is_floating_point or like.dtype.is_complex:
            made = self._floats(sample, sizes, variety)
        else:
            made = self._integers(node, sample, sizes, variety)
        return _as_traced(node, made)

    def _floats(self, sample: Any, sizes: list[int], variety: int) -> torch.Tensor:
        noise = torch.randn(sizes, generator=self._random)
        if sample is None:
            return noise if variety % 2 == 0 else noise.sigmoid()
        if sample.is_complex():
            return torch.complex(noise, torch.randn(sizes, generator=self._random))
        sample = sample.double()
        low, high = sample.min(), sample.max()
        if is_additive_mask(sample):
            return self._resample(sample, sizes)
        if variety % 2 == 0:
            # The other sign reaches the other side of data-dependent branches.
            return noise * (sample.std(correction=0) + 0.1) - sample.mean()
        share = torch.rand(sizes, generator=self._random)
        return low + (high - low) * share if high > low else low + share

    def _integers(self, node: Node, sample: Any, sizes: list[int], variety: int) -> torch.Tensor:
        if rows := table_rows(node):
            return torch.randint(rows, sizes, generator=self._random)
        if sample is not None and (sample != 1).any():
            return self._resample(sample, sizes)
        if value(node).dtype == torch.uint8:
            return torch.randint(256, sizes, generator=self._random)
        # Probably a mask. Pad it on the right, or on the left as for generating text.
        mask = torch.ones(sizes, dtype=torch.int64)
        if variety == 1 and sizes:
            mask[..., 1 + sizes[-1] // 2 :] = 0
        elif variety and sizes:
            mask[..., : sizes[-1] // 3] = 0
        return mask

    def _resample(self, sample: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        return sample.flatten()[torch.randint(sample.numel(), sizes, generator=self._random)]


def _bind(sizes: Sizes, size: Any, number: int) -> bool:
    """Solve `size == number` into `sizes`; False if that cannot hold."""
    left = sympy.sympify(sympy.sympify(size).xreplace(sizes))
    if not left.free_symbols:
        return bool(left == number)
    symbol = next(iter(left.free_symbols))
    solved = (number - left.coeff(symbol, 0)) / left.coeff(symbol, 1)
    if solved.is_Integer:
        sizes[symbol] = int(solved)
    return bool(solved.is_Integer)


def holds_boxes(node: Node) -> bool:
    """These kernels read outside the image if a box names one that the batch lacks."""
    return any("roi_" in operator_name(r) and operand(r, 1) is x for x, r in readers(node))


def is_additive_mask(sample: torch.Tensor) -> bool:
    return not sample.abs().max() < 6e4


def _as_traced(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch picks an output's strides by those of its inputs, on axes of size one too."""
    like = value(node)
    sizes, strides = typical_sizes(like)
    order = sorted(range(like.dim()), key=lambda axis: (-strides[axis], sizes[axis] == 1))
    order = order if is_dense(like) else sorted(order)
    made = torch.empty_permuted(tensor.shape, order, dtype=like.dtype, device=like.device)
    return made.copy_(tensor.detach())


def table_rows(node: Node) -> int | None:
    """The length of the shortest embedding that the values of `node` index."""
    rows = [
        shape(operand(reader))[0]
        for indices, reader in readers(node)
        if reader.target is aten.embedding.default and operand(reader, 1) is indices
    ]
    return min((count for count in rows if isinstance(count, int)), default=None)


def user_inputs(program: ExportedProgram) -> dict[Node, InputSpec]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return {node: spec for node, spec in pairs if spec.kind == InputKind.USER_INPUT}


def readers(node: Node, whole: bool = False) -> Iterator[tuple[Node, Node]]:
    """Each rearranged copy of `node`, or unless `whole` of a part, with each of its readers."""
    copies = _KEEP_ALL_VALUES if whole else _KEEP_SOME_VALUES
    pending, seen = [node], {node}
    while pending:
        source = pending.pop()
        for reader in source.users:
            yield source, reader
            kept = operator_name(reader).removeprefix("aten.") in copies
            if kept and reader not in seen and value(reader).dtype != torch.bool:
                seen.add(reader)
                pending.append(reader)
