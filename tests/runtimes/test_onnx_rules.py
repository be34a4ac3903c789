import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphlathe
from graphlathe import Options
from graphlathe.backends.conforming import conform
from graphlathe.backends.onnxruntime.build import OnnxRuntime
from graphlathe.backends.openvino.build import OpenVino
from graphlathe.bundles.flatten import flatten
from graphlathe.ir.functional import functionalize
from graphlathe.ir.program import Program
from graphlathe.passes.pipeline import finish_region, pipeline
from graphlathe.rewriting.context import Context
from graphlathe.timing import tuning
from graphlathe.timing.measure import Samples
from graphlathe.timing.tuning import Tuner
from tests.engine.harness import Net, conv, operators

TRAITS = OpenVino().traits("cpu")


def resized(**settings):
    return Net(lambda s, x: F.interpolate(x, mode="bilinear", **settings))


def attention(mask=lambda x: None, features=20, **settings):
    def function(s, x):
        parts = s.f(x.flatten(2).repeat(1, 1, features // 20)).unflatten(-1, (3, 2, 4))
        q, k, v = parts.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask(x), **settings)

    return Net(function, f=nn.Linear(features, 24))


def from_rows(then):
    return Net(lambda s, x: then(s, x.permute(0, 3, 1, 2)), c=conv(5, 5))


def some_rows_hidden(x):
    return x[:, None, :, :1, 0] > x[:, None, None, :, 0, 0]


@pytest.mark.parametrize(
    ("net", "rule"),
    [
        (nn.LayerNorm(5), "norm-rows"),
        (nn.Sequential(nn.Linear(5, 3), nn.GELU()), "norm-rows"),
        (nn.LayerNorm([4, 5]), None),
        (nn.GroupNorm(2, 6, eps=0.1), "norm-by-channel"),
        (nn.GroupNorm(6, 6), "norm-by-channel"),
        (nn.Sequential(nn.Flatten(2), nn.GroupNorm(2, 6)), None),
        (resized(scale_factor=8), "planar-resize"),
        (resized(size=(11, 3)), "planar-resize"),
        (resized(scale_factor=2.3), None),
        (resized(scale_factor=2, align_corners=True), None),
        (nn.Sequential(resized(scale_factor=2), nn.Conv2d(6, 2, 3)), None),
        (from_rows(lambda s, x: s.c(x.tanh())), "stay-channels-last"),
        (from_rows(lambda s, x: s.c(F.pixel_shuffle(x, 1))), "stay-channels-last"),
        (from_rows(lambda s, x: s.c(x)), None),
        (from_rows(lambda s, x: x.tanh()), None),
        (attention(scale=0.01), "plain-attention"),
        (attention(features=400, scale=0.01), "plain-attention"),
        (attention(some_rows_hidden, scale=0.01), "plain-attention"),
        (attention(is_causal=True, scale=0.01), None),
    ],
)
def test_rules_fire_or_decline_and_outputs_hold(net, rule):
    torch.manual_seed(0)
    for weight in net.parameters():
        nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    x = torch.randn(3, 6, 4, 5) + 10
    sizes = torch.export.ShapesCollection()
    sizes[x] = {0: torch.export.Dim("batch")}
    upload = torch.export.export(net, (x,), dynamic_shapes=sizes)
    program = Program.open(functionalize(upload), {})
    context = Context(Options(), TRAITS)
    TRAITS.passes[0].run(program.graph, context)
    assert [event.rule for event in context.report.rewrites] == ([rule] if rule else [])
    torch.testing.assert_close(program.export().module()(x[1:]), net(x[1:]), rtol=1e-4, atol=1e-4)


def for_runtime(net, *inputs, tuner=None):
    program = Program.open(functionalize(torch.export.export(net, inputs)), {})
    context = Context(Options(), TRAITS, tuner, finish_region)
    for step in pipeline(TRAITS):
        if step.applies(context):
            context.report.name = step.name
            step.run(program.graph, context)
    return program.export()


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("ours", [False, True])
def test_queries_that_see_no_key_give_zeros_on_each_runtime(tmp_path, ours, additive):
    def function(s, x, mask):
        for layer in (s.a, s.b):
            q, k, v = (p.unflatten(-1, (2, 64)).transpose(1, 2) for p in layer(x).chunk(3, -1))
            heads = F.scaled_dot_product_attention(q, k, v, mask)
            x = x + s.out(heads.transpose(1, 2).flatten(2))
        return x

    net = Net(function, a=nn.Linear(128, 384), b=nn.Linear(128, 384), out=nn.Linear(128, 128))
    inputs = [torch.randn(2, 32, 128), torch.ones(2, 1, 32, 32, dtype=torch.bool).tril(-1)]
    inputs[1] = inputs[1].float().log() if additive else inputs[1]
    program = for_runtime(net, *inputs) if ours else torch.export.export(net, tuple(inputs))
    program = program if ours else program.run_decompositions({})
    for runtime in (OnnxRuntime(), OpenVino()):
        flat = flatten(program)
        conform(flat, runtime.operators())
        runtime.convert(flat.program, tmp_path, {})
        (result,) = runtime.start(tmp_path, {})(inputs)
        torch.testing.assert_close(result, net(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_norm_is_not_folded_into_a_tied_table(tied):
    parts = {"table": nn.Embedding(5000, 8), "norm": nn.LayerNorm(8), "out": nn.Linear(8, 5000)}
    net = Net(lambda s, ids: s.out(s.norm(s.table(ids))), **parts)
    if tied:
        net.out.weight = net.table.weight
    stored = for_runtime(net, torch.arange(6)[None]).state_dict.values()
    assert sorted(held.numel() for held in stored) == (
        [8, 8, 5000, 40000] if tied else [5000, 40000, 40000]
    )


def test_a_region_that_openvino_cannot_run_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", str(tmp_path))
    net, x = conv(3, 8, stride=2).bfloat16(), torch.randn(1, 3, 8, 8).bfloat16()
    assert operators(for_runtime(net, x, tuner=Tuner("cpu", 60)))["permute"] == 0


@pytest.mark.parametrize(("times", "products"), [((2, 1), 0), ((1, 2), 2)])
def test_winograd_follows_its_timing_on_openvino(monkeypatch, times, products):
    def scripted(calls, *args, **kwargs):
        torch.testing.assert_close(*(call() for call in calls), rtol=1e-3, atol=1e-3)
        return [Samples([time] * 9) for time in times]

    monkeypatch.setattr(tuning, "interleave", scripted)
    program = for_runtime(conv(96, 96), torch.randn(1, 96, 28, 28), tuner=Tuner("cpu", 60))
    assert operators(program)["matmul"] == products


def test_a_nan_is_refused_where_the_runtime_would_hide_it():
    program = torch.export.export(nn.Sequential(conv(), nn.ReLU()), (x := torch.randn(1, 4, 8, 8),))
    run = graphlathe.optimize(program, runtimes=["openvino"], tuning_seconds=0).module()
    for number in (math.nan, math.inf, -math.inf):
        with pytest.raises(ValueError, match="holds NaN or infinity"):
            run(x.index_fill(3, torch.tensor(5), number))
