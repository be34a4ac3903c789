"""The table that says how each operator takes to another order of its axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node

from graphlathe.ir.nodes import is_elementwise, op, operator_name, rank
from graphlathe.support.strides import Order
from graphlathe.support.torch_private import OpOverload

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Handler:
    """How the layout pass may treat an operator.

    kind
        `must`: ATen defines it channels-first and backends run it channels-last, so it gets
        wrappers. `may`: it works in any order once its arguments are remapped. `cannot`: a barrier.
    inputs
        The tensor arguments that follow the layout; None is all. Lower ranks broadcast.
    axes, per_axis
        Arguments that name an axis or a list of axes, and lists with an entry for each axis.
    drops
        Whether the named axes leave the result, unless `keepdim` is set.
    tail
        How many trailing axes must stay where they are.
    remap
        Gives further changed arguments, from all the arguments and the new order.
    """

    kind: Literal["must", "may", "cannot"] = "may"
    inputs: Sequence[str] | None = None
    axes: Sequence[str] = ()
    per_axis: Sequence[str] = ()
    drops: bool = False
    tail: int | Callable[[Arguments], int] = 0
    remap: Callable[[Arguments, Order], Arguments] | None = None
    # Axes that must stay side by side, or None if this call cannot change layout at all.
    together: Callable[[Arguments], Sequence[int] | None] | None = None
    # PyTorch's own kernel keeps these memory orders, so eager graphs need no permutes around it.
    keeps: Literal["none", "channels-last", "any"] = "none"
    # In eager PyTorch it is as good channels-first as channels-last.
    either: bool = False


def _pads(given: Arguments, order: Order) -> Arguments:
    sides = [*given["pad"], *[0] * (2 * len(order) - len(given["pad"]))]
    pairs = [sides[at : at + 2] for at in range(0, len(sides), 2)][::-1]
    return {"pad": [side for axis in reversed(order) for side in pairs[axis]]}


def _indexed_axes(given: Arguments) -> list[int] | None:
    """Advanced indices keep the rank if they are adjacent and broadcast to as many axes."""
    indices = {axis: index for axis, index in enumerate(given["indices"]) if index is not None}
    if any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    adjacent = max(indices) - min(indices) + 1 == len(indices)
    return list(indices) if adjacent and max(map(rank, indices.values())) == len(indices) else None


def _indices(given: Arguments, order: Order) -> Arguments:
    listed = [*given["indices"], *[None] * (len(order) - len(given["indices"]))]
    moved = [listed[axis] for axis in order]
    return {"indices": moved[: 1 + max(at for at, index in enumerate(moved) if index is not None)]}


def _needs_axes(given: Arguments) -> list[int] | None:
    return [] if given.get("dims", given.get("dim")) not in (None, [], ()) else None


def _reduces_by_axis(given: Arguments) -> list[int] | None:
    """Without an axis, `argmax` and its like count through the flattened tensor."""
    return [] if given.get("dim") is not None else None


def _same_rank(given: Arguments) -> list[int] | None:
    return [] if all(rank(part) == rank(given["tensors"][0]) for part in given["tensors"]) else None


POINTWISE = Handler(keeps="any")
RESHAPE = Handler(inputs=["self"], per_axis=["shape"])
MATMUL = Handler("cannot")
ATTENTION = Handler("cannot")
_FIRST = ["self", "input", "x"]
_ALONG_AXIS = Handler(inputs=_FIRST, axes=["dim"])
_VIEW = Handler(inputs=_FIRST, axes=["dim"], keeps="any")

_TABLE: dict[str, Handler] = {
    name if "." in name else f"aten.{name}": handler
    for handler, names in [
        (Handler("must", ["input"]), "convolution conv1d conv2d conv3d"),
        (
            Handler("must", ["X", "other"]),
            "mkldnn._convolution_pointwise mkldnn._convolution_pointwise_ "
            "mkldnn._convolution_transpose_pointwise",
        ),
        (Handler("must", ["self", "z"]), "cudnn_convolution_relu cudnn_convolution_add_relu"),
        (
            Handler("must", _FIRST),
            "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices "
            "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
            "adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool1d "
            "adaptive_max_pool2d adaptive_max_pool3d",
        ),
        (
            Handler("must", _FIRST, either=True),
            "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d "
            "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d "
            "_upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa "
            "_upsample_bicubic2d_aa pad reflection_pad1d reflection_pad2d reflection_pad3d "
            "replication_pad1d replication_pad2d replication_pad3d "
            "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional batch_norm",
        ),
        (
            Handler("cannot", _FIRST, either=True),
            "group_norm _native_batch_norm_legit "
            "native_batch_norm prelu pixel_shuffle pixel_unshuffle channel_shuffle",
        ),
        (
            POINTWISE,
            "copy fill ones_like zeros_like full_like empty_like isclose "
            "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask",
        ),
        (
            Handler(inputs=_FIRST, keeps="any"),
            "quantized_decomposed.quantize_per_tensor quantized_decomposed.dequantize_per_tensor "
            "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
        ),
        (
            Handler(inputs=_FIRST, axes=["axis"]),
            "quantized_decomposed.quantize_per_channel quantized_decomposed.dequantize_per_channel "
            "fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask",
        ),
        (
            Handler(inputs=_FIRST, axes=["dim"], drops=True),
            "mean sum amax amin var std var_mean std_mean logsumexp linalg_vector_norm norm prod "
            "any all nansum nanmean aminmax",
        ),
        (
            Handler(inputs=_FIRST, axes=["dim"], drops=True, together=_reduces_by_axis),
            "argmax argmin max min",
        ),
        (Handler(inputs=_FIRST, axes=["dim"], drops=True, keeps="any"), "select unbind"),
        (_VIEW, "slice split split_with_sizes"),
        (_ALONG_AXIS, "softmax log_softmax _safe_softmax cumsum cumprod glu index_select"),
        (_ALONG_AXIS, "sort topk argsort"),
        (Handler(axes=["dim"]), "slice_scatter gather"),
        (Handler(axes=["dim"], together=_same_rank, keeps="channels-last"), "cat"),
        (Handler(inputs=_FIRST, axes=["dims"], together=_needs_axes), "roll flip"),
        (Handler(inputs=_FIRST, remap=_pads, keeps="channels-last"), "constant_pad_nd"),
        (Handler(inputs=_FIRST, remap=_indices, together=_indexed_axes), "index _unsafe_index"),
        (Handler(inputs=_FIRST, per_axis=["size"], keeps="any"), "expand"),
        (Handler(inputs=_FIRST, per_axis=["repeats"]), "repeat"),
        (RESHAPE, "reshape"),
        (Handler(inputs=["input"], tail=1), "linear"),
        (Handler(inputs=["X", "other"], tail=1), "mkldnn._linear_pointwise"),
        (
            Handler(inputs=["input"], tail=lambda given: len(given["normalized_shape"])),
            "layer_norm native_layer_norm rms_norm",
        ),
        (Handler(inputs=_FIRST, tail=2), "tril triu"),
        (MATMUL, "matmul bmm baddbmm"),
        (ATTENTION, "scaled_dot_product_attention"),
        (
            Handler("cannot"),
            "as_strided view _unsafe_view squeeze stack embedding einsum unfold diagonal "
            "select_scatter index_put index_copy index_add scatter scatter_add scatter_reduce "
            "masked_scatter masked_select nonzero new_ones new_zeros new_full new_empty "
            "im2col col2im grid_sampler grid_sampler_2d grid_sampler_3d repeat_interleave "
            "native_group_norm instance_norm "
            "lstm gru rnn_tanh rnn_relu native_dropout bernoulli rand_like randn_like "
            "_weight_norm_interface _weight_norm view_as_real view_as_complex diff "
            "torchvision.roi_align torchvision.deform_conv2d "
            "quantized_decomposed.choose_qparams_per_token_asymmetric "
            "quantized_decomposed.quantize_per_token quantized_decomposed.dequantize_per_token",
        ),
    ]
    for name in names.split()
}


def register_handler(operator: Any, handler: Handler) -> None:
    """Teach the layout pass an operator, such as `torch.ops.mylib.swish`, in all its overloads.

    A custom operator must accept any strides in the inputs that follow the layout.
    """
    _TABLE[str(getattr(operator, "overloadpacket", operator))] = handler


def handler_of(node: Node) -> Handler | None:
    target = op(node)
    if not isinstance(target, OpOverload):
        return None
    name = operator_name(node)
    if found := _TABLE.get(name) or _TABLE.get(name.removesuffix("_")):
        return found
    return POINTWISE if is_elementwise(node) else None


def has_handler(node: Node) -> bool:
    return operator_name(node) in _TABLE
