"""Programs exported on ordinary values, called with the values that break careless rewrites."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphlathe
from graphlathe import InvalidOptions, LimitExceeded
from graphlathe.ir.tracing import trace
from graphlathe.limits import Limits
from graphlathe.profile import Profile
from tests.engine.harness import Net, Optimized, conv, image
from tests.engine.test_verification import with_pass

TARGETS = pytest.mark.parametrize("target", ["cpu", "edge"])


@TARGETS
def test_a_guard_constant_survives(target):
    done = Optimized(
        Net(lambda s, x: ((x + 1 + 1e-8).log(), x + 1 + 1e-8)), torch.rand(1), target=target
    )
    logarithm, plain = done.result.module()(torch.tensor([-1.0]))
    assert (logarithm.item(), plain.item()) == pytest.approx((-18.420681, 1e-8), rel=1e-6, abs=0)


@TARGETS
@pytest.mark.parametrize(
    ("centre", "spread"), [(5000, 0.1), (5000, 1000), (100, 0.01), (0.5, 1e-4)]
)
def test_a_centre_cancels_no_digits(target, centre, spread):
    net = Net(lambda s, x: s.f((x - centre) / spread), f=nn.Linear(16, 4, bias=False))
    done = Optimized(net, torch.randn(8, 16), target=target)
    x = centre + min(spread, 1) * torch.randn(8, 16)
    with torch.no_grad():
        expected = net(x)
    assert (done.result.module()(x) - expected).abs().max() < 1e-6 * expected.abs().max()


def test_image_normalization_in_pixels_still_folds():
    parts = {"m": torch.tensor([123.7, 116.3, 103.5]).view(3, 1, 1), "c": conv(3, 8, padding=0)}
    done = Optimized(Net(lambda s, x: s.c((x - s.m) / 58), **parts), 255 * torch.rand(1, 3, 6, 6))
    assert done.operators["sub"] == done.operators["div"] == 0


@TARGETS
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("causal", [False, True])
def test_a_hidden_key_stays_hidden(target, poison, causal):
    hidden = torch.ones(5, 5).triu(1).bool() if causal else torch.arange(5) == 4
    net = Net(lambda s, q, k, v, m: (q @ k.mT).masked_fill(m, -math.inf).softmax(-1) @ v)
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    done = Optimized(net, q, k, v, hidden, target=target)
    k[..., 4, :] = poison
    torch.testing.assert_close(
        done.result.module()(q, k, v, hidden)[..., :4, :], net(q, k, v, hidden)[..., :4, :]
    )


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.masked_fill(x == 0, 1),
        lambda x: x.clamp(-500, 500),
        lambda x: x + (x[..., :1] == x[..., 1:2]),
    ],
    ids=["zeros", "huge values", "ties"],
)
def test_the_check_finds_a_pass_that_is_wrong_only_on_awkward_values(monkeypatch, wrong):
    def run(graph, context):
        (node,) = graph.fx.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
        with graph.before(node):
            node.update_arg(0, trace(graph, wrong, node.args[0]))

    with_pass(monkeypatch, run)
    program = torch.export.export(Net(lambda s, x: -x), (torch.randn(4, 8),))
    report = graphlathe.optimize(program, target="edge").report
    assert ["awkward input" in step.rolled_back for step in report.passes if step.rolled_back] == [
        True
    ]


def test_ill_conditioning_on_awkward_values_rolls_back_no_sound_pass():
    net = Net(
        lambda s, x: F.layer_norm(s.c(x), [8, 8], eps=1e-12), c=conv(8, 8, padding=0, bias=False)
    )
    assert Optimized(net, image(8, 10), enable=["winograd"]).fired("winograd")


@pytest.mark.parametrize("slots", [2, 16])
@pytest.mark.parametrize("options", [{}, {"runtimes": ["onnxruntime"]}], ids=["pt2", "bundle"])
def test_a_buffer_that_fills_up_is_rewound(slots, options):
    def remember(s, x):
        s.slots.index_copy_(0, s.count, x[None])
        s.count.add_(1)
        return s.slots.sum(0)

    net = Net(remember, slots=torch.zeros(slots, 3), count=torch.zeros(1, dtype=torch.int64))
    result = graphlathe.optimize(
        torch.export.export(net, (torch.randn(3),)), tuning_seconds=0, **options
    )
    run = result.module()
    assert [run(torch.ones(3))[0].item() for _ in range(slots)] == list(range(1, slots + 1))
    with pytest.raises((IndexError, ValueError), match=r"out of bounds|outside its table"):
        run(torch.ones(3))


@TARGETS
@pytest.mark.parametrize("channels", [1, 3])
def test_inputs_that_are_channels_last_in_memory(target, channels):
    x, net = torch.randn(2, 4, 6, channels).permute(0, 3, 1, 2), conv(channels, 4)
    done = Optimized(net, x, target=target, inputs=[((x,), {}), ((x.contiguous(),), {})])
    assert done.result.module()(x).stride() == net(x).stride()


@TARGETS
@pytest.mark.parametrize("head", [F.linear, lambda x, w: x @ w.T * 0.5])
def test_tied_weights_stay_tied(target, head):
    parts = {"table": nn.Embedding(4000, 16), "norm": nn.LayerNorm(16)}
    net = Net(lambda s, ids: head(s.norm(s.table(ids)), s.table.weight), **parts)
    report = Optimized(net, torch.arange(6)[None], target=target).report
    assert report.after.size_bytes < 1.01 * report.before.size_bytes


def test_layers_that_share_a_weight_still_do():
    report = Optimized(
        Net(lambda s, x: s.f(s.f(x).tanh()), f=nn.Linear(64, 64)), torch.randn(64, 64)
    ).report
    assert report.after.size_bytes < 1.1 * report.before.size_bytes


def test_an_unchanged_upload_loses_its_source_paths_too(upload, monkeypatch):
    monkeypatch.setattr("graphlathe.jobs.plain._slower", lambda delivery: True)
    result = graphlathe.optimize(upload, strip_source=True, tuning_seconds=0)
    assert b".py" in upload.read_bytes() and b".py" not in result.path.read_bytes()


def test_a_profile_lowers_precision_or_keeps_the_bound():
    program = torch.export.export(nn.Linear(8, 8), (torch.randn(2, 8),))
    split = {"accelerator": "example-npu", "precision": "fp16"}
    lowered = graphlathe.optimize(program, **split).report
    assert (
        lowered.verification.max_error > 1e-5
        and lowered.after.size_bytes < lowered.before.size_bytes
    )
    kept = graphlathe.optimize(program, disable=["lower-precision"], **split).report
    assert kept.verification.bound <= 1e-4
    with pytest.raises(InvalidOptions, match="has no bfloat16"):
        graphlathe.optimize(program, accelerator="example-npu", precision="bf16")


def test_quoted_numbers_in_a_profile_are_numbers():
    limits = {"aten.conv2d": {"arguments": {"dilation": {"one_of": ["1", "True", "reflect"]}}}}
    profile = Profile.model_validate({"name": "mine", "limits": limits})
    assert profile.limits["aten.conv2d"].arguments["dilation"].one_of == [1, True, "reflect"]


def test_limits_hold_for_input_files_and_for_loading(upload, tmp_path):
    torch.save([torch.zeros(1).expand(2**20, 4, 6, 6)], tmp_path / "inputs.pt")
    with pytest.raises(LimitExceeded, match="tensor_bytes"):
        graphlathe.optimize(
            upload, inputs=tmp_path / "inputs.pt", limits=Limits(tensor_bytes=2**20)
        )
    with pytest.raises(LimitExceeded, match="nodes"):
        graphlathe.load(upload, limits=Limits(nodes=2))


def test_a_result_with_custom_operators_loads(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('doubling::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return x * 2\n"
        "twice.register_fake(torch.empty_like)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    twice = __import__("doubling").twice
    result = graphlathe.optimize(torch.export.export(Net(lambda s, x: twice(x)), (torch.ones(1),)))
    assert graphlathe.load(result.path, custom_ops=["doubling"])(torch.ones(1)).item() == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runtimes": ["openvno"]}, "did you mean 'openvino'"),
        ({"runtimes": ["aoti"], "format": "onnx"}, "does not make format 'onnx'"),
        ({"tolerance": 1e308}, "at most 1"),
    ],
)
def test_options_that_cannot_hold(options, words):
    with pytest.raises(InvalidOptions, match=words):
        graphlathe.Options.parse(options)
