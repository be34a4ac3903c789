"""Each kernel against float64, on each instruction set, between guard pages."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphlathe.backends.native.code.targets import SETS, of_this_cpu
from graphlathe.backends.native.kernels.product import Tiling
from graphlathe.backends.native.kernels.tile import Tile
from graphlathe.backends.native.lowering import choices
from tests.engine.harness import Net
from tests.native.layers import SideBySide, grouped, strided
from tests.native.support import Built, assert_as_exact_as_eager

FIRST, LAST = map(int, os.environ.get("GRAPHLATHE_TEST_SEEDS", "0:12").split(":"))
needs_avx512 = pytest.mark.skipif(of_this_cpu().lanes < 16, reason="products pair only in AVX-512")


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_random_layers(seed, tmp_path, any_option):
    torch.manual_seed(seed)
    any_option(seed)
    module = SideBySide(random.Random(seed))
    built = Built(torch.export.export(module, module.inputs), tmp_path, [*SETS][seed % len(SETS)])
    assert not built.contents.fallbacks
    assert_as_exact_as_eager(built.from_c(*module.inputs), module, module.inputs, module.layers)


@needs_avx512
def test_a_paired_product_keeps_each_row_and_column_exact(tmp_path, any_option):
    any_option(0, "paired")
    layer, x = nn.Linear(96, 32, bias=False), torch.randn(9, 96)
    with torch.no_grad():
        layer.weight[:, 5], layer.weight[3] = 0, 0
        layer.weight[4] *= 1e-12
    built = Built(torch.export.export(layer, (x,)), tmp_path)
    assert "paired" in built.kernels[0]
    for row, change in enumerate([0, 1e-25, 1e25, 1]):
        x[row] *= change
    x[3, 5], x[4, 7], x[5, 7] = 1e12, math.nan, math.inf
    for rows in (x, *(x[[row] * 9] for row in range(6))):
        got, right = built.load()(rows), rows.double() @ layer.weight.double().T
        bound = 1e-6 * (rows.double().abs() @ layer.weight.double().abs().T)
        finite = right.isfinite()
        assert ((got - right).abs() <= bound)[finite].all()
        torch.testing.assert_close(got[~finite], right[~finite].float(), equal_nan=True)


@pytest.mark.parametrize(("batch", "wide"), [(1, 96), (3, 96), (2, 128)])
def test_a_wide_tensor_between_neighbours_is_never_whole(batch, wide, tmp_path):
    middle = nn.Conv2d(wide, wide, 3, 2, 1, groups=wide)
    block = nn.Sequential(
        nn.Conv2d(16, wide, 1), nn.ReLU6(), middle, nn.SiLU(), nn.Conv2d(wide, 24, 1)
    )
    x = torch.randn(batch, 16, 111, 97).contiguous(memory_format=torch.channels_last)
    built = Built(torch.export.export(block, (x,)), tmp_path)
    assert any(name.startswith("depth-first") for name in built.kernels)
    for threads in (1, 2, 7):
        assert_as_exact_as_eager(built.load(threads=threads)(x), block, [x])
    assert_as_exact_as_eager(built.from_c(x)[0], block, [x])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its export takes only even heights")
def test_dynamic_sizes_compile_once(tmp_path):
    def block(s, x, image):
        q, k, v = s.qkv(s.norm(x)).unflatten(2, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.gelu(s.out(mixed) + x).mean(1), F.max_pool2d(s.convs(image), 2)

    convs = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3, groups=32)
    )
    parts = {"norm": nn.LayerNorm(48), "qkv": nn.Linear(48, 144), "out": nn.Linear(48, 48)}
    module, free = Net(block, convs=convs, **parts), torch.export.Dim.DYNAMIC
    given = torch.randn(2, 20, 48), torch.randn(2, 3, 16, 18)
    sizes = (({0: free, 1: free}, {0: free, 2: free, 3: free}),)
    built = Built(torch.export.export(module, given, dynamic_shapes=sizes), tmp_path)
    run = built.load()
    assert not built.contents.fallbacks
    for batch, length, height, width in [(1, 1, 10, 10), (3, 17, 11, 41), (2, 301, 37, 12)]:
        given = torch.randn(batch, length, 48), torch.randn(batch, 3, height, width)
        assert_as_exact_as_eager(run(*given), module, given)


@pytest.mark.parametrize("method", ["packed", "direct"])
def test_a_deep_convolution_is_summed_in_parts(method, tmp_path, any_option):
    any_option(0, method)
    layer = nn.Conv2d(416, 40, 3, 2, 1)
    x = torch.randn(1, 416, 9, 9).contiguous(memory_format=torch.channels_last)
    built = Built(torch.export.export(layer, (x,)), tmp_path)
    assert_as_exact_as_eager(built.from_c(x)[0], layer, [x])


@pytest.mark.parametrize(("make", "method"), [(grouped, "window"), (strided, "F(")])
@pytest.mark.parametrize("isa", list(SETS)[:3])
def test_narrow_groups_slide_and_strides_are_filtered(make, method, isa, tmp_path, any_option):
    any_option(0, method)
    draw = random.Random(isa)
    layers, inputs = zip(
        *((layer, x) for layer, (x,) in (make(draw) for _ in range(4))), strict=True
    )
    module = Net(
        lambda s, *xs: [f(x) for f, x in zip(s.fs, xs, strict=True)], fs=nn.ModuleList(layers)
    )
    built = Built(torch.export.export(module, inputs), tmp_path, isa)
    assert any(method in name for name in built.kernels)
    assert_as_exact_as_eager(built.from_c(*inputs), module, inputs, layers)


def test_an_odd_number_of_heads_with_a_constant_bias(tmp_path):
    module = Net(lambda s, *qkv: F.scaled_dot_product_attention(*qkv, s.bias))
    module.bias, inputs = (
        nn.Parameter(torch.randn(5, 49, 49)),
        [*torch.randn(3, 1, 5, 49, 32).clone()],
    )
    built = Built(torch.export.export(module, (*(x.clone() for x in inputs),)), tmp_path)
    for threads in (1, 2, 7):
        assert_as_exact_as_eager(built.load(threads=threads)(*inputs), module, inputs)
    assert_as_exact_as_eager(built.from_c(*inputs)[0], module, inputs)


@pytest.mark.parametrize("method", ["window", "direct", "packed", "F("])
def test_uneven_zero_padding_is_not_copied(method, tmp_path, any_option):
    def padded(s, x):
        cases = [((0, 1, 0, 1), 0), ((2, 1, 0, 2), 0), ((0, 1, 0, 1), 1), ((-1, 4, 0, 0), 0)]
        return [layer(F.pad(x, sides, value=fill)) for sides, fill in cases for layer in s.layers]

    any_option(0, method)
    layers = [nn.Conv2d(16, 16, 3, 2, groups=16), nn.Conv2d(16, 8, 3), nn.Conv2d(16, 8, (3, 1), 2)]
    module = Net(padded, layers=nn.ModuleList(layers))
    x = torch.randn(2, 16, 8, 10).contiguous(memory_format=torch.channels_last)
    built = Built(torch.export.export(module, (x,)), tmp_path)
    assert_as_exact_as_eager(built.from_c(x), module, [x])
    assert built.kernels[0] == "depthwise"


def test_rows_with_gaps_are_read_right_by_every_kind_of_reader(tmp_path):
    def readers(s, x):
        y = s.a(x).relu()
        joined = torch.cat([s.b(y), s.c(y)], 1)
        heads = s.d(y.flatten(2).mT).unflatten(2, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        pooled = F.max_pool2d(joined, 2)
        return pooled, joined.sum(1), F.scaled_dot_product_attention(*heads), y.mT.flatten(1) * 2

    layers = {"b": nn.Conv2d(128, 128, 3, padding=1), "c": nn.Conv2d(128, 128, 5, 1, 2, groups=128)}
    module = Net(readers, a=nn.Conv2d(16, 128, 1), d=nn.Linear(128, 384), **layers)
    x = torch.randn(2, 16, 6, 7)
    built = Built(torch.export.export(module, (x,)), tmp_path)
    assert str(4 * 2 * 6 * 7 * (128 + 16)) in (tmp_path / "plan.txt").read_text()
    assert_as_exact_as_eager(built.from_c(x), module, [x])


def test_paired_products_hold_on_every_cpu(tmp_path, monkeypatch):
    """They are chosen only with AVX-512, and are written for any vectors."""
    paired = Tiling(Tile(3, 2, of_this_cpu().lanes, paired=True), packs=True)
    monkeypatch.setattr(choices, "options", lambda *_: [paired])
    layer, x = nn.Linear(100, 40), torch.randn(7, 100).relu()
    x[1], x[2, 5] = 0, 1e6
    built = Built(torch.export.export(layer, (x,)), tmp_path)
    assert "paired" in built.kernels[0]
    with torch.no_grad():
        torch.testing.assert_close(built.from_c(x)[0], layer(x), rtol=1e-5, atol=1e-5)
