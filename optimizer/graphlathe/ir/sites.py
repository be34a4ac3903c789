"""Operators that magnify rounding: one bit more or less in can change their answer by a step.

Each is tagged with its name in the upload, so that the check can find it in a result. Rules do
not rewrite them, and only the layout pass moves them.
"""

from torch.fx import Node
from torch.nn import Module

from graphlathe.ir.nodes import all_nodes, dtype, is_tensor, operand, operator_name, short_name

# Where a saved program keeps the mark, among a node's custom metadata.
SITE_KEY = "graphlathe_site"
_STEPS = {
    *("topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "median", "mode"),
    *(
        "round",
        "floor",
        "ceil",
        "trunc",
        "sign",
        "sgn",
        "signbit",
        "frac",
        "floor_divide",
        "remainder",
        "fmod",
    ),
    *("gt", "ge", "lt", "le", "eq", "ne", "bucketize", "searchsorted", "histc", "heaviside"),
    *("nms", "max_pool2d_with_indices", "max_pool3d_with_indices", "threshold", "hardshrink"),
}


def is_site(node: Node) -> bool:
    if not _reads_floats(node):
        return False
    name = short_name(node).lstrip("_")
    narrows = name == "to_copy" and dtype(node).itemsize < dtype(operand(node)).itemsize
    return narrows or is_step(node) or name.startswith(("quantize", "fake_quant", "choose_qparams"))


def is_quantized(module: Module) -> bool:
    return any(operator_name(x).startswith("quantized_decomposed.") for x in all_nodes(module))


def is_step(node: Node) -> bool:
    """A site that is not meant as an approximation."""
    name = short_name(node)
    if not _reads_floats(node):
        return False
    if name == "_to_copy":
        return not dtype(node).is_floating_point and not dtype(node).is_complex
    if name in ("max", "min"):
        return not is_tensor(node)
    if name == "div":
        return node.kwargs.get("rounding_mode") is not None
    return name in _STEPS


def _reads_floats(node: Node) -> bool:
    floats = (is_tensor(x) and dtype(x).is_floating_point for x in node.all_input_nodes)
    return node.op == "call_function" and any(floats)


def samples_at_coordinates(node: Node) -> bool:
    return any(word in operator_name(node) for word in ("grid_sampler", "roi_", "deform_conv"))
