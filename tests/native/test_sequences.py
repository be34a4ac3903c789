"""Recurrent layers, volumes, sampling and sines: where audio and video models spend their time."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from graphlathe.backends.native.code.targets import SETS
from tests.engine.harness import Net
from tests.native.support import Built, assert_as_exact_as_eager


def side_by_side(layers):
    def forward(s, *xs):
        results = [f(*x) for f, x in zip(s.fs, grouped(xs, s.counts), strict=True)]
        return [x.contiguous() for x in tree_leaves(results)]

    def grouped(xs, counts):
        given = iter(xs)
        return [[next(given) for _ in range(count)] for count in counts]

    module = Net(forward, fs=nn.ModuleList(layer for layer, *_ in layers))
    module.counts = [len(inputs) for _, *inputs in layers]
    return module.eval(), tuple(x for _, *inputs in layers for x in inputs)


@pytest.mark.parametrize("isa", SETS)
def test_recurrent_layers(isa, tmp_path):
    layers = [
        (nn.LSTM(7, 19, 2, bidirectional=True, batch_first=True), torch.randn(31, 5, 7)),
        (nn.GRU(20, 40), torch.randn(9, 1, 20), torch.randn(1, 1, 40)),
        (nn.RNN(3, 8, nonlinearity="relu", bias=False), torch.randn(1, 2, 3)),
        (nn.RNN(16, 5, bidirectional=True), torch.randn(4, 3, 16), torch.randn(2, 3, 5)),
    ]
    module, inputs = side_by_side(layers)
    built = Built(torch.export.export(module, inputs), tmp_path, isa)
    assert built.kernels.count("recurrent") == 5 and not built.contents.fallbacks
    assert_as_exact_as_eager(built.from_c(*inputs), module, inputs)


def test_a_recurrence_takes_any_batch_and_keeps_a_nan_to_its_sequence(tmp_path):
    module, inputs = side_by_side([(nn.LSTM(6, 24, bidirectional=True), torch.randn(5, 3, 6))])
    sizes = (({1: torch.export.Dim.DYNAMIC},),)
    built = Built(torch.export.export(module, inputs, dynamic_shapes=sizes), tmp_path)
    assert "recurrent" in built.kernels
    for batch, threads in [(2, 1), (29, 2), (7, 7)]:
        x = torch.randn(5, batch, 6)
        x[2, 0, 1], x[1, 1] = math.nan, 1e6
        with torch.no_grad():
            torch.testing.assert_close(built.load(threads=threads)(x), module(x), equal_nan=True)


def test_a_projected_state_has_no_kernel_of_its_own(tmp_path):
    module, inputs = side_by_side([(nn.LSTM(6, 8, proj_size=4), torch.randn(3, 2, 6))])
    built = Built(torch.export.export(module, inputs), tmp_path)
    assert "recurrent" not in built.kernels
    assert_as_exact_as_eager(built.load()(*inputs), module, inputs)


def test_volumes_run_on_the_kernels_for_planes(tmp_path, any_option):
    any_option(0, "F(")
    layers = [
        nn.Conv3d(16, 24, 3, (2, 1, 1), 1, (2, 1, 1)),
        nn.Conv3d(16, 8, (1, 3, 3), 1, (0, 1, 1)),
        nn.Conv3d(16, 8, (3, 1, 1), 1, (1, 0, 0)),
        nn.Conv3d(16, 16, 3, 2, 1, groups=16),
        nn.MaxPool3d(3, 2, 1, ceil_mode=True),
        nn.MaxPool3d((1, 2, 2)),
    ]
    shape, order = (2, 16, 6, 7, 5), torch.channels_last_3d
    module, inputs = side_by_side(
        [(f, torch.randn(shape).contiguous(memory_format=order)) for f in layers]
    )
    built = Built(torch.export.export(module, inputs), tmp_path)
    kinds = [name.split()[0] for name in built.kernels]
    assert [kinds.count(kind) for kind in ("winograd", "depthwise", "pool")] == [3, 3, 3]
    assert_as_exact_as_eager(built.from_c(*inputs), module, inputs)


@pytest.mark.parametrize("isa", SETS)
def test_sines_are_exact_to_two_roundings_at_any_angle(isa, tmp_path):
    near_zeros = torch.arange(41000, dtype=torch.float64).mul(math.pi / 2).float()
    spread = torch.randn(20001) * torch.logspace(-30, 12, 20001)
    x = torch.cat([torch.tensor([-0.0, math.inf, math.nan]), near_zeros, spread, torch.randn(9000)])
    built = Built(torch.export.export(Net(lambda s, x: (x.sin(), x.cos())), (x,)), tmp_path, isa)
    sine, cosine = built.from_c(x)
    assert sine[0].signbit() and cosine[0] == 1
    for got, right in ((sine, x.double().sin()), (cosine, x.double().cos())):
        torch.testing.assert_close(got.double(), right, rtol=2.4e-7, atol=0, equal_nan=True)
        assert got[3:].abs().max() <= 1


def test_points_are_sampled_inside_and_outside_an_image(tmp_path):
    def sampler(**settings):
        return Net(lambda s, x, grid: F.grid_sample(x, grid, **settings))

    grid = 3 * torch.rand(2, 5, 11, 2) - 1.5
    grid[0, 0, :4] = torch.tensor([[-1, 1], [1, -1], [1e30, 0], [0, -1e6]])
    layers = [
        (
            sampler(padding_mode=padding, align_corners=corners),
            torch.randn(2, channels, 7, 9),
            grid.clone(),
        )
        for padding, corners, channels in product(("zeros", "border"), (False, True), (1, 19))
    ]
    module, inputs = side_by_side(layers)
    built = Built(torch.export.export(module, inputs), tmp_path)
    assert len(built.kernels) <= 3 * len(layers)
    assert_as_exact_as_eager(built.from_c(*inputs), module, inputs)


def test_unpooling_writes_each_entry_once_instead_of_searching(tmp_path):
    module = Net(lambda s, x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))
    x = torch.randn(2, 5, 6, 8)
    built = Built(torch.export.export(module, (x,)), tmp_path)
    assert "scatter" in built.kernels and torch.equal(built.from_c(x)[0], module(x))


def test_products_of_two_inputs(tmp_path):
    layers = [
        (Net(lambda s, x, y: x @ y.mT), torch.randn(3, 1, 2, 37), torch.randn(4, 21, 37)),
        (Net(lambda s, *given: F.linear(*given)), *map(torch.randn, [(1, 40), (9, 40), (9,)])),
        (Net(lambda s, x, y: x @ y), torch.randn(2, 65, 70), torch.randn(2, 70, 128)),
    ]
    module, inputs = side_by_side(layers)
    built = Built(torch.export.export(module, inputs), tmp_path)
    assert "transpose" not in built.kernels
    assert_as_exact_as_eager(built.from_c(*inputs), module, inputs)


def test_a_lookup_under_padding_does_not_stand_for_the_same_one_outside_it(tmp_path):
    def forward(s, table, ids):
        first, second = (x.index_select(0, ids) for x in table.chunk(2, 1))
        return F.pad(first[:3], (0, 0, 0, 2)) + second

    module, inputs = Net(forward), (torch.randn(9, 32), torch.tensor([5, 3, 8, 2, 7]))
    built = Built(torch.export.export(module, inputs), tmp_path)
    assert torch.equal(built.from_c(*inputs)[0], module(*inputs))


def test_rows_are_summed_along_memory(tmp_path):
    def forward(s, x):
        return x.sum(-1), (x * x).mean((1, 2)).sqrt() + 1, x.argmax(-1), x.amax(-1).mT.contiguous()

    module, x = Net(forward), torch.randn(5, 11, 77)
    built = Built(torch.export.export(module, (x,)), tmp_path)
    assert "reduce (); 55x1;" in (tmp_path / "plan.txt").read_text()
    assert_as_exact_as_eager(built.from_c(x), module, [x])


def test_a_loop_of_small_steps_fills_its_result_in_place(tmp_path):
    def forward(s, x):
        result, state, early = torch.zeros_like(x), x[:, 0], None
        for step in range(6):
            state = (state * x[:, step]).tanh()
            result = result.select_scatter(state, 1, step)
            early = result if step == 2 else early
        return result + 1, early * 2

    module, x = Net(forward), torch.randn(2, 7, 19)
    built = Built(torch.export.export(module, (x,)), tmp_path)
    for threads in (1, 3):
        assert_as_exact_as_eager(built.load(threads=threads)(x), module, [x])
    assert_as_exact_as_eager(built.from_c(x), module, [x])
