"""For each rule function, programs that it rewrites, refuses for a reason, or does not match."""

# ruff: noqa: E501  (a case reads best on one line)

import math
from dataclasses import dataclass

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.engine.harness import conv

CASES = []
rand = torch.randn


@dataclass
class Case:
    # "fired", "refused", or "tried" where the pattern is not there.
    outcome: str
    # The rule's name, then its function's, unless its pass is no set of rules.
    rule: str
    name: str
    function: object
    shapes: list
    # Part of the reason for a refusal, and otherwise operator counts in the result.
    expect: object
    options: dict
    parts: dict


def adder(outcome):
    def add(rule, name, function, shapes, expect, options=None, **parts):
        CASES.append(Case(outcome, rule, name, function, shapes, expect, options or {}, parts))

    return add


fires, declines, ignores = map(adder, ("fired", "refused", "tried"))


def attend(q, k, v, scale=0.3, axis=-1, mask=None):
    scores = q @ k.transpose(-1, -2) * scale
    return (scores if mask is None else scores + mask).softmax(axis) @ v


def overwritten(q, k, v, hidden, fill=-math.inf):
    return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def normalized(x, axis, spread_axis=None):
    centred = x - x.mean(axis, keepdim=True)
    return centred / (centred.pow(2).mean(spread_axis or axis, keepdim=True) + 1e-5).sqrt()


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x.pow(3))))


def upsampled(x, mode="bilinear", factor=2):
    return F.interpolate(x, scale_factor=factor, mode=mode)


def shuffle_block(s, x):
    for layer in (s.a, s.b):
        kept, changed = x.chunk(2, 1)
        x = shuffled(torch.cat([kept, layer(changed).relu()], 1))
    return s.last(s.depthwise(x))


def dense_block(s, x):
    parts = [s.a(x).repeat(1, 2, 1, 1)]
    for layer in (s.a, s.b, s.c):
        parts.append(layer(torch.cat(parts, 1).tanh()))
    return torch.cat(parts, 1).sin().mean((2, 3))


def first_token(s, x):
    x = x + F.scaled_dot_product_attention(*(heads(f(x)) for f in (s.q, s.k, s.v))).transpose(
        1, 2
    ).flatten(2)
    return (x + s.out(F.gelu(s.norm(x))))[:, 0] * 2


def class_token(s, x):
    return (
        F.scaled_dot_product_attention(*s.f(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4))[
            :, :, 0
        ]
        * 2
    )


def cross_attention(s, x, y, mask=None):
    return F.scaled_dot_product_attention(heads(s.q(x)), heads(s.k(y)), heads(s.v(y)), mask)


MANY_TOKENS, QUERIES = [(2, 20, 16)], [(2, 2, 16), (2, 20, 16)]
IMAGE, TOKENS, QKV = [(2, 4, 6, 6)], [(2, 6, 6)], [(2, 2, 5, 5)] * 3
EXECUTORCH = {"target": "edge", "converter": "executorch"}
EDGE, DYNAMIC = {"target": "edge"}, {"dynamic": [{0: Dim("batch"), 2: Dim.AUTO}]}
ACTIVATE_EARLY = {"enable": ["early-activations"]}
SDPA = "scaled_dot_product_attention"
linear, norm2d = nn.Linear, nn.BatchNorm2d
projections = {name: linear(6, 6) for name in "qkv"}
wide = {name: linear(16, 16) for name in "qkv"}

# fmt: off
fires("dead-code", "unread", lambda s, x: [x.sin() + s.w, x.cos()][1], TOKENS, {"sin": 0}, w=rand(6))
ignores("dead-code", "write", lambda s, x: [x.sin_(), x.cos()][1], TOKENS, {"sin": 1})
fires("common-subexpressions", "twice", lambda s, x: x.sin() * x.sin(), TOKENS, {"sin": 1})
ignores("common-subexpressions", "types", lambda s, x: (x.gt(0) + 1, (x > 0.5) + 1.0), TOKENS, {"add": 2})
fires("no-ops neutral_operand", "neutral", lambda s, x: F.pad((x.sin() * 1 + 0) / 1, (0, 0)), TOKENS, {"mul": 0, "add": 0, "div": 0})
ignores("no-ops neutral_operand", "broadcast", lambda s, x: x * s.ones, [(6,)], {"mul": 1}, ones=torch.ones(3, 6))
ignores("no-ops neutral_operand", "promotion", lambda s, x: x.long() * 1.0, TOKENS, {"mul": 1})
fires("constant-folding", "table", lambda s, x: x @ s.w.sin().t().exp(), TOKENS, {"sin": 0}, w=rand(6, 6))
declines("constant-folding", "growth", lambda s, x: x + s.w.repeat(400_000), [(1,)], "MiB", w=rand(4))
fires("merge-views merge_permutes", "size one", lambda s, x: x.permute(1, 0, 2).sin(), [(1, 4, 5)], {"permute": 0})
ignores("merge-views merge_slices", "two axes", lambda s, x: x[1:][:, 1:].sin(), TOKENS, {"slice": 2})
fires("view-chains one_permute", "two permutes", lambda s, x: x.transpose(1, 2).reshape(2, 2, 3, 6).transpose(2, 3).flatten(1).sin(), TOKENS, {"permute": 1}, EDGE)
ignores("view-chains one_permute", "cuts across", lambda s, x: x.t().reshape(4, 6).t().flatten().sin(), [(4, 6)], {"permute": 2})

fires("layer-norm layer_norm", "last axis", lambda s, x: normalized(x, -1) * s.w + s.b, TOKENS, {"layer_norm": 1, "mul": 0, "add": 0}, w=rand(6), b=rand(6))
fires("layer-norm layer_norm", "channels", lambda s, x: normalized(x, 1) * s.w, IMAGE, {"layer_norm": 1, "mul": 0}, DYNAMIC, w=rand(4, 1, 1))
ignores("layer-norm layer_norm", "two axes", lambda s, x: normalized(x, -1, 1), TOKENS, {"layer_norm": 0})
ignores("layer-norm layer_norm", "unbiased", lambda s, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), TOKENS, {"var": 1})
fires("rms-norm rms_norm", "rsqrt", lambda s, x: s.w * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()), TOKENS, {"rms_norm": 1, "mul": 0}, w=rand(6))
ignores("rms-norm rms_norm", "another tensor", lambda s, x: x.sin() * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), TOKENS, {"rsqrt": 1})
fires("activations gated", "erf", lambda s, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), TOKENS, {"gelu": 1, "mul": 0})
fires("activations gated", "tanh", lambda s, x: tanh_gelu(x), TOKENS, {"gelu": 1, "tanh": 0})
fires("activations gated", "silu", lambda s, x: x * x.sigmoid(), TOKENS, {"silu": 1})
fires("activations gated", "quotient", lambda s, x: x / (1 + (-x).exp()), TOKENS, {"silu": 1})
fires("activations gated", "hard swish", lambda s, x: x * F.relu6(x + 3) / 6, TOKENS, {"hardswish": 1, "mul": 0})
ignores("activations gated", "other cubic", lambda s, x: tanh_gelu(x, 0.0447), TOKENS, {"tanh": 1})
ignores("activations gated", "other gate", lambda s, x: x * (x * 1.702).sigmoid(), TOKENS, {"sigmoid": 1})
fires("attention attention", "own scale", lambda s, *qkv: attend(*qkv), QKV, {SDPA: 1, "matmul": 0})
fires("attention attention", "bias", lambda s, *qkv: attend(*qkv, mask=s.m.tanh()), QKV, {SDPA: 1, "tanh": 0}, m=rand(2, 5, 5))
fires("attention attention", "given mask", lambda s, q, k, v: attend(q, k, v, mask=q.where(k > -0.5, -math.inf).index_fill(2, torch.tensor(0), -math.inf)), QKV, {SDPA: 1})
fires("attention attention", "causal after a norm", lambda s, x: overwritten(*(f(s.n(x)) for f in (s.q, s.k, s.v)), s.m), TOKENS, {SDPA: 1}, **projections, n=nn.LayerNorm(6), m=torch.ones(6, 6).triu(1).bool())
fires("attention attention", "hidden keys", lambda s, *qkv: overwritten(*qkv, s.m), QKV, {SDPA: 1}, m=torch.arange(5) > 2)
declines("attention attention", "causal on any keys", lambda s, *qkv: overwritten(*qkv, s.m), QKV, "would get through", m=torch.ones(5, 5).triu(1).bool())
declines("attention attention", "finite fill", lambda s, *qkv: overwritten(*qkv, s.m, -1e9), QKV, "still have weight", m=torch.arange(5) > 2)
fires("attention attention", "untransposed keys", lambda s, q, k, v: (q @ k).softmax(-1) @ v, [(2, 5, 5)] * 3, {SDPA: 1})
fires("attention attention", "decomposed", lambda s, *qkv: F.scaled_dot_product_attention(*qkv), QKV, {SDPA: 1}, {"decompose": True})
declines("attention attention", "other axis", lambda s, *qkv: attend(*qkv, axis=-2), QKV, "not over the keys")
declines("attention attention", "soft mask", lambda s, q, k, v: (q @ k.mT).masked_fill(q > 0, -3.0).softmax(-1) @ v, QKV, "still have weight")
fires("grouped-attention repeated_heads", "repeat", lambda s, q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v)), [(2, 4, 5, 3), (2, 2, 5, 3), (2, 2, 5, 3)], {"expand": 0})
ignores("grouped-attention repeated_heads", "tiled", lambda s, q, k: F.scaled_dot_product_attention(q, *[k[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)] * 2), [(2, 4, 5, 3), (2, 2, 5, 3)], {"expand": 1})
fires("expand-bmm expanded_batch", "right", lambda s, x, w: torch.bmm(x, w.expand(2, 6, 3)), [*TOKENS, (6, 3)], {"expand": 0})
fires("expand-bmm expanded_batch", "left", lambda s, x, w: torch.bmm(w.expand(2, 3, 6), x), [*TOKENS, (1, 3, 6)], {"expand": 0})
fires("expand-bmm expanded_batch", "constant", lambda s, x: torch.bmm(x, s.w.expand(len(x), 6, 3)), TOKENS, {"expand": 0, "linear": 1}, w=rand(6, 3))
fires("expand-bmm expanded_batch", "also an output", lambda s, x, w: (torch.bmm(x, e := w.expand(2, 6, 3)), e), [*TOKENS, (6, 3)], {"expand": 1})
declines("expand-bmm expanded_batch", "matrix axis", lambda s, x, w: torch.bmm(x, w.expand(2, 6, 3)), [*TOKENS, (2, 1, 3)], "matrix axis")
fires("expand-elementwise expanded_operand", "operand", lambda s, x, y: x * y.expand_as(x), [*TOKENS, (6,)], {"expand": 0})
ignores("expand-elementwise expanded_operand", "type", lambda s, x, y: x * y.double().expand_as(x), [*TOKENS, ()], {"expand": 1})
fires("linear constant_matrix", "matmul", lambda s, x: x @ s.w + s.b, TOKENS, {"linear": 1, "add": 0}, w=rand(6, 3), b=rand(3))
ignores("linear constant_matrix", "stack", lambda s, x: x @ s.w, TOKENS, {"matmul": 1}, w=rand(2, 6, 3))

fires("batch-norm batch_norm", "convolution", lambda s, x: s.n(s.c(x)), IMAGE, {"mul": 0, "add": 0}, DYNAMIC, c=conv(groups=2), n=norm2d(4))
fires("batch-norm batch_norm", "transposed", lambda s, x: s.n(s.c(x)), IMAGE, {"mul": 0}, c=nn.ConvTranspose2d(4, 6, 3, groups=2), n=norm2d(6))
fires("batch-norm batch_norm", "linear", lambda s, x: s.n(s.c(x)), [(3, 6)], {"mul": 0}, c=linear(6, 5), n=nn.BatchNorm1d(5))
fires("batch-norm batch_norm", "second reader", lambda s, x: (s.n(y := s.c(x)), y), IMAGE, {"convolution": 1, "mul": 1}, c=conv(), n=norm2d(4))
declines("batch-norm batch_norm", "batch statistics", lambda s, x: s.n(s.c(x)), IMAGE, "of the batch", c=conv(), n=norm2d(4, track_running_stats=False))
fires("fold-scales scale_and_shift", "layer scale", lambda s, x: s.c(x).transpose(1, 2) * s.g, TOKENS, {"mul": 0}, c=linear(6, 6), g=rand(6, 1))
fires("fold-scales scale_and_shift", "input", lambda s, x: s.c((x - s.m) / s.d), IMAGE, {"sub": 0, "div": 0}, c=conv(padding=0), m=rand(4, 1, 1), d=rand(4, 1, 1).exp())
fires("fold-scales norm_weights", "norm weights", lambda s, x: s.c(s.n(x)), IMAGE, {"mul": 2}, EDGE, c=conv(kernel=1), n=nn.GroupNorm(2, 4))
fires("fold-scales across_relu", "across relu", lambda s, x: s.c(s.n(x).relu()), IMAGE, {"relu": 0, "mul": 0}, c=conv(kernel=1), n=norm2d(4))
declines("fold-scales scale_and_shift", "zero padding", lambda s, x: s.c(x - s.m), IMAGE, "zero padding", c=conv(), m=rand(4, 1, 1))
ignores("fold-scales scale_and_shift", "other axis", lambda s, x: s.c(x) * s.g, [(2, 4, 4, 4)], {"mul": 1}, c=conv(), g=rand(4))
fires("fold-pads fold_pad", "even", lambda s, x: s.c(F.pad(x, (1, 1, 2, 2))), IMAGE, {"constant_pad_nd": 0}, DYNAMIC, c=conv())
fires("fold-pads fold_pad", "unread end", lambda s, x: s.c(F.pad(x, (1, 0, 1, 0))), IMAGE, {"constant_pad_nd": 0}, c=conv(padding=0, stride=2))
declines("fold-pads fold_pad", "uneven", lambda s, x: s.c(F.pad(x, (0, 1, 0, 1))), IMAGE, "differs", c=conv(padding=0, stride=2))
declines("fold-pads fold_pad", "ones", lambda s, x: s.c(F.pad(x, (1, 1), value=1)), IMAGE, "not zeros", c=conv())
fires("dead-taps dead_taps", "dilated past the image", lambda s, x: s.c(x), [(2, 4, 6, 7)], {"convolution": 1}, c=conv(dilation=6, padding=6))
fires("dead-taps dead_taps", "strided", lambda s, x: s.c(x), [(2, 4, 3, 1)], {"convolution": 1}, c=conv(kernel=9, stride=2, groups=4))
ignores("dead-taps dead_taps", "a tap just reaches", lambda s, x: s.c(x), [(2, 4, 7, 7)], {"convolution": 1}, c=conv(dilation=6, padding=6))
ignores("dead-taps dead_taps", "dead on one side", lambda s, x: s.c(x), [(2, 4, 2, 2)], {"convolution": 1}, c=conv(stride=2))
fires("merge-branches merge_branches", "three", lambda s, x: s.n(x) + s.a(x) + s.b(x) + x, IMAGE, {"convolution": 1, "add": 0}, DYNAMIC, a=conv(dilation=2, padding=2), b=conv(kernel=1, groups=2), n=norm2d(4))
declines("merge-branches merge_branches", "dilations", lambda s, x: s.a(x) + s.b(x), IMAGE, "centre", a=conv(), b=conv(dilation=2, padding=2))
declines("merge-branches merge_branches", "cross", lambda s, x: s.a(x) + s.b(x), IMAGE, "more work", a=nn.Conv2d(4, 4, (1, 5), padding=(0, 2)), b=nn.Conv2d(4, 4, (5, 1), padding=(2, 0)))
fires("merge-linear merge_linear", "linears", lambda s, x: s.b(s.a(x)), TOKENS, {"linear": 1}, a=linear(6, 9), b=linear(9, 4))
fires("merge-linear merge_linear", "1x1 first", lambda s, x: s.b(s.a(x)), IMAGE, {"convolution": 1}, a=conv(4, 8, 1), b=conv(8, 4, padding=0))
declines("merge-linear merge_linear", "bottleneck", lambda s, x: s.b(s.a(x)), TOKENS, "more work", a=linear(6, 1), b=linear(1, 6))
declines("merge-linear merge_linear", "padded bias", lambda s, x: s.b(s.a(x)), IMAGE, "zero padding", a=conv(4, 8, 1), b=conv(8, 4))
fires("cheaper-side before_resize", "resize", lambda s, x: s.c(upsampled(x)), IMAGE, {}, DYNAMIC, c=conv(4, 2, 1))
fires("cheaper-side after_average", "pool", lambda s, x: F.avg_pool2d(s.c(x), 2), IMAGE, {}, c=conv(kernel=1))
fires("cheaper-side after_average", "mean", lambda s, x: s.c(x).mean(1), TOKENS, {}, c=linear(6, 6))
fires("cheaper-side before_cat", "cat", lambda s, x, y: s.c(torch.cat([upsampled(x), y], 1)), [(1, 16, 3, 3), (1, 2, 6, 6)], {"cat": 0}, c=conv(18, 2, 1))
ignores("cheaper-side before_resize", "3x3", lambda s, x: s.c(upsampled(x)), IMAGE, {"upsample_bilinear2d": 1}, c=conv(4, 2))
declines("cheaper-side after_average", "padded pool", lambda s, x: F.avg_pool2d(s.c(x), 3, 2, 1), IMAGE, "bias", c=conv(kernel=1))
ignores("cheaper-side before_cat", "max pool", lambda s, x: F.max_pool2d(s.c(x), 2), IMAGE, {"max_pool2d": 1}, c=conv(kernel=1))
fires("early-activations before_parts", "two layers", lambda s, x: F.silu(torch.cat([s.a(x), s.b(x)], 1)), IMAGE, {"silu": 2}, ACTIVATE_EARLY, a=conv(4, 3), b=conv(4, 5))
declines("early-activations before_parts", "shared", lambda s, x: (y := torch.cat([s.a(x), s.b(x)], 1), y.relu()), IMAGE, "another reader", ACTIVATE_EARLY, a=conv(), b=conv())
ignores("early-activations before_parts", "an input", lambda s, x: torch.cat([s.a(x), x], 1).relu(), IMAGE, {"relu": 1}, ACTIVATE_EARLY, a=conv())
fires("batch-norm batch_norm", "joined layers", lambda s, x: s.n(torch.cat([s.a(x), s.b(x)], 1)), IMAGE, {"mul": 0, "add": 0}, a=conv(4, 3), b=conv(4, 5), n=norm2d(8))
fires("batch-norm batch_norm", "one layer twice", lambda s, x: s.n(torch.cat([s.a(x)] * 2, 1)), IMAGE, {"convolution": 1}, a=conv(), n=norm2d(8))
fires("early-slices slice_earlier", "one token", first_token, TOKENS, {}, {"dynamic": [{1: Dim.AUTO}]}, **projections, out=linear(6, 6), norm=nn.LayerNorm(6))
fires("early-slices slice_earlier", "features", lambda s, x: s.c(x).relu()[..., 1:3].sin(), TOKENS, {"slice": 0}, c=linear(6, 6))
ignores("early-slices slice_earlier", "normalized axis", lambda s, x: x.softmax(1)[:, 0].sin(), TOKENS, {"softmax": 1})
ignores("early-slices slice_earlier", "causal", lambda s, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)[:, :, -1].sin(), QKV, {SDPA: 1})
fires("few-queries few_queries", "class token", class_token, MANY_TOKENS, {"linear": 1}, {"dynamic": [{0: Dim.AUTO, 1: Dim.AUTO}]}, f=linear(16, 48))
fires("few-queries few_queries", "hidden row", lambda s, x, y: cross_attention(s, x, y, y[:, None, None, :, 0] > s.t), QUERIES, {"linear": 1}, **wide, t=torch.tensor([0.0, 9.0]).view(2, 1, 1, 1))
fires("few-queries few_queries", "position bias", lambda s, x, y: cross_attention(s, x, y, s.m), QUERIES, {"linear": 1}, **wide, m=rand(2, 2, 20))
ignores("few-queries few_queries", "many", lambda s, y: cross_attention(s, y, y), MANY_TOKENS, {"linear": 3}, **wide)
declines("few-queries few_queries", "cached keys", lambda s, x, y: (cross_attention(s, x, y), s.k(y)), QUERIES, "another reader", **wide)
fires("permute-weights flattened_input", "flatten", lambda s, x: s.f(s.c(x).relu().flatten(1)), IMAGE, {}, EDGE, c=conv(), f=linear(144, 3))
fires("permute-weights unflattened_output", "unflatten", lambda s, x: s.c(s.f(x).view(-1, 4, 3, 3).relu()), [(2, 5)], {}, EDGE, c=conv(), f=linear(5, 36))
ignores("permute-weights flattened_input", "batch moves", lambda s, x: s.f(x.transpose(0, 1).flatten(1)), TOKENS, {"permute": 1}, f=linear(12, 3))
fires("channel-shuffle", "blocks", shuffle_block, [(2, 12, 4, 4)], {"reshape": 0}, DYNAMIC, a=conv(6, 6), b=conv(6, 6), depthwise=conv(12, 12, groups=12), last=conv(12, 3, 1))
fires("channel-shuffle", "earlier", lambda s, x: s.b(F.channel_shuffle(s.a(x).relu(), 2)), IMAGE, {"reshape": 0}, a=conv(), b=conv(groups=2))
declines("channel-shuffle", "grouped", lambda s, x: s.b(shuffled(s.a(x))), IMAGE, "this order", a=conv(groups=2), b=conv(groups=2))
fires("merge-siblings siblings", "qkv", lambda s, x: s.q(x) * s.k(x).relu() * s.v(x), TOKENS, {"linear": 1}, **projections)
fires("merge-siblings siblings", "heads", lambda s, x: (s.a(x).relu(), s.b(x).relu()), IMAGE, {"convolution": 1}, DYNAMIC, a=conv(4, 3), b=conv(4, 5, bias=False))
ignores("merge-siblings siblings", "padding", lambda s, x: (s.a(x), s.b(x)), IMAGE, {"convolution": 2}, a=conv(), b=conv(padding=0))

fires("rank-four rank_four", "1d", lambda s, x: s.b(s.n(s.a(x).relu())), [(2, 4, 9)], {"contiguous": 2}, DYNAMIC, a=nn.Conv1d(4, 4, 3, dilation=2), n=nn.GroupNorm(2, 4), b=nn.ConvTranspose1d(4, 2, 3, 2, groups=2))
ignores("rank-four rank_four", "an image", lambda s, x: s.a(x), IMAGE, {"reshape": 0}, EDGE, a=conv())
fires("conv-shuffle conv_shuffle", "padded", lambda s, x: s.c(x.sin()), [(2, 3, 15, 18)], {}, c=nn.Conv2d(3, 8, (7, 5), (2, 3), (3, 1)))
fires("conv-shuffle conv_shuffle", "1d", lambda s, x: s.c(x), [(2, 3, 17)], {}, {"dynamic": [{0: Dim.AUTO}]}, c=nn.Conv1d(3, 8, 4, 4))
fires("conv-shuffle conv_shuffle", "3d", lambda s, x: s.c(x), [(1, 2, 5, 6, 7)], {}, c=nn.Conv3d(2, 4, 3, (1, 2, 2), 1))
declines("conv-shuffle conv_shuffle", "1x1", lambda s, x: s.c(x), IMAGE, "1x1", c=conv(kernel=1, stride=2))
declines("conv-shuffle conv_shuffle", "grouped", lambda s, x: s.c(x), IMAGE, "grouped", c=conv(stride=2, groups=2))
declines("conv-shuffle conv_shuffle", "dynamic", lambda s, x: s.c(x), IMAGE, "dynamic", DYNAMIC, c=conv(stride=2))
ignores("conv-shuffle conv_shuffle", "wide", lambda s, x: s.c(x), [(1, 32, 6, 6)], {"convolution": 1}, c=conv(32, stride=2))
fires("subpixel-conv subpixel", "nearest", lambda s, x: s.c(upsampled(x, "nearest")), IMAGE, {"upsample_nearest2d": 0}, DYNAMIC, c=conv())
fires("subpixel-conv subpixel", "by three", lambda s, x: s.c(upsampled(x, "nearest", 3)), IMAGE, {}, c=conv(kernel=5, padding=1))
fires("subpixel-conv subpixel", "transposed", lambda s, x: s.c(x), IMAGE, {}, c=nn.ConvTranspose2d(4, 3, (3, 4), (2, 3), 1, (1, 0)))
declines("subpixel-conv subpixel", "fraction", lambda s, x: s.c(upsampled(x, "nearest", 1.5)), IMAGE, "whole number", c=conv())
ignores("subpixel-conv subpixel", "bilinear", lambda s, x: s.c(upsampled(x)), IMAGE, {"upsample_bilinear2d": 1}, c=conv())
fires("winograd winograd", "cropped", lambda s, x: s.c(x).relu(), [(2, 3, 9, 11)], {"matmul": 2}, DYNAMIC, c=conv(3, 5))
fires("winograd winograd", "whole tiles", lambda s, x: s.c(x), [(1, 64, 10, 14)], {"matmul": 2}, c=conv(64, 64, padding=(0, 2), bias=False))
fires("winograd winograd", "wide rows", lambda s, x: s.c(x).tanh(), [(2, 4, 3, 67)], {"index_select": 1}, c=conv(dilation=2, padding=3))
fires("winograd winograd", "dilated groups", lambda s, x: s.c(x), [(2, 4, 9, 13)], {"matmul": 2}, c=conv(dilation=(2, 3), groups=2))
fires("winograd winograd", "strided height", lambda s, x: s.c(x), IMAGE, {"matmul": 2}, c=conv(kernel=5, stride=(2, 1)))
fires("winograd winograd", "1d", lambda s, x: s.c(x), [(2, 4, 80)], {"matmul": 2}, EDGE, c=nn.Conv1d(4, 3, 7))
fires("winograd winograd", "3d", lambda s, x: s.c(x), [(1, 4, 3, 4, 5)], {"matmul": 2}, c=nn.Conv3d(4, 3, (3, 3, 2), padding=1))
ignores("winograd winograd", "strided width", lambda s, x: s.c(x), IMAGE, {"convolution": 1}, c=conv(stride=(1, 2)))
declines("winograd winograd", "dynamic width", lambda s, x: s.c(x), IMAGE, "dynamic", {"dynamic": [{3: Dim.AUTO}]}, c=conv())

fires("spell-out group_norm", "group norm", lambda s, x: s.n(x), IMAGE, {"group_norm": 0}, EDGE | DYNAMIC, n=nn.GroupNorm(2, 4))
fires("spell-out prelu", "prelu", lambda s, x: s.n(x), IMAGE, {"prelu": 0}, EDGE, n=nn.PReLU(4))
fires("spell-out pixel_shuffle", "pixels", lambda s, x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 3), IMAGE, {"pixel_shuffle": 0}, EDGE)
declines("spell-out group_norm", "half", lambda s, x: F.group_norm(x.bfloat16(), 2), IMAGE, "half", EDGE)
fires("split-heads split_heads", "separate", lambda s, x: F.scaled_dot_product_attention(*(heads(f(x)) for f in (s.q, s.k, s.v)), s.m), TOKENS, {SDPA: 0}, EDGE | {"dynamic": [{0: Dim.AUTO}]}, **projections, m=rand(2, 6, 6))
fires("split-heads split_heads", "fused", lambda s, x: attend(*s.f(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)), TOKENS, {SDPA: 0}, EDGE, f=linear(6, 12))
fires("split-heads split_heads", "given mask", lambda s, x: F.scaled_dot_product_attention(*(heads(f(x)) for f in (s.q, s.k, s.v)), x[:, None] > 1), TOKENS, {SDPA: 0}, EDGE, **projections)
fires("split-heads split_heads", "causal", lambda s, x: F.scaled_dot_product_attention(*(heads(f(s.n(x))) for f in (s.q, s.k, s.v)), is_causal=True), TOKENS, {SDPA: 0, "masked_fill": 0}, EDGE, **projections, n=nn.LayerNorm(6))
fires("split-heads split_heads", "causal, any keys", lambda s, k, q, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), [(2, 2, 5, 3), (2, 2, 4, 3), (2, 2, 5, 3)], {SDPA: 0, "masked_fill": 1}, EDGE)
fires("split-heads split_heads", "grouped", lambda s, q, k: F.scaled_dot_product_attention(q, k, k * 2, s.m, enable_gqa=True), [(2, 4, 5, 3), (2, 2, 6, 3)], {SDPA: 0}, EDGE, m=rand(4, 5, 6))
fires("split-heads split_heads", "features first", lambda s, x: attend(*(heads(f(x)) for f in (s.q, s.k, s.v))), [(1, 16, 6)], {"bmm": 4, "linear": 1}, EXECUTORCH, **projections)
fires("split-heads split_heads", "half", lambda s, x: F.scaled_dot_product_attention(*[heads(x.half())] * 3).float() * 1e-2, TOKENS, {SDPA: 0}, EDGE | {"tolerance": 5e-3})
declines("split-heads split_heads", "dynamic and causal", lambda s, x: F.scaled_dot_product_attention(x, x, x, is_causal=True), IMAGE, "causal mask", EDGE | DYNAMIC)
fires("split-heads heads_for_others", "rotated", lambda s, x: heads(s.q(x)).cumsum(2), [(1, 5, 6)], {"permute": 0}, EDGE, **projections)
ignores("split-heads heads_for_others", "read as rows too", lambda s, x: (heads(y := s.q(x)).sin(), y.cos()), [(1, 5, 6)], {"linear": 1, "matmul": 0}, EDGE, **projections)
fires("read-in-place strided_features", "heads", lambda s, x: s.f(F.hardswish(x.transpose(1, 2).flatten(2))), [(2, 3, 5, 8)], {"convolution": 1}, EDGE | DYNAMIC, f=linear(24, 4))
fires("read-in-place strided_features", "patches", lambda s, x: s.f(s.n(x.view(2, 2, 2, 3, 2, 4).permute(0, 1, 3, 4, 2, 5).flatten(3))), [(2, 4, 6, 4)], {"convolution": 1}, EDGE, f=linear(16, 4), n=nn.LayerNorm(16))
declines("read-in-place strided_features", "short runs", lambda s, x: s.f(x.transpose(1, 2).flatten(2)), [(2, 3, 5, 2)], "too short", EDGE, f=linear(6, 4))
ignores("read-in-place strided_features", "rows reordered", lambda s, x: s.f(x.permute(2, 0, 1, 3).flatten(2)), [(2, 3, 5, 8)], {"convolution": 0}, EDGE, f=linear(24, 4))
fires("spell-out group_norm", "a long mean", lambda s, x: s.n(x + 30), [(1, 4, 5000)], {"abs": 1}, EDGE, n=nn.GroupNorm(2, 4))
fires("spell-out padded_pool", "counted", lambda s, x: F.avg_pool2d(x, 3, 2, (1, 0)), IMAGE, {"constant_pad_nd": 1}, EXECUTORCH)
ignores("spell-out padded_pool", "not counted", lambda s, x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGE, {"constant_pad_nd": 0}, EXECUTORCH)
fires("delegable row_norm", "both", lambda s, x: s.n(x) + s.r(x), IMAGE, {"rsqrt": 2}, EXECUTORCH, n=nn.LayerNorm([6, 6]), r=nn.RMSNorm(6))
declines("delegable row_norm", "double", lambda s, x: F.layer_norm(x.double(), [6]), IMAGE, "float32", EXECUTORCH)
fires("delegable select", "last", lambda s, x: x[:, -1].sin(), IMAGE, {"select": 0}, EXECUTORCH)
ignores("delegable select", "dynamic", lambda s, x: x[:, :, -1].sin(), IMAGE, {"select": 1}, EXECUTORCH | DYNAMIC)
fires("delegable roll", "two axes", lambda s, x: x.roll((-2, 7, 4), (2, 3, 1)), IMAGE, {"cat": 2}, EXECUTORCH)
ignores("delegable roll", "flat", lambda s, x: x.roll(3), IMAGE, {"roll": 1}, EXECUTORCH)
fires("delegable expand", "floats", lambda s, x: x[:, :1].expand(3, -1, 5, -1, -1).cumsum(2), IMAGE, {"expand": 0}, EXECUTORCH)
ignores("delegable expand", "integers", lambda s, x: x[:, :1].long().expand(-1, 5, -1, -1).cumsum(1), IMAGE, {"expand": 1}, EXECUTORCH)

FUSED = {"portable": False}
fires("conv-kernel conv_kernel", "residual", lambda s, x: s.a((s.b(y := F.silu(s.a(x))) + y).relu()), IMAGE, {"_convolution_pointwise": 3, "relu": 1, "silu": 0}, FUSED | DYNAMIC, a=conv(), b=conv())
fires("conv-kernel conv_kernel", "broadcast add", lambda s, x: s.a(x) + x[:1], IMAGE, {"add": 1}, FUSED, a=conv())
ignores("conv-kernel conv_kernel", "float64", lambda s, x: s.a(x.double()), IMAGE, {"convolution": 1}, FUSED, a=conv().double())
fires("linear-kernel linear_kernel", "residual", lambda s, x: s.k(F.gelu(s.q(x), approximate="tanh")) + x, TOKENS, {"_linear_pointwise": 2, "gelu": 0, "add": 0}, FUSED, **projections)
ignores("linear-kernel linear_kernel", "given weight", lambda s, x, w: F.linear(x, w), [*TOKENS, (3, 6)], {"linear": 1}, FUSED)
fires("in-place", "chain", lambda s, x: (x.sin() * x).relu(), TOKENS, {"mul_": 1, "relu_": 1, "sin_": 0})
ignores("in-place", "read later", lambda s, x: torch.cat([(y := x.sin()).relu(), y.t()]), [(4, 4)], {"relu": 1})
ignores("in-place", "own transpose", lambda s, x: (y := x.sin()) + y.t(), [(4, 4)], {"add": 1})
fires("dense-blocks", "growing", dense_block, IMAGE, {"cat": 0}, DYNAMIC, a=conv(4, 2), b=conv(6, 2), c=conv(8, 2))
ignores("dense-blocks", "reordered", lambda s, x, y: [torch.cat(p, 1).sin() for p in ([x, y], [x, x, y], [x, y, x])], IMAGE * 2, {"cat": 3})

fires("no-ops same_shape", "repeat", lambda s, x: x.sin().repeat(1, 1, 1).cos(), TOKENS, {"repeat": 0})
ignores("no-ops same_shape", "new axis", lambda s, x: x.sin().repeat(1, 1, 1, 1).cos(), TOKENS, {"repeat": 1})
fires("no-ops no_padding", "none", lambda s, x: F.pad(x.sin(), (0, 0)).cos(), TOKENS, {"constant_pad_nd": 0})
ignores("no-ops no_padding", "shift", lambda s, x: F.pad(x.sin(), (1, -1)).cos(), TOKENS, {"constant_pad_nd": 1})
fires("no-ops same_size", "by one", lambda s, x: upsampled(x, factor=1).sin(), IMAGE, {"upsample_bilinear2d": 0})
ignores("no-ops same_size", "rounded down", lambda s, x: upsampled(x, factor=1.1).sin(), IMAGE, {"upsample_bilinear2d": 1})
fires("no-ops single_part", "empty part", lambda s, x: torch.cat([x.sin(), x[:0]]).cos(), TOKENS, {"cat": 0})
ignores("no-ops single_part", "wider empty part", lambda s, x: torch.cat([x.sin(), x[:0].double()]).cos(), TOKENS, {"cat": 1})
fires("no-ops idempotent", "twice", lambda s, x: x.relu().relu(), TOKENS, {"relu": 1})
ignores("no-ops idempotent", "two kinds", lambda s, x: x.neg().abs().relu(), TOKENS, {"relu": 1})
fires("no-ops nothing_masked", "clear", lambda s, x: x.sin().masked_fill(s.m, 1), TOKENS, {"masked_fill": 0}, m=torch.arange(6) < 0)
ignores("no-ops nothing_masked", "one", lambda s, x: x.sin().masked_fill(s.m, 1), TOKENS, {"masked_fill": 1}, m=torch.arange(6) < 1)
declines("no-ops neutral_operand", "sign of zero", lambda s, x: (x + 0).reciprocal(), TOKENS, "sign of a zero")
ignores("merge-views merge_permutes", "moves data", lambda s, x: x.mT.flatten().sin(), TOKENS, {"permute": 1})
fires("merge-views merge_reshapes", "twice", lambda s, x: x.flatten().view(9, 8).sin(), TOKENS, {"reshape": 1})
ignores("merge-views merge_reshapes", "apart", lambda s, x: x.flatten().cumsum(0).view(9, 8).sin(), TOKENS, {"reshape": 2})
fires("merge-views merge_slices", "one axis", lambda s, x: x[:, 1:][:, ::2].sin(), TOKENS, {"slice": 1})
fires("attention constant_mask", "hides nothing", lambda s, *qkv: F.scaled_dot_product_attention(*qkv, s.m), [(1, 2, 16, 4)] * 3, {SDPA: 1}, m=torch.ones(16, 16).bool())
ignores("attention constant_mask", "blind row", lambda s, *qkv: F.scaled_dot_product_attention(*qkv, s.m), QKV, {SDPA: 1}, m=torch.ones(5, 5).tril(-1).bool())
fires("expand-bmm unflatten_batches", "decomposed", lambda s, q, k: q @ k, QKV[:2], {"reshape": 0}, {"decompose": True})
ignores("expand-bmm unflatten_batches", "other batches", lambda s, a, b: a.flatten(0, 1) @ b.flatten(0, 1), [(2, 3, 4, 4), (3, 2, 4, 4)], {"reshape": 2})
fires("linear unflatten_rows", "decomposed", lambda s, x: s.q(x).sin(), TOKENS, {"reshape": 0}, {"decompose": True}, **projections)
ignores("linear unflatten_rows", "other rows", lambda s, x: s.q(x.reshape(-1, 6)).view(3, 24).sin(), [(2, 3, 12)], {"reshape": 2}, **projections)
declines("fold-scales across_relu", "padded", lambda s, x: s.c(s.n(x).relu()), IMAGE, "zero padding", c=conv(), n=norm2d(4))
ignores("fold-scales norm_weights", "other reader", lambda s, x: s.q(y := s.n(x)) * y, TOKENS, {"layer_norm": 1}, **projections, n=nn.LayerNorm(6))
declines("fold-scales scale_and_shift", "far centre", lambda s, x: s.q(x - 5000), TOKENS, "cancel digits", **projections)
declines("fold-scales scale_and_shift", "before a floor", lambda s, x: (x * 0.1 * 10).floor(), TOKENS, "aten.floor just ahead")
declines("fold-scales scale_and_shift", "before a pole", lambda s, x: (x + 1 + 1e-3).log(), TOKENS, "aten.log just ahead")
declines("fold-scales scale_and_shift", "tied", lambda s, x: F.linear(x, s.w) * 2 + F.embedding(x.argmax(-1), s.w).sum(), TOKENS, "stored twice", w=rand(3000, 6))
declines("activations gated", "before a cast", lambda s, x: (x * F.relu6(x + 3) / 6).long(), TOKENS, "just ahead")
declines("winograd winograd", "counting", lambda s, x: s.c(x) == 3, IMAGE, "aten.eq just ahead", c=conv())
ignores("permute-weights unflattened_output", "no image", lambda s, x: s.f(x).view(-1, 4, 3, 3).sin(), [(2, 5)], {"permute": 0}, EDGE, f=linear(5, 36))
ignores("cheaper-side before_cat", "nothing to gain", lambda s, x, y: s.c(torch.cat([x, y], 1)), IMAGE * 2, {"cat": 1}, c=conv(8, 2, 1))
fires("spell-out batch_statistics", "no running ones", lambda s, x: s.n(x), IMAGE, {"rsqrt": 1}, EDGE, n=norm2d(4, track_running_stats=False))
declines("spell-out batch_statistics", "half", lambda s, x: F.batch_norm(x.bfloat16(), None, None, training=True), IMAGE, "half", EDGE)
fires("spell-out global_pool", "to one pixel", lambda s, x: F.adaptive_avg_pool2d(x, 1), IMAGE, {"mean": 1}, EDGE)
ignores("spell-out global_pool", "to a row", lambda s, x: F.adaptive_avg_pool2d(x, (1, 2)), IMAGE, {"adaptive_avg_pool2d": 1}, EDGE)
ignores("spell-out pixel_shuffle", "no batch", lambda s, x: F.pixel_shuffle(x[0], 2), IMAGE, {"pixel_shuffle": 1}, EDGE)
ignores("spell-out prelu", "rows", lambda s, x: s.n(x), [(2, 4)], {"prelu": 1}, EDGE, n=nn.PReLU(4))
# fmt: on
