"""Each step of the quantizer lowers the error that it is there for."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphlathe.ir.functional import functionalize
from graphlathe.ir.nodes import module_path
from graphlathe.ir.program import Program
from graphlathe.quantizing import choosing, lanes
from graphlathe.quantizing.accuracy import accuracy
from graphlathe.quantizing.calibrating import calibrate
from graphlathe.quantizing.emitting import quantized
from graphlathe.quantizing.ranges import Histogram
from graphlathe.quantizing.rounding import rounded
from graphlathe.quantizing.running import Runner
from graphlathe.rewriting.context import Integers
from graphlathe.rewriting.layers import Layer
from tests.engine.harness import Net, conv


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def grid_of(x):
    (seen := Histogram()).add(x)
    return seen.grid()


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_a_range_clips_a_long_tail_where_that_loses_less(size):
    x = (torch.randn(10**6).exp() ** 0.5 - 0.3) * size
    grid, step = grid_of(x), x.max() / 255
    errors = [(y.double() - x).norm() for y in (grid.rounded(x), (x / step).round() * step)]
    assert errors[0] < 0.97 * errors[1] and grid.rounded(torch.zeros(1)) == 0


@pytest.mark.parametrize("number", [0, math.nan, math.inf])
def test_values_with_no_range_give_no_grid(number):
    assert grid_of(torch.tensor([0.0, number])) is None


@pytest.mark.parametrize("span", [1, 4, 8])
@pytest.mark.parametrize("shape", [(6, 3, 5, 5), (6, 44, 3), (6, 1100), (4, 1, 3, 3)])
def test_no_sum_can_overflow_and_each_weight_stays_in_its_place(shape, span):
    for weight in (torch.randn(shape), torch.ones(shape), -torch.rand(shape)):
        codes, scales = rounded(Layer(None, weight), torch.rand(900, *shape[1:]), span)
        assert lanes.largest_sums(lanes.in_spans(lanes.in_runs(codes), span)).max() <= 128
        assert (codes.flatten(1) * scales[:, None] - weight.flatten(1)).norm() < 0.1 * weight.norm()


def test_later_weights_make_up_for_earlier_ones():
    weight, mixing = torch.randn(16, 64), torch.randn(8, 64)
    seen, other = (torch.randn(2000, 8) @ mixing + 0.1 * torch.randn(2000, 64) for _ in range(2))
    made = (rounded(Layer(None, weight), windows, None) for windows in (seen, None))
    errors = [(other @ (codes * scales[:, None] - weight).T).norm() for codes, scales in made]
    assert errors[0] < 0.5 * errors[1]


def calibrated(net, calls, kind):
    graph = Program.open(functionalize(torch.export.export(net, tuple(calls[0]))), {}).graph
    return graph, calibrate(graph, calls, kind, lambda done: None)


def error_of(graph, net, calls):
    return accuracy([[net(*call)] for call in calls], list(map(Runner(graph), calls))).error


@pytest.mark.parametrize(("activation", "folds"), [(F.relu, True), (F.silu, False)])
def test_uneven_channels_are_evened_out(activation, folds, monkeypatch):
    net = Net(lambda s, x: s.b(activation(s.a(x))), a=conv(4, 16), b=conv(16, 8))
    sizes = torch.logspace(-1, 2, 16)
    net.a.weight *= sizes.view(-1, 1, 1, 1)
    net.b.weight /= sizes.view(-1, 1, 1)
    calls, kind = [[torch.randn(1, 4, 12, 12)] for _ in range(12)], Integers(own_kernels=True)
    graph, plan = calibrated(net, calls, kind)
    assert bool(plan.factors) != folds and error_of(graph, net, calls) < 1e-6
    smoothed = error_of(quantized(graph, plan, plan.layers), net, calls)
    monkeypatch.setattr("graphlathe.quantizing.smoothing.factors_for", lambda *given: None)
    graph, plan = calibrated(net, calls, kind)
    assert smoothed < 0.3 * error_of(quantized(graph, plan, plan.layers), net, calls)


def test_the_bias_takes_the_mean_error():
    net, calls = nn.Linear(64, 8), [[torch.randn(64, 64) * 0.1 + 3] for _ in range(8)]
    graph, plan = calibrated(net, calls, Integers())
    x = torch.cat([x for (x,) in calls])
    missed = Runner(quantized(graph, plan, plan.layers))([x])[0] - net(x)
    assert missed.mean(0).abs().max() < 0.2 * missed.std(0).mean()


def test_a_layers_error_is_what_it_does_to_the_outputs():
    layers = {name: nn.Linear(32, 32) for name in "abc"}
    net = Net(lambda s, x: s.c(s.a(x).tanh()) + 0.01 * s.b(x), **layers)
    calls = [[torch.randn(40, 32)] for _ in range(8)]
    graph, plan = calibrated(net, calls, Integers(own_kernels=True))
    errors = choosing.errors_of(graph, plan, calls)
    for node, estimate in errors.items():
        measured = error_of(quantized(graph, plan, [node]), net, calls)
        assert estimate**0.5 == pytest.approx(measured, rel=0.35)
    savings = {node: -(module_path(node) == "c") or 1 for node in errors}
    assert [module_path(node) for node in choosing.ranked(errors, savings)] == ["b", "a"]


def test_a_layer_ahead_of_a_step_stays_in_float():
    net = Net(lambda s, x: s.b(s.a(x).floor()), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    _, plan = calibrated(net, [[torch.randn(4, 8) * 9]] * 4, Integers())
    assert [*plan.refusals.values()] == ["aten.floor just ahead would magnify its error"]


def test_the_measures():
    right = torch.tensor([[3.0, 4, -math.inf], [0, 0, 0]])
    found = accuracy([[right, None]], [[torch.tensor([[4.0, 3, -math.inf], [0, 0, 0]]), None]])
    assert (found.error, found.cosine, found.agreement) == pytest.approx((2**0.5 / 5, 0.98, 0.5))
    assert accuracy([[right]], [[right.nan_to_num(neginf=0)]]).error == 1
    assert accuracy([[right]], [[right * math.nan]]).error == 1
