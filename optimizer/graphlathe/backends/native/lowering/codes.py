"""Brings a graph's quantize and dequantize operators into the forms that have kernels."""

import torch
import torch.ao.quantization.fx._decomposed
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from graphlathe.ir.graph import Graph, is_erased
from graphlathe.ir.marks import Mark
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    op,
    operand,
    operator_name,
    sole_reader,
    value,
)
from graphlathe.support.torch_private import inferring

standard = torch.ops.quantized_decomposed
# On a weight: its 8-bit codes, and the scale of each output.
CODES = Mark[tuple[Tensor, Tensor]]("codes")
_INT8 = (-128, 127, torch.int8)


def rounded_by_rows(x: Tensor) -> Tensor:
    given = (*standard.choose_qparams_per_token_asymmetric(x, torch.int8), *_INT8)
    codes = standard.quantize_per_token(x, *given)
    result: Tensor = standard.dequantize_per_token(codes, *given, x.dtype)
    return result


def is_quantizing(node: Node) -> bool:
    return operator_name(node).startswith("quantized_decomposed.")


def simplify_codes(graph: Graph) -> None:
    for node in filter(is_quantizing, graph.nodes):
        if is_erased(node):
            continue
        with graph.before(node):
            if all(constant(x) is not None for x in node.all_input_nodes) and "choose" not in str(
                node.target
            ):
                graph.replace({node: _folded(graph, node)})
            elif node.target is standard.quantize_per_tensor.default:
                _make_unsigned(graph, node)
                _drop_relu(graph, node)
            elif node.target is standard.dequantize_per_token.default and (x := _rows_of(node)):
                graph.replace({node: graph.call(rounded_by_rows, x, val=value(node))})


def _folded(graph: Graph, node: Node) -> Node:
    given = map_arg(arguments(node), constant)
    folded = graph.constant(node.target(**given), node.name)  # type: ignore[operator]
    codes = given["input"]
    by_output = "per_channel" in operator_name(node) and "group" not in operator_name(node)
    if (
        codes.itemsize == 1
        and codes.dim() > 1
        and (given["axis"] == 0 if by_output else "scale" in given)
    ):
        zeros = given["zero_points" if by_output else "zero_point"]
        zeros = torch.as_tensor(0 if zeros is None else zeros).view(-1, *[1] * (codes.dim() - 1))
        centred = codes.int() - zeros
        scales = torch.as_tensor(given["scales" if by_output else "scale"], dtype=torch.float64)
        if centred.min() >= -128 and centred.max() <= 127:
            CODES[folded] = centred.to(torch.int8), scales.flatten().expand(len(codes))
    return folded


def _make_unsigned(graph: Graph, quantize: Node) -> None:
    """The same grid, as the integer kernels read it."""
    readers = list(quantize.users)
    if arguments(quantize)["dtype"] != torch.int8 or any(
        reader.target is not standard.dequantize_per_tensor.default for reader in readers
    ):
        return
    for node in (quantize, *readers):
        x, scale, *numbers, _ = list(arguments(node).values())[:6]
        node.args = (x, scale, *(number + 128 for number in numbers), torch.uint8)
    with inferring(graph.fake_mode):
        quantize.meta["val"] = value(quantize).to(torch.uint8)


def _drop_relu(graph: Graph, quantize: Node) -> None:
    """A grid that starts at zero clamps by itself, also past positive factors."""
    given, reader = arguments(quantize), quantize
    if op(x := given["input"]) is aten.mul.Tensor and sole_reader(x):
        factors = constant(operand(x, 1))
        reader, x = (x, operand(x)) if factors is not None and (factors > 0).all() else (reader, x)
    if given["zero_point"] == given["quant_min"] and op(x) is aten.relu.default and sole_reader(x):
        reader.replace_input_with(x, operand(x))
        graph.prune([x])


def _rows_of(dequantize: Node) -> Node | None:
    """The tensor, if this ends the usual three steps for a grid in each row."""
    quantize, scales, zeros = dequantize.args[:3]
    if getattr(quantize, "target", None) is not standard.quantize_per_token.default:
        return None
    assert isinstance(quantize, Node) and isinstance(scales, Node) and isinstance(zeros, Node)
    choice, x = scales.args[0] if scales.args else None, operand(quantize)
    chosen = getattr(choice, "target", None) is standard.choose_qparams_per_token_asymmetric.default
    same = quantize.args[1:] == dequantize.args[1:6] == (scales, zeros, *_INT8)
    alike = value(x).dtype == value(dequantize).dtype == torch.float32
    whole = chosen and scales.args[1] == 0 and zeros.args == (choice, 1) and operand(choice) is x  # type: ignore[arg-type]
    return x if same and alike and whole and isinstance(value(x).shape[-1], int) else None
