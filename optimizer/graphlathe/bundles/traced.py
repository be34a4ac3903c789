"""Reads what a `Signature` says of inputs and tensors off a traced program."""

from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.bundles.manifest import (
    Input,
    Symbol,
)
from graphlathe.ir.calls import spellings
from graphlathe.ir.nodes import is_tensor
from graphlathe.support.strides import axis_order
from graphlathe.support.torch_private import PythonPrinter, pytree
from graphlathe.support.torch_private import guards as guard_code

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def describe_input(node: Node) -> Input:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return Input(name=node.name, kind="tensor", **tensor_fields(value))
    if isinstance(value, SYMBOLIC):
        return Input(name=node.name, kind="number", value=_size(value))
    # A loaded program wraps its constant inputs.
    return Input(name=node.name, kind="constant", value=getattr(value, "value", value))


def input_symbols(leaves: list[Node], ranges: dict[Any, Any]) -> dict[str, Symbol]:
    """For each symbol, an input size that gives its value."""
    symbols = {}
    for index, node in enumerate(leaves):
        value = node.meta.get("val")
        for axis, size in enumerate(value.shape) if is_tensor(node) else [(None, value)]:  # type: ignore[union-attr]
            if not isinstance(size, torch.SymInt):
                continue
            offset, rest = size.node.expr.as_coeff_Add()
            scale, symbol = rest.as_coeff_Mul()
            if not symbol.is_Symbol or str(symbol) in symbols:
                continue
            ends = (ranges[symbol].lower, ranges[symbol].upper) if symbol in ranges else (0, None)
            low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in ends)
            symbols[str(symbol)] = Symbol(
                input=index,
                axis=axis,
                scale=int(scale),
                offset=int(offset),
                # torch traces sizes from 2 up, and accepts 0 and 1 all the same.
                min=low if low and low > 2 else None,
                max=high,
            )
    return symbols


def named_tuples(*trees: Any) -> dict[str, list[str]]:
    found = {}
    for tree in trees:
        if pytree.is_namedtuple_class(tree.context):
            name = pytree.SUPPORTED_SERIALIZED_TYPES[tree.context].serialized_type_name
            found[name] = list(tree.context._fields)
        found |= named_tuples(*tree.children())
    return found


def input_guards(program: ExportedProgram) -> list[str]:
    """The tracer's conditions, with each way that it has to name leaf N as `L['inputs'][N]`."""
    guards, sources = [], spellings(program)
    for guard in guard_code(program):
        for source, index in sources.items():
            guard = guard.replace(source, f"\0[{index}]")
        guards.append(guard.replace("\0", "L['inputs']"))
    return guards


def tensor_fields(value: torch.Tensor) -> dict[str, Any]:
    return {
        "dtype": torch_name(value.dtype),
        "device": value.device.type,
        "shape": [_size(size) for size in value.shape],
        "order": list(axis_order(value)),
    }


def torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _size(size: Any) -> int | str:
    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    return str(PythonPrinter().doprint(size.node.expr))
