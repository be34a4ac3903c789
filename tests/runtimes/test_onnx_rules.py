import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphlathe
from graphlathe import Options
from graphlathe.functional import functionalize
from graphlathe.passes.openvino import for_openvino
from graphlathe.program import Program
from graphlathe.rewrite import Context
from tests.engine.harness import Net, conv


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
    context = Context(Options(), "cpu", "openvino")
    for_openvino(program.graph, context)
    assert [event.rule for event in context.report.rewrites] == ([rule] if rule else [])
    torch.testing.assert_close(program.export().module()(x[1:]), net(x[1:]), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def tuned(cache):
    """Large enough for Winograd to be timed. Any request keeps the upload from winning."""
    net = Net(lambda s, x, y: (s.c(x).relu(), y.nan_to_num() * 2), c=conv(96, 96))
    program = torch.export.export(net, (torch.randn(1, 96, 28, 28), torch.randn(3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHLATHE_CACHE_DIR", str(cache))
        return program, graphlathe.optimize(program, format="onnx", enable=["dead-code"])


def test_winograd_is_timed_for_each_layer_on_openvino(tuned, cache):
    (choice,) = (path.read_text() for path in (cache / "tuning").iterdir())
    assert choice in ("unchanged", "F(7, 3)")
    ours = [found for found in tuned[1].report.candidates if found.graph == "optimized"]
    assert {found.runtime for found in ours} == {"onnxruntime", "openvino"}
    assert [found.failure for found in ours if found.failure] == []


def test_a_nan_is_passed_on_or_refused_but_never_hidden(tuned):
    program, result = tuned
    (x, y), run = program.example_inputs[0], result.module()
    assert run(x, y * math.nan)[1].tolist() == [0, 0, 0]
    x = x.index_fill(3, torch.tensor(5), math.nan)
    try:
        outputs = run(x, y)
    except ValueError as refusal:
        assert "holds NaN or infinity" in str(refusal)
    else:
        assert torch.equal(outputs[0].isnan(), program.module()(x, y)[0].isnan())
