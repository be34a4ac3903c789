"""Converts tensors for a result whose interface was changed on request.

>>> change = report.interface[0]
>>> result(graphlathe.interface.apply(change, image))
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from graphlathe.aliases import Call
from graphlathe.guards import spellings
from graphlathe.nodes import inverse
from graphlathe.report import InterfaceChange
from graphlathe.torch_private import guards, pytree


def apply(change: InterfaceChange, tensor: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """The tensor as the result takes it. Apply a tensor's changes in the report's order."""
    if change.permutation:
        return tensor.permute(change.permutation).contiguous()
    assert change.block and change.padding
    sides = [side for pair in reversed(change.padding) for side in pair]
    padded = torch.nn.functional.pad(tensor, sides, value=fill)
    split, order, merged = space_to_depth(padded.shape, change.block)
    return padded.reshape(split).permute(order).reshape(merged).contiguous()


def gather_indices(change: InterfaceChange, shape: Sequence[int]) -> torch.Tensor:
    """For each element of the new tensor, its flat index in an old one of `shape`; -1 is zero."""
    return apply(change, torch.arange(math.prod(shape)).reshape(tuple(shape)), fill=-1).flatten()


def space_to_depth(
    shape: Sequence[Any], block: Sequence[int]
) -> tuple[list[Any], list[int], list[Any]]:
    """The reshape, permute and reshape that make the channels (position in block, channel)."""
    batch, channels, *spatial = shape
    outer = [size // step for size, step in zip(spatial, block, strict=True)]
    split = [batch, channels, *(size for pair in zip(outer, block, strict=True) for size in pair)]
    order = [0, *range(3, len(split), 2), 1, *range(2, len(split), 2)]
    return split, order, [batch, channels * math.prod(block), *outer]


def input_names(program: ExportedProgram) -> list[str]:
    specs = program.graph_signature.input_specs
    return [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]


def flatten_call(program: ExportedProgram, call: Call) -> tuple[list[Any], Any]:
    """The call's leaves in the order of the program's inputs, and its structure."""
    args, kwargs = call
    known = [name for name in program.call_spec.in_spec.child(1).context if name in kwargs]
    return pytree.tree_flatten((tuple(args), {**dict.fromkeys(known), **kwargs}))


def convert_inputs(
    program: ExportedProgram, changes: Sequence[InterfaceChange], call: Call
) -> Call:
    """A call of the upload `program`, as a call of its result."""
    leaves, structure = flatten_call(program, call)
    names = input_names(program)
    for change in changes:
        if change.tensor in names:
            index = names.index(change.tensor)
            leaves[index] = apply(change, leaves[index])
    converted: Call = pytree.tree_unflatten(leaves, structure)
    return converted


def restore_outputs(changes: Sequence[InterfaceChange], leaves: Sequence[Any]) -> list[Any]:
    """A result's flat outputs, as the upload gives them."""
    orders = {change.tensor: change.permutation for change in changes}
    return [
        leaf.permute(inverse(order)) if (order := orders.get(f"output{index}")) else leaf
        for index, leaf in enumerate(leaves)
    ]


def convert_guards(program: ExportedProgram, changes: Sequence[InterfaceChange]) -> list[str]:
    """The program's guards, with the axes of permuted inputs renumbered."""
    code, names = guards(program), input_names(program)
    for change in changes:
        if not code or not change.permutation or change.tensor not in names:
            continue
        index = names.index(change.tensor)
        sources = [source for source, at in spellings(program).items() if at == index]
        pattern = re.compile(rf"((?:{'|'.join(map(re.escape, sources))})\.size\(\))\[(\d+)\]")
        new_axis = inverse(change.permutation)

        def renumber(found: re.Match[str], new_axis: Sequence[int] = new_axis) -> str:
            return f"{found[1]}[{new_axis[int(found[2])]}]"

        code = [pattern.sub(renumber, guard) for guard in code]
    return code
