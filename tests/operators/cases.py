"""One call of one ATen operator each, to be tried in every dtype that PyTorch takes it in."""

# ruff: noqa: E501, SIM905  (a case reads best on one line)

import math
from dataclasses import dataclass
from itertools import product

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
import torchvision

aten = torch.ops.aten


@dataclass(frozen=True)
class Positions:
    """An input of indices from `low` up to `high`, or a mask without `high`."""

    shape: tuple
    high: int | None = None
    low: int = 0
    distinct: bool = False


@dataclass(frozen=True)
class Weight:
    shape: tuple
    positive: bool = False


@dataclass(frozen=True)
class Case:
    function: object
    # A shape, `Positions`, a `Weight`, or GRID: every pair of awkward values.
    operands: tuple
    # Its answer has no rounding to excuse a difference.
    exact: bool = False


GRID = "grid"
CASES: list[Case] = []
ROWS, CUBE, IMAGE, LINE, CLIP = (5, 37), (3, 5, 7), (2, 4, 9, 11), (2, 4, 19), (1, 4, 5, 6, 7)
BY_RANK = {1: LINE, 2: IMAGE, 3: CLIP}
FLAGS = (False, True)


def case(function, *operands, exact=False):
    CASES.append(Case(function, operands, exact))


def exact(function, *operands):
    case(function, *operands, exact=True)


def call(name, *args, **kwargs):
    return lambda *operands, **more: getattr(aten, name)(*operands, *args, **kwargs, **more)


def like(make):
    return lambda x: make(dtype=x.dtype)


# fmt: off
for name in """acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log2 log10 log1p
        erf erfc erfinv lgamma sqrt rsqrt reciprocal square sigmoid logit sinc silu mish gelu elu selu celu
        softplus log_sigmoid hardswish hardsigmoid leaky_relu softshrink deg2rad""".split():
    case(call(name), GRID)
for name in """abs neg sign sgn signbit ceil floor round trunc frac relu relu6 hardtanh hardshrink isnan isinf isfinite
        isneginf isposinf logical_not bitwise_not nan_to_num clone alias detach""".split():
    exact(call(name), GRID)
case(call("gelu", approximate="tanh"), GRID)
case(call("elu", 0.5, 2.0, 3.0), GRID)
case(call("softplus", 2.0, 5.0), GRID)
case(call("leaky_relu", 1.5), GRID)
case(call("round", decimals=1), GRID)
case(lambda x, w: F.prelu(x, w), IMAGE, Weight((4,)))
exact(call("threshold", 0.5, 2), GRID)
exact(call("hardtanh", 0, 6), GRID)
for name, limits in [("clamp", (-1, 2)), ("clamp", (None, 2)), ("clamp", (2, 1)), ("clamp_min", (1,)), ("clamp_max", (1,)), ("clip", (0, 1))]:
    exact(call(name, *limits), GRID)
exact(lambda x, y: x.clamp(y, y.abs()), GRID, GRID)
for name in "add sub rsub mul div pow atan2 hypot logaddexp xlogy".split():
    case(call(name), GRID, GRID)
for name in """maximum minimum fmax fmin max min copysign eq ne lt le gt ge logical_and logical_or logical_xor
        bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__ floor_divide remainder fmod""".split():
    exact(call(name), GRID, GRID)
for name, number in product("add sub rsub mul div".split(), (7, -0.1)):
    case(call(name, number), GRID)
for name, number in product("eq ne lt le gt ge floor_divide remainder fmod".split(), (7, -3, 0.1)):
    exact(call(name, number), GRID)
for name in "bitwise_and bitwise_or bitwise_xor __and__ __or__ __lshift__ __rshift__ bitwise_left_shift bitwise_right_shift".split():
    exact(call(name, 5), GRID)
for mode in ("floor", "trunc"):
    exact(call("div", rounding_mode=mode), GRID, GRID)
    exact(call("div", 7, rounding_mode=mode), GRID)
    exact(call("div", 0.1, rounding_mode=mode), GRID)
for exponent in (2, 3, 0.5, -0.5, -1, 1.7):
    case(call("pow", exponent), GRID)
case(lambda x: aten.pow(2, x), GRID)
case(call("add", alpha=3), ROWS, ROWS)
case(call("lerp", 0.3), ROWS, ROWS)
case(call("addcmul", value=2), ROWS, ROWS, ROWS)
case(call("addcdiv", value=2), ROWS, ROWS, ROWS)
case(call("glu", 1), IMAGE)
exact(torch.where, Positions(ROWS), ROWS, ROWS)
exact(lambda mask, x: torch.where(mask, x, 1), Positions(ROWS), ROWS)
exact(call("masked_fill", 1), ROWS, Positions((37,)))
exact(call("masked_fill", -math.inf), ROWS, Positions((37,)))
for kind in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool):
    exact(call("_to_copy", dtype=kind), GRID)
exact(lambda x: aten._to_copy(x, device="cpu"), ROWS)
exact(call("type_as"), ROWS, ROWS)
exact(call("copy"), ROWS, (37,))
exact(call("fill", 1), ROWS)

for name in "sum mean prod logsumexp nansum".split():
    case(call(name, 1 if name == "prod" else [1]), CUBE)
for name in "sum mean".split():
    case(call(name), ROWS)
    case(call(name, [2, 3], True), IMAGE)
for name in "amax amin".split():
    exact(call(name, [-1], True), ROWS)
    exact(call(name, [0, 1]), CUBE)
for name, axis in product("max min argmax argmin any all".split(), [(), (1,), (0, True)]):
    exact(call(name, *axis), ROWS)
exact(call("any", [0, 2]), CUBE)
for name, unbiased in product("var std var_mean std_mean".split(), FLAGS):
    case(call(name, [1], unbiased, True), ROWS)
    case(call(name, [1], correction=int(unbiased)), ROWS)
for order in (2, 1, math.inf, 3):
    case(call("linalg_vector_norm", order, [1], True), ROWS)
case(call("norm", 2, [1]), ROWS)
case(lambda x: torch.linalg.norm(x, dim=1), ROWS)
for name, axis in product("cumsum softmax log_softmax _safe_softmax".split(), (0, -1)):
    case(call(name, axis), ROWS)
case(call("cumprod", 1), CUBE)
case(call("_softmax", 1, False), IMAGE)
case(call("_log_softmax", 1, False), IMAGE)
exact(call("count_nonzero", 1), ROWS)
exact(call("median", 1), ROWS)
exact(call("diff"), ROWS)
for descending in FLAGS:
    exact(call("sort", stable=True, dim=1, descending=descending), ROWS)
    exact(call("argsort", stable=True, dim=1, descending=descending), ROWS)
    # PyTorch leaves the order of ties open here.
    exact(lambda x, way=descending: x.sort(1, way)[0], ROWS)
    exact(lambda x, way=descending: x.topk(5, 1, way)[0], ROWS)
    exact(lambda x, way=descending: torch.bucketize(x, torch.tensor([0, 1, 3], dtype=x.dtype), right=way), GRID)

for name, args in [("reshape", [[7, -1]]), ("view", [[-1, 5]]), ("_unsafe_view", [[-1]]), ("permute", [[2, 0, 1]]), ("transpose", [0, 2]),
        ("unsqueeze", [-1]), ("squeeze", [[0]]), ("expand", [[2, 3, -1, 7]]), ("repeat", [[1, 2, 1, 3]]), ("tile", [[2]]), ("select", [1, -2]),
        ("slice", [2, 1, -1, 2]), ("slice", [1, -9, 99]), ("split", [3, 2]), ("split_with_sizes", [[2, 3], 1]), ("unbind", [0]), ("flip", [[0, 2]]),
        ("roll", [[-9, 2], [2, 0]]), ("roll", [[4]]), ("unfold", [2, 3, 2]), ("diagonal", [1, 1, 2]), ("tril", [-1]), ("triu", [1]),
        ("repeat_interleave", [2, 1]), ("constant_pad_nd", [[2, -1, 0, 1], 1]), ("as_strided", [[4, 3], [7, 2], 1])]:
    exact(call(name, *args), CUBE)
exact(call("t"), ROWS)
for name in ("cat", "concat", "stack"):
    exact(lambda *parts, name=name: getattr(aten, name)(parts, 1), CUBE, CUBE)
exact(call("slice_scatter", 2, 1, 6, 2), CUBE, (3, 5, 3))
exact(call("select_scatter", 1, -1), CUBE, (3, 7))
for mode, rank in product(("constant", "reflect", "replicate", "circular"), (1, 2, 3)):
    exact(call("pad", [2, 1] * rank, mode), BY_RANK[rank])
for kind, rank in product(("reflection", "replication"), (1, 2)):
    exact(call(f"{kind}_pad{rank}d", [2, 1] * rank), BY_RANK[rank])
exact(call("pixel_shuffle", 2), IMAGE)
exact(call("pixel_unshuffle", 2), (2, 3, 4, 6))
exact(call("channel_shuffle", 2), IMAGE)
exact(call("im2col", [3, 2], [1, 2], [1, 0], [2, 1]), IMAGE)
case(call("col2im", [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]), (2, 8, 12))
for name, args in [("zeros_like", []), ("ones_like", []), ("full_like", [3]), ("new_zeros", [[2, 3]]), ("new_ones", [[2, 3]]), ("new_full", [[2], 1])]:
    exact(call(name, *args), ROWS)
for name, args in [("zeros", [[2]]), ("ones", [[2, 3]]), ("full", [[2], 1]), ("scalar_tensor", [1]), ("eye", [3]), ("arange", [9]), ("arange", [1, 20, 3])]:
    exact(like(call(name, *args)), ROWS)
case(like(call("linspace", -1, 1, 7)), ROWS)
exact(lambda x: torch.tensor([1, 0], dtype=x.dtype), ROWS)
for name in ("rand_like", "randn_like"):
    exact(call(name), ROWS)
for name in ("rand", "randn"):
    exact(like(call(name, [3, 4])), ROWS)
exact(call("native_dropout", 0.5, True), ROWS)

exact(lambda ids, table: F.embedding(ids, table), Positions((2, 9), 5), ROWS)
exact(lambda x, ids: x.index_select(1, ids), CUBE, Positions((9,), 5))
exact(lambda x, ids: x.gather(1, ids), CUBE, Positions((2, 9, 7), 5))
exact(lambda x, ids: x.gather(1, ids), CUBE, Positions((3, 9, 7), 5))
exact(lambda x, ids: x[:, ids], CUBE, Positions((2, 4), 5, -5))
exact(lambda x, a, b: x[a, :, b], CUBE, Positions((4, 1), 3, -3), Positions((2,), 7, -7))
exact(lambda x, mask: x[mask], ROWS, Positions(ROWS))
exact(torch.masked_select, ROWS, Positions(ROWS))
exact(torch.nonzero, ROWS)
exact(torch.take, CUBE, Positions((9,), 105, -105))
exact(lambda x, ids, new: x.index_put((ids,), new), ROWS, Positions((3,), 5, distinct=True), (3, 37))
exact(lambda x, ids, new: aten.index_put(x, [None, ids], new), ROWS, Positions((3,), 37, distinct=True), (5, 3))
exact(lambda x, mask, new: x.index_put((mask,), new), ROWS, Positions(ROWS), ())
case(lambda x, ids, new: x.index_put((ids,), new, True), ROWS, Positions((9,), 5, -5), (9, 37))
exact(lambda x, ids, new: x.index_copy(1, ids, new), ROWS, Positions((3,), 37, distinct=True), (5, 3))
exact(lambda x, ids: x.index_fill(1, ids, 1), ROWS, Positions((3,), 37))
case(lambda x, ids, new: x.index_add(0, ids, new), ROWS, Positions((9,), 5), (9, 37))
exact(lambda x, ids, new: x.scatter(0, ids, new), (37,), Positions((9,), 37, distinct=True), (9,))
exact(lambda x, ids: x.scatter(1, ids, 1), ROWS, Positions((5, 4), 37))
case(lambda x, ids, new: x.scatter_add(0, ids, new), ROWS, Positions((9, 37), 5), (9, 37))
for how, own in product(("sum", "mean", "amax", "amin"), FLAGS):
    case(lambda x, ids, new, how=how, own=own: x.scatter_reduce(0, ids, new, how, include_self=own), ROWS, Positions((9, 37), 5), (9, 37))
exact(torch.masked_scatter, ROWS, Positions(ROWS), ROWS)
exact(lambda x, ids: F.one_hot(ids, 7), ROWS, Positions((9,), 7))

case(F.linear, (2, 5, 37), Weight((19, 37)), Weight((19,)))
case(F.linear, ROWS, (19, 37))
case(torch.matmul, (2, 3, 5, 7), (3, 7, 4))
case(torch.matmul, ROWS, (37,))
case(torch.mm, ROWS, (37, 3))
case(torch.bmm, CUBE, (3, 7, 2))
case(call("addmm", beta=2, alpha=3), (3,), ROWS, (37, 3))
case(call("baddbmm", beta=2, alpha=3), (5, 2), CUBE, (3, 7, 2))
case(lambda x, y: torch.einsum("bij,bkj->bik", x, y), CUBE, CUBE)
case(torch.outer, (5,), (7,))
for rank, shape in BY_RANK.items():
    kernel, ones = (3,) * rank, [1] * rank
    case(call(f"conv{rank}d", [2] * rank, ones), shape, Weight((6, 4, *kernel)), Weight((6,)))
    case(call(f"conv{rank}d", None, ones, "same"), shape, Weight((6, 4, *(2,) * rank)))
    case(call(f"conv{rank}d", None, ones, "valid"), shape, Weight((6, 4, *kernel)))
    case(call(f"conv_transpose{rank}d", [2] * rank, ones, ones, 2), shape, Weight((4, 3, *kernel)), Weight((6,)))
    case(call(f"conv_transpose{rank}d", [2] * rank, ones), shape, Weight((4, 3, *(4,) * rank)), Weight((3,)))
    case(call("convolution", [2] * rank, ones, ones, True, [0] * rank, 1), shape, Weight((4, 3, *(4,) * rank)), Weight((3,)))
    case(call("convolution", None, ones, [2] * rank, [2] * rank, False, [0] * rank, 4), shape, Weight((4, 1, *kernel)))
    case(call("convolution", [2] * rank, ones, ones, True, ones, 1), shape, Weight((4, 3, *kernel)), Weight((3,)))
    for ceil in FLAGS:
        exact(call(f"max_pool{rank}d", kernel, [2] * rank, ones, ones, ceil), shape)
        exact(call(f"max_pool{rank}d", [2] * rank, [2] * rank, [0] * rank, ones, ceil), shape)
        for counted in FLAGS:
            case(call(f"avg_pool{rank}d", kernel, [2] * rank, ones, ceil, counted), shape)
            case(call(f"avg_pool{rank}d", [2] * rank, [2] * rank, [0] * rank, ceil, counted), shape)
    for size in (1, 3, 7):
        case(call(f"adaptive_avg_pool{rank}d", [size] * rank), shape)
    exact(lambda x, rank=rank: getattr(F, f"adaptive_max_pool{rank}d")(x, 1), shape)
    for mode in ("nearest", "nearest-exact"):
        for factor in (2, 1.7, 0.6):
            exact(lambda x, m=mode, f=factor: F.interpolate(x, scale_factor=f, mode=m), shape)
        for size in (3, 14, 23):
            exact(lambda x, m=mode, s=size: F.interpolate(x, s, mode=m), shape)
    for mode, corners in product([["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1], FLAGS):
        for factor in (2, 1.7):
            case(lambda x, m=mode, f=factor, c=corners: F.interpolate(x, scale_factor=f, mode=m, align_corners=c), shape)
        for size in (1, 4, 23):
            case(lambda x, m=mode, s=size, c=corners: F.interpolate(x, s, mode=m, align_corners=c), shape)
for mode in ("bilinear", "bicubic"):
    case(lambda x, m=mode: F.interpolate(x, 4, mode=m, antialias=True), IMAGE)
exact(call("max_pool2d_with_indices", [3, 3], [2, 2], [1, 1]), IMAGE)
case(call("avg_pool2d", [2, 2], divisor_override=3), IMAGE)
case(call("_adaptive_avg_pool2d", [3, 4]), IMAGE)
for padding, corners in product(("zeros", "border"), FLAGS):
    case(lambda x, at, p=padding, c=corners: F.grid_sample(x, at, padding_mode=p, align_corners=c), IMAGE, Weight((2, 3, 5, 2)))
BOXES = [[0.0, 1, 1, 6.5, 7], [1, 0, 2.2, 9, 5], [0, 1.2, 1, 6, 7]]
for aligned in FLAGS:
    case(lambda x, a=aligned: torchvision.ops.roi_align(x, torch.tensor(BOXES, dtype=x.dtype), 2, 1, 2, a), IMAGE)
exact(lambda scores: torchvision.ops.nms(torch.tensor(BOXES, dtype=scores.dtype)[:, 1:], scores, 0.5), (3,))

AFFINE = Weight((4,)), Weight((4,))
case(lambda x, *w: F.layer_norm(x, [37], *w), ROWS, Weight((37,)), Weight((37,)))
case(lambda x: F.layer_norm(x, [5, 7], eps=1e-12), CUBE)
case(lambda x, w: aten.native_layer_norm(x, [37], w, None, 1e-5)[0], ROWS, Weight((37,)))
case(lambda x, w: F.rms_norm(x, [37], w, 1e-8), ROWS, Weight((37,)))
case(lambda x: F.rms_norm(x, [37]), ROWS)
case(lambda x, *w: F.group_norm(x, 2, *w), IMAGE, *AFFINE)
case(lambda x: F.group_norm(x, 1), LINE)
case(lambda x, *w: F.instance_norm(x, None, None, *w), IMAGE, *AFFINE)
case(F.batch_norm, IMAGE, Weight((4,)), Weight((4,), positive=True), *AFFINE)
case(lambda x, *w: F.batch_norm(x, None, None, *w, training=True), IMAGE, *AFFINE)
case(lambda v, g: torch._weight_norm(v, g, 2), CUBE, Weight((1, 1, 7)))
QKV = [(2, 4, 5, 8)] * 3
case(F.scaled_dot_product_attention, *QKV)
case(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.2), *QKV)
case(F.scaled_dot_product_attention, *QKV, Weight((4, 5, 5)))
case(F.scaled_dot_product_attention, *QKV, Positions((2, 4, 5, 5)))
for causal in FLAGS:
    case(lambda *qkv, c=causal: F.scaled_dot_product_attention(*qkv, is_causal=c, enable_gqa=True), QKV[0], *[(2, 2, 5, 8)] * 2)
case(lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True), QKV[0], *[(2, 2, 5, 8)] * 2, Positions((2, 4, 5, 5)))
for (name, gates), both, first in product((("lstm", 4), ("gru", 3)), FLAGS, FLAGS):
    def recurrent(x, *weights, name=name, both=both, first=first):
        state = x.new_zeros(1 + both, 3, 4)
        return getattr(torch, name)(x, [state, state] if name == "lstm" else state, weights, True, 1, 0.0, False, both, first)[0]
    case(recurrent, (3, 3, 7), *[Weight((4 * gates, 7)), Weight((4 * gates, 4)), Weight((4 * gates,)), Weight((4 * gates,))] * (1 + both))

quantized = torch.ops.quantized_decomposed
for kind, low, high in ((torch.int8, -128, 127), (torch.uint8, 0, 255)):
    exact(lambda x, k=kind, a=low, b=high: quantized.quantize_per_tensor(x, 0.5, 3, a, b, k), GRID)
    case(lambda x, k=kind, a=low, b=high: quantized.dequantize_per_tensor(x, 0.1, 3, a, b, k), ROWS)
    case(lambda x, k=kind, a=low, b=high: quantized.dequantize_per_channel(x, torch.arange(1.0, 6), None, 0, a, b, k), ROWS)
# fmt: on
