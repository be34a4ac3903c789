"""The names by which users know an operator, whatever spelling a graph has for it."""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from graphlathe.archive.serde import registered_operators
from graphlathe.ir.nodes import arguments, aten, operand, rank
from graphlathe.support.torch_private import OpOverload
from graphlathe.support.wording import suggestion

# Tracing turns the first of each row into one of the others, and users never see that.
_SYNONYMS = [
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
    " _native_batch_norm_legit_functional cudnn_batch_norm",
    "layer_norm native_layer_norm",
    "group_norm native_group_norm",
    "softmax _softmax",
    "log_softmax _log_softmax",
    "max_pool2d max_pool2d_with_indices",
    "max_pool3d max_pool3d_with_indices",
    "adaptive_avg_pool2d _adaptive_avg_pool2d",
    "reshape view _unsafe_view",
    "to _to_copy",
    "cat concat concatenate",
    "dropout native_dropout",
    "sum_to_size _grad_sum_to_size",
    "item _local_scalar_dense",
]
_FIRST = {f"aten.{name}": f"aten.{row.split()[0]}" for row in _SYNONYMS for name in row.split()}
_CONVOLUTIONS = {f"aten.conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}


def normal(written: str) -> str:
    """`torch.ops.aten.add_.Tensor`, `aten::add` and `add` are all `aten.add`."""
    parts = written.strip().replace("::", ".").removeprefix("torch.ops.").split(".")
    if len(parts) == 1 or parts[0] == "torch":
        parts = ["aten", parts[-1]]
    name = parts[1] if parts[1].endswith("__") else parts[1].removesuffix("_")
    return _FIRST.get(f"{parts[0]}.{name}", f"{parts[0]}.{name}")


@cache
def name_of(target: Any) -> str:
    if isinstance(target, OpOverload | str) or hasattr(target, "overloads"):
        return normal(str(target))
    home = getattr(target, "namespace", "python")
    return f"{home}.{getattr(target, '__name__', target)}"


def names_of(node: Node) -> list[str]:
    """Its own name, and those of the wider or narrower operators that this call is a case of."""
    own = name_of(node.target)
    if own in _CONVOLUTIONS:
        return [own, "aten.convolution"]
    if own == "aten.convolution":
        given = arguments(node)
        kind = "_transpose" if given["transposed"] else ""
        return [own, f"aten.conv{kind}{rank(given['weight']) - 2}d"]
    if own == "aten.constant_pad_nd":
        return [own, "aten.pad"]
    if node.target is aten.matmul.default and rank(operand(node)) == rank(operand(node, 1)):
        return [own, *{2: ["aten.mm"], 3: ["aten.bmm"]}.get(rank(node), [])]
    return [own]


def packet_of(name: str) -> Any:
    """The registered operator of a normal name, or None."""
    namespace, _, short = name.partition(".")
    if not (namespace.isidentifier() and short.isidentifier()) or namespace.startswith("__"):
        return None
    found = getattr(getattr(torch.ops, namespace, None), short, None)
    return found if hasattr(found, "overloads") or hasattr(found, "namespace") else None


def unknown(written: str, others: list[str] | None = None) -> str:
    """A suggestion for a name that is no operator, nor one of `others`."""
    known = sorted({normal(name) for name in registered_operators() if name.startswith("aten::")})
    hint = suggestion(written, [*known, *(others or ())])
    return hint if hint.endswith("?") else suggestion(normal(written), known)
