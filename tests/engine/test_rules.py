"""Each rule fires on its pattern and leaves a lookalike alone. `Optimized` checks the outputs."""

# ruff: noqa: E501  (a case reads best on one line)

import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from graphlathe.catalog.rules import RULES
from tests.engine.harness import Net, Optimized, conv, image

CASES = []
rand = torch.randn


@dataclass
class Case:
    rule: str
    name: str
    function: object
    shapes: list
    parts: dict
    options: dict = field(default_factory=dict)
    # Operator counts in the result if the rule must fire; part of the reason, or "", if it must not.
    expect: object = None


def fires(rule, name, function, shapes, leaves, options=None, **parts):
    CASES.append(Case(rule, name, function, shapes, parts, options or {}, leaves))


def declines(rule, name, function, shapes, reason="", options=None, **parts):
    CASES.append(Case(rule, name, function, shapes, parts, options or {}, reason))


def attend(q, k, v, scale=0.3, axis=-1, mask=None):
    scores = q @ k.transpose(-1, -2) * scale
    return (scores if mask is None else scores + mask).softmax(axis) @ v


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
EDGE, DYNAMIC = {"target": "edge"}, {"dynamic": [{0: Dim("batch"), 2: Dim.AUTO}]}
SDPA = "scaled_dot_product_attention"
linear, norm2d = nn.Linear, nn.BatchNorm2d
projections = {name: linear(6, 6) for name in "qkv"}
wide = {name: linear(16, 16) for name in "qkv"}

# fmt: off
fires("dead-code", "unread", lambda s, x: [x.sin() + s.w, x.cos()][1], TOKENS, {"sin": 0}, w=rand(6))
declines("dead-code", "write", lambda s, x: [x.sin_(), x.cos()][1], TOKENS)
fires("common-subexpressions", "twice", lambda s, x: x.sin() * x.sin(), TOKENS, {"sin": 1})
declines("common-subexpressions", "types", lambda s, x: (x.gt(0) + 1, (x > 0.5) + 1.0), TOKENS)
fires("no-ops", "neutral", lambda s, x: F.pad((x.sin() * 1 + 0) / 1, (0, 0)), TOKENS, {"mul": 0, "add": 0, "div": 0})
declines("no-ops", "broadcast", lambda s, x: x * s.ones, [(6,)], ones=torch.ones(3, 6))
declines("no-ops", "promotion", lambda s, x: x.long() * 1.0, TOKENS)
fires("constant-folding", "table", lambda s, x: x @ s.w.sin().t().exp(), TOKENS, {"sin": 0}, w=rand(6, 6))
declines("constant-folding", "growth", lambda s, x: x + s.w.repeat(400_000), [(1,)], "MiB", w=rand(4))
fires("merge-views", "size one", lambda s, x: x.permute(1, 0, 2).sin(), [(1, 4, 5)], {"permute": 0})
declines("merge-views", "two axes", lambda s, x: x[1:][:, 1:].sin(), TOKENS)
fires("view-chains", "two permutes", lambda s, x: x.transpose(1, 2).reshape(2, 2, 3, 6).transpose(2, 3).flatten(1).sin(), TOKENS, {"permute": 1}, EDGE)
declines("view-chains", "cuts across", lambda s, x: x.t().reshape(4, 6).t().flatten().sin(), [(4, 6)])

fires("layer-norm", "last axis", lambda s, x: normalized(x, -1) * s.w + s.b, TOKENS, {"layer_norm": 1, "mul": 0, "add": 0}, w=rand(6), b=rand(6))
fires("layer-norm", "channels", lambda s, x: normalized(x, 1) * s.w, IMAGE, {"layer_norm": 1, "mul": 0}, DYNAMIC, w=rand(4, 1, 1))
declines("layer-norm", "two axes", lambda s, x: normalized(x, -1, 1), TOKENS)
declines("layer-norm", "unbiased", lambda s, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), TOKENS)
fires("rms-norm", "rsqrt", lambda s, x: s.w * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()), TOKENS, {"rms_norm": 1, "mul": 0}, w=rand(6))
declines("rms-norm", "another tensor", lambda s, x: x.sin() * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), TOKENS)
fires("activations", "erf", lambda s, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), TOKENS, {"gelu": 1, "mul": 0})
fires("activations", "tanh", lambda s, x: tanh_gelu(x), TOKENS, {"gelu": 1, "tanh": 0})
fires("activations", "silu", lambda s, x: x * x.sigmoid(), TOKENS, {"silu": 1})
fires("activations", "quotient", lambda s, x: x / (1 + (-x).exp()), TOKENS, {"silu": 1})
fires("activations", "hard swish", lambda s, x: x * F.relu6(x + 3) / 6, TOKENS, {"hardswish": 1, "mul": 0})
declines("activations", "other cubic", lambda s, x: tanh_gelu(x, 0.0447), TOKENS)
declines("activations", "other gate", lambda s, x: x * (x * 1.702).sigmoid(), TOKENS)
fires("attention", "own scale", lambda s, *qkv: attend(*qkv), QKV, {SDPA: 1, "matmul": 0})
fires("attention", "bias", lambda s, *qkv: attend(*qkv, mask=s.m.tanh()), QKV, {SDPA: 1, "tanh": 0}, m=rand(2, 5, 5))
fires("attention", "given mask", lambda s, q, k, v: attend(q, k, v, mask=q.where(k > -0.5, -math.inf).index_fill(2, torch.tensor(0), -math.inf)), QKV, {SDPA: 1})
fires("attention", "causal", lambda s, q, k, v: (q @ k.mT).masked_fill(s.m, -math.inf).softmax(-1) @ v, QKV, {SDPA: 1}, m=torch.ones(5, 5).triu(1).bool())
fires("attention", "untransposed keys", lambda s, q, k, v: (q @ k).softmax(-1) @ v, [(2, 5, 5)] * 3, {SDPA: 1})
fires("attention", "decomposed", lambda s, *qkv: F.scaled_dot_product_attention(*qkv), QKV, {SDPA: 1}, {"decompose": True})
declines("attention", "other axis", lambda s, *qkv: attend(*qkv, axis=-2), QKV, "not over the keys")
declines("attention", "soft mask", lambda s, q, k, v: (q @ k.mT).masked_fill(q > 0, -3.0).softmax(-1) @ v, QKV, "still have weight")
fires("grouped-attention", "repeat", lambda s, q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v)), [(2, 4, 5, 3), (2, 2, 5, 3), (2, 2, 5, 3)], {"expand": 0})
declines("grouped-attention", "tiled", lambda s, q, k: F.scaled_dot_product_attention(q, *[k[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)] * 2), [(2, 4, 5, 3), (2, 2, 5, 3)])
fires("expand-bmm", "right", lambda s, x, w: torch.bmm(x, w.expand(2, 6, 3)), [*TOKENS, (6, 3)], {"expand": 0})
fires("expand-bmm", "left", lambda s, x, w: torch.bmm(w.expand(2, 3, 6), x), [*TOKENS, (1, 3, 6)], {"expand": 0})
fires("expand-bmm", "constant", lambda s, x: torch.bmm(x, s.w.expand(len(x), 6, 3)), TOKENS, {"expand": 0, "linear": 1}, w=rand(6, 3))
fires("expand-bmm", "also an output", lambda s, x, w: (torch.bmm(x, e := w.expand(2, 6, 3)), e), [*TOKENS, (6, 3)], {"expand": 1})
declines("expand-bmm", "matrix axis", lambda s, x, w: torch.bmm(x, w.expand(2, 6, 3)), [*TOKENS, (2, 1, 3)], "matrix axis")
fires("expand-elementwise", "operand", lambda s, x, y: x * y.expand_as(x), [*TOKENS, (6,)], {"expand": 0})
declines("expand-elementwise", "type", lambda s, x, y: x * y.double().expand_as(x), [*TOKENS, ()])
fires("linear", "matmul", lambda s, x: x @ s.w + s.b, TOKENS, {"linear": 1, "add": 0}, w=rand(6, 3), b=rand(3))
declines("linear", "stack", lambda s, x: x @ s.w, TOKENS, w=rand(2, 6, 3))

fires("batch-norm", "convolution", lambda s, x: s.n(s.c(x)), IMAGE, {"mul": 0, "add": 0}, DYNAMIC, c=conv(groups=2), n=norm2d(4))
fires("batch-norm", "transposed", lambda s, x: s.n(s.c(x)), IMAGE, {"mul": 0}, c=nn.ConvTranspose2d(4, 6, 3, groups=2), n=norm2d(6))
fires("batch-norm", "linear", lambda s, x: s.n(s.c(x)), [(3, 6)], {"mul": 0}, c=linear(6, 5), n=nn.BatchNorm1d(5))
fires("batch-norm", "second reader", lambda s, x: (s.n(y := s.c(x)), y), IMAGE, {"convolution": 1, "mul": 1}, c=conv(), n=norm2d(4))
declines("batch-norm", "batch statistics", lambda s, x: s.n(s.c(x)), IMAGE, "of the batch", c=conv(), n=norm2d(4, track_running_stats=False))
fires("fold-scales", "layer scale", lambda s, x: s.c(x).transpose(1, 2) * s.g, TOKENS, {"mul": 0}, c=linear(6, 6), g=rand(6, 1))
fires("fold-scales", "input", lambda s, x: s.c((x - s.m) / s.d), IMAGE, {"sub": 0, "div": 0}, c=conv(padding=0), m=rand(4, 1, 1), d=rand(4, 1, 1).exp())
fires("fold-scales", "norm weights", lambda s, x: s.c(s.n(x)), IMAGE, {"mul": 2}, EDGE, c=conv(kernel=1), n=nn.GroupNorm(2, 4))
fires("fold-scales", "across relu", lambda s, x: s.c(s.n(x).relu()), IMAGE, {"relu": 0, "mul": 0}, c=conv(kernel=1), n=norm2d(4))
declines("fold-scales", "zero padding", lambda s, x: s.c(x - s.m), IMAGE, "zero padding", c=conv(), m=rand(4, 1, 1))
declines("fold-scales", "other axis", lambda s, x: s.c(x) * s.g, [(2, 4, 4, 4)], c=conv(), g=rand(4))
fires("fold-pads", "even", lambda s, x: s.c(F.pad(x, (1, 1, 2, 2))), IMAGE, {"constant_pad_nd": 0}, DYNAMIC, c=conv())
fires("fold-pads", "unread end", lambda s, x: s.c(F.pad(x, (1, 0, 1, 0))), IMAGE, {"constant_pad_nd": 0}, c=conv(padding=0, stride=2))
declines("fold-pads", "uneven", lambda s, x: s.c(F.pad(x, (0, 1, 0, 1))), IMAGE, "differs", c=conv(padding=0, stride=2))
declines("fold-pads", "ones", lambda s, x: s.c(F.pad(x, (1, 1), value=1)), IMAGE, "not zeros", c=conv())
fires("dead-taps", "dilated past the image", lambda s, x: s.c(x), [(2, 4, 6, 7)], {"convolution": 1}, c=conv(dilation=6, padding=6))
fires("dead-taps", "strided", lambda s, x: s.c(x), [(2, 4, 3, 1)], {"convolution": 1}, c=conv(kernel=9, stride=2, groups=4))
declines("dead-taps", "a tap just reaches", lambda s, x: s.c(x), [(2, 4, 7, 7)], c=conv(dilation=6, padding=6))
declines("dead-taps", "dead on one side", lambda s, x: s.c(x), [(2, 4, 2, 2)], c=conv(stride=2))
fires("merge-branches", "three", lambda s, x: s.n(x) + s.a(x) + s.b(x) + x, IMAGE, {"convolution": 1, "add": 0}, DYNAMIC, a=conv(dilation=2, padding=2), b=conv(kernel=1, groups=2), n=norm2d(4))
declines("merge-branches", "dilations", lambda s, x: s.a(x) + s.b(x), IMAGE, "centre", a=conv(), b=conv(dilation=2, padding=2))
declines("merge-branches", "cross", lambda s, x: s.a(x) + s.b(x), IMAGE, "more work", a=nn.Conv2d(4, 4, (1, 5), padding=(0, 2)), b=nn.Conv2d(4, 4, (5, 1), padding=(2, 0)))
fires("merge-linear", "linears", lambda s, x: s.b(s.a(x)), TOKENS, {"linear": 1}, a=linear(6, 9), b=linear(9, 4))
fires("merge-linear", "1x1 first", lambda s, x: s.b(s.a(x)), IMAGE, {"convolution": 1}, a=conv(4, 8, 1), b=conv(8, 4, padding=0))
declines("merge-linear", "bottleneck", lambda s, x: s.b(s.a(x)), TOKENS, "more work", a=linear(6, 1), b=linear(1, 6))
declines("merge-linear", "padded bias", lambda s, x: s.b(s.a(x)), IMAGE, "zero padding", a=conv(4, 8, 1), b=conv(8, 4))
fires("cheaper-side", "resize", lambda s, x: s.c(upsampled(x)), IMAGE, {}, DYNAMIC, c=conv(4, 2, 1))
fires("cheaper-side", "pool", lambda s, x: F.avg_pool2d(s.c(x), 2), IMAGE, {}, c=conv(kernel=1))
fires("cheaper-side", "mean", lambda s, x: s.c(x).mean(1), TOKENS, {}, c=linear(6, 6))
fires("cheaper-side", "cat", lambda s, x, y: s.c(torch.cat([upsampled(x), y], 1)), [(1, 16, 3, 3), (1, 2, 6, 6)], {"cat": 0}, c=conv(18, 2, 1))
declines("cheaper-side", "3x3", lambda s, x: s.c(upsampled(x)), IMAGE, c=conv(4, 2))
declines("cheaper-side", "padded pool", lambda s, x: F.avg_pool2d(s.c(x), 3, 2, 1), IMAGE, "bias", c=conv(kernel=1))
declines("cheaper-side", "max pool", lambda s, x: F.max_pool2d(s.c(x), 2), IMAGE, c=conv(kernel=1))
fires("early-slices", "one token", first_token, TOKENS, {}, {"dynamic": [{1: Dim.AUTO}]}, **projections, out=linear(6, 6), norm=nn.LayerNorm(6))
fires("early-slices", "features", lambda s, x: s.c(x).relu()[..., 1:3].sin(), TOKENS, {"slice": 0}, c=linear(6, 6))
declines("early-slices", "normalized axis", lambda s, x: x.softmax(1)[:, 0].sin(), TOKENS)
declines("early-slices", "causal", lambda s, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)[:, :, -1].sin(), QKV)
fires("few-queries", "class token", class_token, MANY_TOKENS, {"linear": 1}, {"dynamic": [{0: Dim.AUTO, 1: Dim.AUTO}]}, f=linear(16, 48))
fires("few-queries", "hidden row", lambda s, x, y: cross_attention(s, x, y, y[:, None, None, :, 0] > s.t), QUERIES, {"linear": 1}, **wide, t=torch.tensor([0.0, 9.0]).view(2, 1, 1, 1))
fires("few-queries", "position bias", lambda s, x, y: cross_attention(s, x, y, s.m), QUERIES, {"linear": 1}, **wide, m=rand(2, 2, 20))
declines("few-queries", "many", lambda s, y: cross_attention(s, y, y), MANY_TOKENS, **wide)
declines("few-queries", "cached keys", lambda s, x, y: (cross_attention(s, x, y), s.k(y)), QUERIES, "another reader", **wide)
fires("permute-weights", "flatten", lambda s, x: s.f(s.c(x).relu().flatten(1)), IMAGE, {}, EDGE, c=conv(), f=linear(144, 3))
fires("permute-weights", "unflatten", lambda s, x: s.c(s.f(x).view(-1, 4, 3, 3).relu()), [(2, 5)], {}, EDGE, c=conv(), f=linear(5, 36))
declines("permute-weights", "batch moves", lambda s, x: s.f(x.transpose(0, 1).flatten(1)), TOKENS, f=linear(12, 3))
fires("channel-shuffle", "blocks", shuffle_block, [(2, 12, 4, 4)], {"reshape": 0}, DYNAMIC, a=conv(6, 6), b=conv(6, 6), depthwise=conv(12, 12, groups=12), last=conv(12, 3, 1))
fires("channel-shuffle", "earlier", lambda s, x: s.b(F.channel_shuffle(s.a(x).relu(), 2)), IMAGE, {"reshape": 0}, a=conv(), b=conv(groups=2))
declines("channel-shuffle", "grouped", lambda s, x: s.b(shuffled(s.a(x))), IMAGE, "this order", a=conv(groups=2), b=conv(groups=2))
fires("merge-siblings", "qkv", lambda s, x: s.q(x) * s.k(x).relu() * s.v(x), TOKENS, {"linear": 1}, **projections)
fires("merge-siblings", "heads", lambda s, x: (s.a(x).relu(), s.b(x).relu()), IMAGE, {"convolution": 1}, DYNAMIC, a=conv(4, 3), b=conv(4, 5, bias=False))
declines("merge-siblings", "padding", lambda s, x: (s.a(x), s.b(x)), IMAGE, a=conv(), b=conv(padding=0))

fires("rank-four", "1d", lambda s, x: s.b(s.n(s.a(x).relu())), [(2, 4, 9)], {"contiguous": 2}, DYNAMIC, a=nn.Conv1d(4, 4, 3, dilation=2), n=nn.GroupNorm(2, 4), b=nn.ConvTranspose1d(4, 2, 3, 2, groups=2))
declines("rank-four", "converter", lambda s, x: s.a(x), [(2, 4, 9)], "", EDGE, a=nn.Conv1d(4, 4, 3))
fires("conv-shuffle", "padded", lambda s, x: s.c(x.sin()), [(2, 3, 15, 18)], {}, c=nn.Conv2d(3, 8, (7, 5), (2, 3), (3, 1)))
fires("conv-shuffle", "1d", lambda s, x: s.c(x), [(2, 3, 17)], {}, {"dynamic": [{0: Dim.AUTO}]}, c=nn.Conv1d(3, 8, 4, 4))
fires("conv-shuffle", "3d", lambda s, x: s.c(x), [(1, 2, 5, 6, 7)], {}, c=nn.Conv3d(2, 4, 3, (1, 2, 2), 1))
declines("conv-shuffle", "1x1", lambda s, x: s.c(x), IMAGE, "1x1", c=conv(kernel=1, stride=2))
declines("conv-shuffle", "grouped", lambda s, x: s.c(x), IMAGE, "grouped", c=conv(stride=2, groups=2))
declines("conv-shuffle", "dynamic", lambda s, x: s.c(x), IMAGE, "dynamic", DYNAMIC, c=conv(stride=2))
declines("conv-shuffle", "wide", lambda s, x: s.c(x), [(1, 32, 6, 6)], c=conv(32, stride=2))
fires("subpixel-conv", "nearest", lambda s, x: s.c(upsampled(x, "nearest")), IMAGE, {"upsample_nearest2d": 0}, DYNAMIC, c=conv())
fires("subpixel-conv", "by three", lambda s, x: s.c(upsampled(x, "nearest", 3)), IMAGE, {}, c=conv(kernel=5, padding=1))
fires("subpixel-conv", "transposed", lambda s, x: s.c(x), IMAGE, {}, c=nn.ConvTranspose2d(4, 3, (3, 4), (2, 3), 1, (1, 0)))
declines("subpixel-conv", "fraction", lambda s, x: s.c(upsampled(x, "nearest", 1.5)), IMAGE, "whole number", c=conv())
declines("subpixel-conv", "bilinear", lambda s, x: s.c(upsampled(x)), IMAGE, c=conv())
fires("winograd", "cropped", lambda s, x: s.c(x).relu(), [(2, 3, 9, 11)], {"matmul": 2}, DYNAMIC, c=conv(3, 5))
fires("winograd", "whole tiles", lambda s, x: s.c(x), [(1, 64, 10, 14)], {"matmul": 2}, c=conv(64, 64, padding=(0, 2), bias=False))
fires("winograd", "wide rows", lambda s, x: s.c(x).tanh(), [(2, 4, 3, 67)], {"index_select": 1}, c=conv(dilation=2, padding=3))
fires("winograd", "dilated groups", lambda s, x: s.c(x), [(2, 4, 9, 13)], {"matmul": 2}, c=conv(dilation=(2, 3), groups=2))
fires("winograd", "strided height", lambda s, x: s.c(x), IMAGE, {"matmul": 2}, c=conv(kernel=5, stride=(2, 1)))
fires("winograd", "1d", lambda s, x: s.c(x), [(2, 4, 80)], {"matmul": 2}, EDGE, c=nn.Conv1d(4, 3, 7))
fires("winograd", "3d", lambda s, x: s.c(x), [(1, 4, 3, 4, 5)], {"matmul": 2}, c=nn.Conv3d(4, 3, (3, 3, 2), padding=1))
declines("winograd", "strided width", lambda s, x: s.c(x), IMAGE, c=conv(stride=(1, 2)))
declines("winograd", "dynamic width", lambda s, x: s.c(x), IMAGE, "dynamic", {"dynamic": [{3: Dim.AUTO}]}, c=conv())

fires("spell-out", "group norm", lambda s, x: s.n(x), IMAGE, {"group_norm": 0}, EDGE | DYNAMIC, n=nn.GroupNorm(2, 4))
fires("spell-out", "prelu", lambda s, x: s.n(x), IMAGE, {"prelu": 0}, EDGE, n=nn.PReLU(4))
fires("spell-out", "pixels", lambda s, x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 3), IMAGE, {"pixel_shuffle": 0}, EDGE)
declines("spell-out", "half", lambda s, x: F.group_norm(x.bfloat16(), 2), IMAGE, "half", EDGE)
fires("split-heads", "separate", lambda s, x: F.scaled_dot_product_attention(*(heads(f(x)) for f in (s.q, s.k, s.v)), s.m), TOKENS, {SDPA: 0}, EDGE | {"dynamic": [{0: Dim.AUTO}]}, **projections, m=rand(2, 6, 6))
fires("split-heads", "fused", lambda s, x: attend(*s.f(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)), TOKENS, {SDPA: 0}, EDGE, f=linear(6, 12))
fires("split-heads", "given mask", lambda s, x: F.scaled_dot_product_attention(*(heads(f(x)) for f in (s.q, s.k, s.v)), x[:, None] > 1), TOKENS, {SDPA: 0}, EDGE, **projections)
declines("split-heads", "no transpose", lambda s, x: attend(*(f(x).reshape(2, 2, 6, 3) for f in (s.q, s.k, s.v))), TOKENS, "", EDGE, **projections)

FUSED = {"portable": False}
fires("conv-kernel", "residual", lambda s, x: s.a((s.b(y := F.silu(s.a(x))) + y).relu()), IMAGE, {"_convolution_pointwise": 3, "relu": 1, "silu": 0}, FUSED | DYNAMIC, a=conv(), b=conv())
fires("conv-kernel", "broadcast add", lambda s, x: s.a(x) + x[:1], IMAGE, {"add": 1}, FUSED, a=conv())
declines("conv-kernel", "float64", lambda s, x: s.a(x.double()), IMAGE, "", FUSED, a=conv().double())
fires("linear-kernel", "residual", lambda s, x: s.k(F.gelu(s.q(x), approximate="tanh")) + x, TOKENS, {"_linear_pointwise": 2, "gelu": 0, "add": 0}, FUSED, **projections)
declines("linear-kernel", "given weight", lambda s, x, w: F.linear(x, w), [*TOKENS, (3, 6)], "", FUSED)
fires("in-place", "chain", lambda s, x: (x.sin() * x).relu(), TOKENS, {"mul_": 1, "relu_": 1, "sin_": 0})
declines("in-place", "read later", lambda s, x: torch.cat([(y := x.sin()).relu(), y.t()]), [(4, 4)])
declines("in-place", "own transpose", lambda s, x: (y := x.sin()) + y.t(), [(4, 4)])
fires("dense-blocks", "growing", dense_block, IMAGE, {"cat": 0}, DYNAMIC, a=conv(4, 2), b=conv(6, 2), c=conv(8, 2))
declines("dense-blocks", "reordered", lambda s, x, y: [torch.cat(p, 1).sin() for p in ([x, y], [x, x, y], [x, y, x])], IMAGE * 2)
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}: {case.name}")
def test_rule(case):
    # Left on, these would rename the operators that the cases count.
    aside = [] if case.rule in ("in-place", "dense-blocks") else ["memory"]
    options = {"enable": [case.rule], "portable": True, "disable": aside, **case.options}
    inputs = [torch.randn(shape) for shape in case.shapes]
    done = Optimized(Net(case.function, **case.parts), *inputs, **options)
    if isinstance(case.expect, str):
        assert not done.fired(case.rule)
        assert case.expect in done.refusals(case.rule)
    else:
        assert done.fired(case.rule), done.refusals(case.rule)
        assert {name: done.operators[name] for name in case.expect} == case.expect


def test_every_rule_has_both_kinds_of_case():
    elsewhere = ("layout", "precision", "cuda", "openvino")
    listed = {rule for step, rules in RULES.items() if step not in elsewhere for rule in rules}
    listed.remove("fused-relu")
    for kind in (str, dict):
        assert {case.rule for case in CASES if isinstance(case.expect, kind)} == listed


def test_one_query_is_left_for_one_token():
    net = Net(first_token, **projections, out=linear(6, 6), norm=nn.LayerNorm(6))
    done = Optimized(net, torch.randn(2, 6, 6), portable=True, disable=["few-queries"])
    (attention,) = (n for n in done.program.graph.nodes if SDPA in str(n.target))
    assert attention.meta["val"].shape == (2, 2, 1, 3)


def test_a_disabled_rule_is_left_out():
    done = Optimized(Net(lambda s, x: x * x.sigmoid()), image(), disable=["activations"])
    assert done.operators["sigmoid"] == 1


@pytest.mark.parametrize(
    "activation", [F.relu, F.relu6, F.hardsigmoid, F.hardswish, F.leaky_relu, F.gelu, F.silu]
)
def test_fused_kernels_pass_a_nan_on(activation):
    def function(s, x):
        return activation(s.f(activation(s.b(y := activation(s.a(x))) + y)))

    x = image(size=12)
    done = Optimized(Net(function, a=conv(), b=conv(), f=linear(12, 3)), x, enable=["kernels"])
    assert done.fired("conv-kernel") and done.fired("linear-kernel")
    x[0, 0, 0, 0] = math.nan
    done.holds(x)


def test_relu_is_fused_on_request():
    net = Net(lambda s, x: s.a((s.b(y := s.a(x).relu()) + y).relu()), a=conv(), b=conv())
    done = Optimized(net, image(), enable=["conv-kernel", "fused-relu"], disable=["memory"])
    assert done.operators["relu"] == 0


@pytest.mark.parametrize(
    ("options", "left"), [({}, 0), ({"portable": True}, 1), ({"target": "edge"}, 1)]
)
def test_quantized_weights_are_widened_for_pytorch_alone(options, left):
    def function(s, x):
        widen = torch.ops.quantized_decomposed.dequantize_per_tensor
        return F.conv2d(x, widen(s.codes, 0.01, 3, -128, 127, torch.int8))

    codes = torch.randint(-128, 128, (4, 4, 3, 3), dtype=torch.int8)
    done = Optimized(Net(function, codes=codes), image(), **options)
    assert done.operators["dequantize_per_tensor"] == left
