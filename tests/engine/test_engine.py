import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import graphlathe
from graphlathe import measure, tuning
from graphlathe.report import Report
from tests.engine.harness import Net, Optimized, conv, image, operators


def network():
    layers = [
        conv(4, 16),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        conv(16, 16),
        nn.Flatten(),
        nn.Linear(576, 3),
    ]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def upload(tmp_path):
    torch.export.save(torch.export.export(network(), (image(),)), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def test_the_result_runs_in_stock_torch_without_graphlathe(upload, tmp_path):
    result = graphlathe.optimize(upload, tmp_path / "out.pt2", enable=["kernels"], threads=1)
    script = """
import sys, torch
sys.modules["graphlathe"] = None
upload, result = (torch.export.load(path) for path in sys.argv[1:])
args = result.example_inputs[0]
torch.testing.assert_close(result.module()(*args), upload.module()(*args))
"""
    subprocess.run([sys.executable, "-c", script, upload, result.path], check=True)
    report = Report.model_validate_json(result.report.model_dump_json())
    assert report.environment.threads == 1
    assert report.before.flops == 2 * (2 * 36 * 16 * 9 * (4 + 16) + 2 * 576 * 3)
    assert report.after.nodes == sum(operators(result.program).values())
    assert any("oneDNN" in need for need in report.needs)


def test_the_output_never_replaces_the_input(upload, tmp_path):
    before = upload.read_bytes()
    (link := tmp_path / "link.pt2").symlink_to(upload)
    for output in (upload, link):
        with pytest.raises(graphlathe.InvalidOptions, match="would replace the input"):
            graphlathe.optimize(upload, output)
    assert upload.read_bytes() == before


def test_portable_keeps_to_aten(upload):
    program = graphlathe.optimize(upload, portable=True, enable=["kernels"]).program
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    assert {node.target.namespace for node in calls} == {"aten"}


def test_backward_fails_loudly():
    net = Net(lambda s, x: s.c(x).relu() + x, c=conv())
    module = Optimized(net, image(), enable=["conv-kernel"]).program.module()
    assert list(module.parameters()) == []
    with pytest.raises(RuntimeError, match="not implemented"):
        module(image().requires_grad_()).sum().backward()


def test_training_mode_is_kept_and_the_callers_state_is_not_touched():
    net, x = network().train(), image()
    program = torch.export.export(net, (x,))
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    result = graphlathe.optimize(program, threads=1, enable=["kernels"])
    assert torch.equal(random_state, torch.get_rng_state())
    assert (threads, int(net[1].num_batches_tracked)) == (torch.get_num_threads(), 0)
    assert any("training mode" in note for note in result.report.notes)
    module = result.module()
    torch.testing.assert_close(module(x), net(x))
    torch.testing.assert_close(module.state_dict()["1.running_var"], net[1].running_var)


def test_own_inputs_are_checked_and_bad_ones_named(upload):
    calls = [((image(),), {}) for _ in range(3)]
    assert graphlathe.optimize(upload, inputs=calls).report.verification.cases == 5
    for bad, words in [(image().double(), "float32"), (image(size=7), r"shape \[2, 4, 6, 6\]")]:
        with pytest.raises(graphlathe.InvalidOptions, match=words):
            graphlathe.optimize(upload, inputs=[((bad,), {})])


def test_a_mistyped_rule_gets_a_suggestion(upload):
    with pytest.raises(graphlathe.InvalidOptions, match="did you mean 'conv-shuffle'"):
        graphlathe.optimize(upload, enable=["conv_shuffle"])


def test_a_slower_result_is_delivered_only_on_request(upload, monkeypatch):
    monkeypatch.setattr("graphlathe.job.interleave", lambda *_: [[1.0] * 9, [2.0] * 9])
    automatic = graphlathe.optimize(upload, tuning_seconds=0)
    assert operators(automatic.program) == operators(torch.export.load(upload))
    assert any("unchanged" in note for note in automatic.report.notes)
    requested = graphlathe.optimize(upload, tuning_seconds=0, enable=["kernels"]).report
    assert "As requested, it takes 2.00x the upload's time." in requested.notes


def test_choices_are_timed_once_and_then_cached(upload, monkeypatch):
    races = []

    def last_one_wins(calls, *args, **kwargs):
        races.append(len(calls))
        return [[1 / (1 + place)] * 5 for place in range(len(calls))]

    monkeypatch.setattr(tuning, "interleave", last_one_wins)
    first = graphlathe.optimize(upload, enable=["dead-code"]).report
    count = len(races)
    second = graphlathe.optimize(upload, enable=["dead-code"], tuning_seconds=0).report
    assert count == len(races) > 0
    assert [step.rewrites for step in first.passes] == [step.rewrites for step in second.passes]
    assert "timing shows no gain" in [e.detail for s in first.passes for e in s.refusals]


def test_the_interval_comes_from_the_sign_test():
    timing = measure.paired([float(n) for n in range(1, 21)], [1.0] * 20)
    assert (timing.speedup, timing.interval, timing.before.p90_ms) == (10.5, (6, 15), 18)
    assert measure.paired([0.9, 1.1] * 10, [1.0] * 20).verdict == "no gain"


def test_layout_copies_are_those_that_pytorch_executes():
    report = Optimized(Net(lambda s, x: x.mT.contiguous().sin().mT.contiguous()), image()).report
    assert report.before.layout_copies.model_dump() == {"count": 2, "bytes": 2 * 4 * 288}
    assert report.after.layout_copies.count == 0


def test_shapes_that_depend_on_the_data_pass_through():
    net = Net(
        lambda s, x: s.f((y := s.c(x).flatten(2))[y[..., 0] > 0]).relu(),
        c=conv(),
        f=nn.Linear(36, 2),
    )
    Optimized(net, image(), enable=["kernels"]).holds(image())


def test_an_input_may_have_the_name_of_a_builtin():
    x = image()
    done = Optimized(nn.Sequential(conv()), x, channels_last=["input"], check=False)
    torch.testing.assert_close(done.program.module()(x.permute(0, 2, 3, 1)), done.module(x))
    Optimized(nn.Sequential(nn.ReLU(inplace=True), conv()), x)


@pytest.mark.parametrize("registered", [True, False])
def test_a_cache_that_is_written_under_another_name_carries_over(registered):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.holder = types.SimpleNamespace(cache=torch.zeros(4))
            if registered:
                self.register_buffer("cache", self.holder.cache, persistent=False)

        def forward(self, x):
            return self.holder.cache.add_(x) * 2

    program = torch.export.export(Cached(), (torch.ones(4),))
    module = graphlathe.optimize(program, target="edge").module()
    assert [int(module(torch.ones(4))[0]) for _ in range(3)] == [2, 4, 6]


def test_gathering_windows_is_not_a_transpose(monkeypatch):
    def product_if_offered(self, key, versions, bench=None):
        return "oneDNN matrix product" if "oneDNN matrix product" in versions else None

    monkeypatch.setattr(tuning.Tuner, "choose", product_if_offered)
    done = Optimized(nn.Sequential(conv(4, 64)), image())
    assert done.operators["unfold"] == 2
    assert done.report.after.transposes == done.report.before.transposes
