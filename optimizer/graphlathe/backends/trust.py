"""What is known of each operator on a runtime, from comparing it with PyTorch there.

`python -m benchmarks.operators` writes each back end's `operators.toml`.
"""

import tomllib
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.fx import Node

from graphlathe.ir.nodes import arguments, is_pointwise, operator_name, tensors_in
from graphlathe.support.torch_private import OpOverload

TABLE = "operators.toml"
# Past this, float32 has no odd integers.
SMALL = 2**24
_POSITIONS = {"index", "indices", "offsets", "condition", "mask", "attn_mask", "target"}
_POSITIONS |= {"zero_points"}
# These change nothing, or no value.
_IDLE = {"keepdim", "cudnn_enable", "cudnn_enabled", "non_blocking", "implicit", "sparse", "sorted"}
# Our graphs spell these so, and converters make of them what export does.
_EXPORTED_AS = {"contiguous": "clone", "reshape": "view"}
_OPTIONAL = {"divisor_override", "scale_factors"}


class Trust(StrEnum):
    """From the most to the least."""

    AGREES = "agrees"
    # Only on finite values.
    FINITE = "finite"
    # Also only to a millionth, however small the result.
    ROUGH = "rough"
    # Only while its operands and its result are within `SMALL`.
    SMALL = "small"
    RESPELLED = "respelled"
    OUT = "out"


@dataclass(frozen=True)
class Table:
    # Key -> a `Trust` -> dtypes; `careful` -> those whose respelling agrees; `why` -> a reason.
    operators: dict[str, dict[str, str]]
    # It leaves operators outside ATen to their own kernels.
    calls_pytorch: bool = False
    # It regroups arithmetic with constants, or drops small ones.
    regroups: bool = False
    integer_bits: int = 64
    # Types that it has no arithmetic for at all.
    lacks: str = ""
    # It has quantizers only as parts of its layers, so none can be compared alone.
    fuses_quantizers: bool = False
    # Otherwise it may multiply by a reciprocal.
    divides_exactly: ClassVar[bool] = False
    # Otherwise it must be handed a harmless index in place of one that is outside its table.
    survives_any_index: ClassVar[bool] = False

    def trust(self, node: Node) -> Trust:
        if not isinstance(node.target, OpOverload) or not tensors_in(node):
            return Trust.AGREES
        if self.calls_pytorch and node.target.namespace not in ("aten", "quantized_decomposed"):
            return Trust.AGREES
        if self.fuses_quantizers and node.target.namespace == "quantized_decomposed":
            return Trust.FINITE
        levels = (
            next((t for t in Trust if self._lists(node, t, d)), Trust.OUT) for d in dtypes_of(node)
        )
        return max(levels, key=list(Trust).index)

    def can_respell(self, node: Node) -> bool:
        lists = (Trust.RESPELLED, "careful")
        return all(any(self._lists(node, each, name) for each in lists) for name in dtypes_of(node))

    def why(self, node: Node) -> str:
        key, names = key_of(node), " and ".join(dtypes_of(node))
        tried = any(self._lists(node, level, name) for level in Trust for name in dtypes_of(node))
        found = tried and self.operators[key].get("why")
        return f"{key} in {names} {found or 'has not been shown to agree with PyTorch there'}"

    def _lists(self, node: Node, level: str, name: str) -> bool:
        return name in self.operators.get(key_of(node), {}).get(level, "").split()


@cache
def read_table(path: Path) -> Table:
    return Table(**tomllib.loads(path.read_text(encoding="utf-8")))


def key_of(node: Node) -> str:
    """The operator's name, with the settings that make it another operator."""
    name = operator_name(node).removeprefix("aten.")
    words = [_EXPORTED_AS.get(name, name)]
    for name, given in arguments(node).items():
        if name == "dtype" and words[0] == "_to_copy":
            words.append(_name(tensors_in(node)[0].dtype))
        elif isinstance(given, str) and name != "equation" and given != "none":
            words.append(given)
        elif (given is True and name not in _IDLE) or (name in _OPTIONAL and given is not None):
            words += [name] * (name not in ("other", "value", "fill_value"))
    return " ".join(words)


def dtypes_of(node: Node) -> list[str]:
    """The types that it computes in."""
    named = {name: given for name, given in arguments(node).items() if name not in _POSITIONS}
    operands: list[Node] = []
    torch.fx.map_arg(named, operands.append)
    types = {tensor.dtype for x in operands for tensor in tensors_in(x)}
    result = tensors_in(node)[0].dtype
    promoted = is_pointwise(node) and result != torch.bool and "_to_copy" not in operator_name(node)
    shaped = operator_name(node).endswith("_like") or ".new_" in operator_name(node)
    return sorted(map(_name, {result} if promoted or shaped or not types else types))


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
