"""Questions about one node of a graph."""

import operator
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from graphlathe.ir.families import SPATIAL, Family, family_of
from graphlathe.ir.marks import CONSTANT, FROZEN, VOUCHED
from graphlathe.support.torch_private import (
    HigherOrderOperator,
    OpOverload,
    expression,
    pytree,
    schema,
)

aten = torch.ops.aten
type Size = int | sympy.Expr

# Operators from elsewhere may have effects or read strides, so they are never moved or dropped.
KNOWN_NAMESPACES = {"aten", "prims", "mkldnn", "quantized_decomposed", "torchvision"}


def op(node: Any) -> Any:
    """The operator that rules may match: None for inputs, constants and frozen nodes."""
    if isinstance(node, Node) and node.op == "call_function" and node not in FROZEN:
        return node.target
    return None


def operator_name(node: Node) -> str:
    if node.op != "call_function":
        return {"placeholder": "input", "get_attr": "constant"}.get(node.op, node.op)
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    return str(getattr(node.target, "__name__", node.target))


def short_name(node: Node) -> str:
    """The operator's name without its namespace."""
    return operator_name(node).rpartition(".")[2]


def family(node: Node) -> Family | None:
    return family_of(operator_name(node))


@cache
def parameters(target: OpOverload) -> dict[str, Any]:
    return {given.name: given.default_value for given in schema(target).arguments}


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an operator call by its name, with defaults filled in."""
    defaults = parameters(node.target)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def operand(node: Node, index: int = 0) -> Any:
    return node.args[index]


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def shape(node: Node) -> list[Any]:
    return [expression(size) for size in value(node).shape]


def rank(node: Node) -> int:
    return int(value(node).dim())


def dtype(node: Node) -> torch.dtype:
    found: torch.dtype = value(node).dtype
    return found


def is_static(sizes: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def constant(node: Any) -> torch.Tensor | None:
    return CONSTANT.get(node) if isinstance(node, Node) else None


def known(node: Node) -> torch.Tensor | None:
    """The value of a constant, or of an expanded one."""
    if op(node) is aten.expand.default and is_static(shape(node)):
        source = known(operand(node))
        return None if source is None else source.expand(shape(node))
    return constant(node)


def stored_bytes(nodes: Iterable[Node]) -> int:
    """The memory of those nodes that are known; an expand adds none."""
    held = [tensor for tensor in map(known, nodes) if tensor is not None]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in held)


def scalar(given: Any) -> float | None:
    """The number that an operand stands for, if it is one known number."""
    if (tensor := constant(given)) is not None and tensor.numel() == 1:
        given = tensor.item()
    return given if isinstance(given, int | float) else None


def sole_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def axes_of(given: int | Sequence[int] | None, count: int) -> list[int]:
    """Axes counted from the front. None and the empty list mean all, as in reductions."""
    listed = [given] if isinstance(given, int) else given
    return [axis % max(count, 1) for axis in listed] if listed else list(range(count))


def is_elementwise(node: Node) -> bool:
    """Whether it is pointwise, and rules may match it."""
    return op(node) is not None and is_pointwise(node)


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result depends only on the same element of each operand."""
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten" or not is_tensor(node):
        return False
    tagged = torch.Tag.pointwise in target.tags or family(node) is Family.POINTWISE
    return tagged and target is not aten.clone.default and not is_random(node)


def is_spatial(node: Node) -> bool:
    """Whether it is a convolution, a pooling or a resizing."""
    return op(node) is not None and family(node) in SPATIAL


def is_random(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    given = arguments(node)
    switches = ("dropout_p", "dropout", "train", "training")
    return not any(given.get(name) in (0, False) for name in switches)


def is_foreign(node: Node) -> bool:
    target = node.target
    if isinstance(target, OpOverload):
        return target.namespace not in KNOWN_NAMESPACES and node not in VOUCHED
    return isinstance(target, HigherOrderOperator)


def is_pure(node: Node) -> bool:
    """Whether the node may be dropped, shared or moved."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if is_foreign(node) or is_random(node):
        return False
    if isinstance(node.target, OpOverload):
        signature = schema(node.target)
        return bool(signature.returns) and not signature.is_mutable
    return True


def viewed(node: Node) -> Node | None:
    """The node whose memory this one may share."""
    target, source = node.target, node.args[0] if node.args else None
    if node.op != "call_function" or not isinstance(source, Node):
        return None
    if target is operator.getitem:
        return source if viewed(source) else None
    if not isinstance(target, OpOverload):
        return None
    aliases = any(result.alias_info for result in schema(target).returns)
    return source if aliases or target in _UNDECLARED_VIEWS else None


_UNDECLARED_VIEWS = (
    aten._unsafe_view.default,
    aten.type_as.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
    aten.unsafe_chunk.default,
)


def tensors_in(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def all_nodes(module: torch.nn.Module) -> list[Node]:
    """The nodes of a graph module, with those of the bodies in it."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def strip_source(module: torch.nn.Module) -> None:
    for node in all_nodes(module):
        node.meta.pop("stack_trace", None)


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else ""


def source_line(node: Node) -> str | None:
    """The innermost frame outside torch, as `file:line`."""
    frames = re.findall(r'File "([^"\n]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])] or frames
    return ":".join(own[-1]) if own else None
