"""Small random image programs. With equal sizes, a mixed-up axis gives a wrong value."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.harness import Net


def random_program(seed, steps=9):
    """A module, its input, and its dynamic shapes."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    dynamic = choose.random() < 0.3
    x = torch.randn(2 if dynamic else choose.choice([1, 2, 4]), 4, 4, 4)
    parts, program, values = {}, [], [x]

    def part(made):
        parts[name := f"part{len(parts)}"] = made
        return lambda: getattr(holder[0], name)

    holder = [Net(None)]
    while len(program) < steps:
        places = [
            max(0, len(values) - 1 - int(choose.expovariate(1))),
            choose.randrange(len(values)),
        ]
        step = choose.choice(STEPS)(choose, part, *(values[at] for at in places))
        holder[0] = Net(None, **parts)
        try:
            with torch.no_grad():
                made = step(*(values[at] for at in places))
        except (RuntimeError, ValueError, IndexError):
            continue
        if made.dim() == 4 and len(made) == len(x) and 0 < made.numel() < 8000:
            values.append(made)
            program.append((step, places))
    outputs = sorted({steps, choose.randrange(1, steps + 1)})

    def forward(net, given):
        holder[0], made = net, [given]
        for step, places in program:
            made.append(step(*(made[at] for at in places)))
        return tuple(made[at] for at in outputs)

    return Net(forward, **parts), x, [{0: torch.export.Dim.AUTO}] if dynamic else None


def convolution(choose, part, x, y):
    kernel, channels = choose.choice([1, 1, 2, 3, 3]), x.shape[1]
    kind = nn.ConvTranspose2d if choose.random() < 0.15 else nn.Conv2d
    layer = part(
        kind(
            channels,
            choose.choice([channels, channels, 2 * channels]),
            kernel,
            stride=choose.choice([1, 1, 1, 2]),
            padding=choose.choice([0, kernel // 2, kernel // 2]),
            groups=choose.choice([1, 1, 1, channels]),
            bias=choose.random() < 0.7,
        )
    )
    return choose.choice([lambda x, y: layer()(x), lambda x, y: layer()(x) + x])


def linear(choose, part, x, y):
    axis = choose.choice([1, 1, 2, 3])
    layer = part(nn.Linear(x.shape[axis], choose.choice([x.shape[axis], 4])))
    return lambda x, y: layer()(x.movedim(axis, -1)).movedim(-1, axis)


def norm(choose, part, x, y):
    channels = x.shape[1]
    kinds = [nn.BatchNorm2d(channels)] * 3 + [nn.PReLU(channels), nn.GroupNorm(1, channels, 0.1)]
    layer = part(choose.choice([*kinds, nn.LayerNorm(x.shape[-1], 0.1)]))
    return lambda x, y: layer()(x)


def with_constant(choose, part, x, y):
    sizes = [size if choose.random() < 0.4 else 1 for size in x.shape[choose.randint(1, 4) :]]
    factor = part(torch.rand(sizes) + 0.5)
    combine = choose.choice([torch.add, torch.sub, torch.mul, torch.div, lambda x, c: c - x])
    return lambda x, y: combine(x, factor())


def activation(choose, part, x, y):
    function = choose.choice(
        [F.relu, F.relu, F.silu, F.gelu, F.hardswish, F.leaky_relu, torch.tanh]
    )
    return lambda x, y: function(x)


def binary(choose, part, x, y):
    axis = choose.choice([1, 1, 2, -1])
    return choose.choice(
        [
            torch.add,
            torch.add,
            torch.maximum,
            lambda x, y: x * y.sigmoid(),
            lambda x, y: torch.cat([x, y], axis),
            lambda x, y: x + y.mean(axis, keepdim=True).expand_as(y),
            lambda x, y: x @ y.mT / 4,
            lambda x, y: (x @ y.mT * 0.4).softmax(axis) @ y,
            lambda x, y: x.clone().add_(y)[..., 1:].mul_(2),
        ]
    )


def rearrangement(choose, part, x, y):
    order, axis = [0, *choose.sample([1, 2, 3], 3)], choose.choice([1, 2, 3])
    return choose.choice(
        [
            lambda x, y: x.permute(order),
            lambda x, y: x.permute(order).reshape(x.shape),
            lambda x, y: x.flatten(2).mT.tanh().mT.reshape(x.shape),
            lambda x, y: (
                x.unflatten(axis, (2, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)
            ),
            lambda x, y: x.chunk(2, axis)[-1],
            lambda x, y: x.select(axis, -1).unsqueeze(order[1]),
            lambda x, y: x.roll(1, axis).flip(order[1]),
            lambda x, y: x[:, :, torch.tensor([1, 0, 1])],
            lambda x, y: x.repeat(1, 2, 1, 1),
            lambda x, y: F.pixel_shuffle(x, 2),
            lambda x, y: F.pixel_unshuffle(x, 2),
        ]
    )


def spatial(choose, part, x, y):
    sides, axis = [choose.choice([0, 1, 1]) for _ in range(4)], choose.choice([1, 2, -1])
    mode = choose.choice(["nearest", "bilinear"])
    return choose.choice(
        [
            lambda x, y: F.pad(x, sides),
            lambda x, y: F.pad(x, sides, "reflect"),
            lambda x, y: F.interpolate(x, scale_factor=2, mode=mode),
            lambda x, y: F.avg_pool2d(x, 2, padding=sides[0]),
            lambda x, y: F.max_pool2d(x, 3, 2, sides[0], ceil_mode=bool(sides[1])),
            lambda x, y: x.mean((2, 3), keepdim=True),
            lambda x, y: x.sum(axis).unsqueeze(1),
            lambda x, y: x.softmax(axis),
            lambda x, y: x.sort(axis).values,
        ]
    )


STEPS = [convolution] * 3 + [linear, norm, with_constant, activation, spatial]
STEPS += [binary, rearrangement] * 2
