"""Seeded random layers, of shapes that leave every kind of remainder."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.harness import Net

WIDTHS = [1, 3, 8, 15, 16, 17, 33, 48, 50, 64, 100]
ENDINGS = [nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Tanh]


def _image(draw, channels, sizes):
    x = torch.randn(draw.choice([1, 1, 2]), channels, *sizes)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.7 else x


def convolution(draw):
    rank, transposed = draw.choice([1, 2, 2, 2, 3]), draw.random() < 0.25
    groups = draw.choice([1, 1, 2, 4])
    inputs, outputs = (groups * draw.choice(WIDTHS[: 11 - 2 * rank]) for _ in range(2))
    taps, stride, dilation = (
        [draw.choice(among) for _ in range(rank)] for among in ([1, 2, 3, 3, 5], [1, 2], [1, 1, 2])
    )
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    padding = [draw.randint(0, k // 2) for k in taps]
    layer = kind(inputs, outputs, taps, stride, padding, groups=groups, dilation=dilation)
    sizes = [d * (k - 1) + draw.randint(1, 24 // rank) for k, d in zip(taps, dilation, strict=True)]
    return nn.Sequential(layer, draw.choice(ENDINGS)()), [_image(draw, inputs, sizes)]


def filtering(draw):
    inputs, outputs, taps = (
        draw.choice(WIDTHS[4:]),
        draw.choice(WIDTHS),
        draw.choice([3, 3, 5, 7, 11]),
    )
    layer = nn.Conv2d(inputs, outputs, taps, padding="same", dilation=draw.choice([1, 1, 2]))
    x = _image(draw, inputs, [draw.randint(1, 15), draw.randint(2, 15)])
    return nn.Sequential(layer, draw.choice(ENDINGS)()), [x]


def grouped(draw):
    groups, members, taps = draw.choice([3, 5, 8]), draw.choice([2, 4, 8, 16]), draw.choice([3, 5])
    layer = nn.Conv2d(*[groups * members] * 2, taps, draw.choice([1, 2]), taps // 2, groups=groups)
    x = _image(draw, groups * members, [draw.randint(1, 9), draw.randint(1, 33)])
    return nn.Sequential(layer, draw.choice(ENDINGS)()), [x]


def strided(draw):
    rank, inputs, taps = draw.choice([1, 2]), draw.choice(WIDTHS[4:8]), draw.choice([3, 4, 7, 13])
    kind, stride = (
        getattr(nn, f"Conv{rank}d"),
        draw.sample([draw.choice([2, 2, 3, 5]), 1][:rank], rank),
    )
    layer = kind(inputs, draw.choice(WIDTHS), taps, stride, draw.randint(0, 2))
    return layer, [_image(draw, inputs, [draw.randint(13, 40 // rank) for _ in range(rank)])]


def depthwise(draw):
    channels, taps = draw.choice(WIDTHS[1:]), draw.choice([3, 5, 7])
    stride, copies = draw.choice([1, 2]), draw.choice([1, 1, 2])
    layer = nn.Conv2d(channels, copies * channels, taps, stride, taps // 2, groups=channels)
    x = _image(draw, channels, [draw.randint(1, 9), draw.randint(1, 33)])
    return nn.Sequential(layer, draw.choice(ENDINGS)()), [x]


def linear(draw):
    depth, columns = draw.choice([*WIDTHS, 200, 1312]), draw.choice(WIDTHS)
    norm = nn.LayerNorm(depth) if depth > 3 and draw.random() < 0.5 else nn.Identity()
    layers = nn.Sequential(norm, nn.Linear(depth, columns), draw.choice(ENDINGS)())
    rows = draw.randint(1, 2), draw.randint(1, 30)
    inputs = [torch.randn(*rows, depth), torch.randn(*rows, columns)]
    return Net(lambda s, x, residual: s.layers(x) + residual, layers=layers), inputs


def matmul(draw):
    rows, depth, columns = (draw.choice(WIDTHS) for _ in range(3))
    inputs = [torch.randn(2, 1, rows, depth), torch.randn(3, columns, depth)]
    return Net(lambda s, x, y: x @ y.mT), inputs


def attention(draw):
    keys, depth, features = (draw.choice(WIDTHS) for _ in range(3))
    queries = draw.choice([1, 2, *WIDTHS[:9]])
    shared, hidden = draw.choice([1, 2]), draw.choice(["nothing", "causal", "mask", "bias"])
    shapes = (2 * shared, queries, depth), (2, keys, depth), (2, keys, features)

    def attend(s, q, k, v, bias):
        mask = {"mask": bias > -1, "bias": bias}.get(hidden)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=hidden == "causal", enable_gqa=shared > 1
        )

    return Net(attend), [*(torch.randn(2, *shape) for shape in shapes), torch.randn(queries, keys)]


def general(draw):
    channels, axis = draw.choice(WIDTHS[1:]), draw.randrange(1, 4)
    layer = draw.choice(
        [
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d((2, 3)),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.GroupNorm(1, channels),
            nn.InstanceNorm2d(channels),
            nn.Softmax(axis),
            nn.ReflectionPad2d(1),
            Net(lambda s, x: torch.cat([x.roll(2, axis), x.flip(axis).exp()], axis)),
            Net(lambda s, x: x.transpose(axis, 1).contiguous() + x.sum(axis).amax()),
            Net(lambda s, x: x.cumsum(axis)),
        ]
    )
    return layer, [_image(draw, channels, [draw.randint(3, 9), draw.randint(3, 20)])]


KINDS = [
    convolution,
    convolution,
    filtering,
    depthwise,
    linear,
    matmul,
    attention,
    general,
    general,
]


class SideBySide(nn.Module):
    """One layer of each kind, as one program."""

    def __init__(self, draw):
        super().__init__()
        layers, inputs = zip(*(kind(draw) for kind in KINDS), strict=True)
        self.layers, self.counts = nn.ModuleList(layers).eval(), list(map(len, inputs))
        self.inputs = tuple(x for own in inputs for x in own)

    def forward(self, *inputs):
        given = iter(inputs)
        pairs = zip(self.layers, self.counts, strict=True)
        return [layer(*(next(given) for _ in range(count))) for layer, count in pairs]
