"""Int8 as its users get it."""

import json
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphlathe
from graphlathe.backends.native.lowering.codes import rounded_by_rows
from graphlathe.bundles.admission import InvalidInputs
from graphlathe.checking.verify import Checker
from graphlathe.ir.functional import functionalize
from graphlathe.jobs import quantized
from graphlathe.quantizing.accuracy import accuracy
from graphlathe.quantizing.emitting import standard
from tests.engine.harness import Net, conv, image, operators

INT8 = {"precision": "int8", "tuning_seconds": 0}
# So that no outcome rests on timing.
ALWAYS = {**INT8, "enable": ["quantize"]}


def residual():
    def forward(s, x):
        y = F.max_pool2d(s.a(x).relu(), 2)
        y = (s.c(s.b(y).relu()) + y).relu()
        return s.f(s.d(y).relu().mean((2, 3)))

    torch.manual_seed(0)
    layers = {name: conv(16, 16) for name in "bcd"}
    return Net(forward, a=conv(3, 16), **layers, f=nn.Linear(16, 10))


def calls(count=16):
    return [((image(3, 16, 1),), {}) for _ in range(count)]


def optimized(net, typical, **options):
    program = torch.export.export(net, typical[0][0] if typical else calls(1)[0][0])
    return graphlathe.optimize(program, calibration=typical, **options)


def error_of(run, net):
    others = [args for args, _ in calls()]
    with torch.no_grad():
        return accuracy([[net(*x)] for x in others], [[run(*x)] for x in others]).error


@pytest.mark.parametrize("format", ["native", "onnx", "pte", "pt2"])
def test_each_format_is_quantized_within_the_default_budget(format):
    net = residual()
    result = optimized(net, calls(), format=format, **ALWAYS)
    found = result.report.quantization
    assert found, result.report.notes
    assert (found.calibrated_on, found.measured_on, found.budget.error) == (12, 4, 0.03)
    assert all(layer.quantized for layer in found.layers) and len(found.layers) == 5
    assert 1e-4 < found.accuracy.error <= 0.03 and error_of(result.module(), net) < 0.03
    if format == "native":
        kernels = [kernel.name for kernel in result.report.breakdown.kernels]
        assert sum("int8" in name for name in kernels) == 5
        with pytest.raises(InvalidInputs, match="NaN"):
            result.module()(image(3, 16, 1) * math.nan)
    if format == "pt2":
        assert operators(result.program)["dequantize_per_channel"] == 5


def test_the_budget_is_met_by_keeping_the_sensitive_layer_in_float():
    torch.manual_seed(0)
    layers = {"fine": nn.Linear(32, 8), "coarse": nn.Linear(32, 8, bias=False)}
    # The large part that every input shares is what the second layer cancels.
    net = Net(lambda s, x: s.fine(x) + s.coarse(x + 300), **layers)
    with torch.no_grad():
        net.coarse.weight -= net.coarse.weight.mean(1, keepdim=True)
    typical = [((torch.randn(16, 32),), {}) for _ in range(8)]
    report = optimized(
        net, typical, target="edge", min_cosine=0.999, disable=["algebra"], **INT8
    ).report
    found = report.quantization
    assert [(x.module, x.quantized) for x in found.layers] == [("coarse", False), ("fine", True)]
    assert found.accuracy.cosine >= 0.999 and found.budget.error == 1
    (refusal,) = next(step for step in report.passes if step.name == "precision").refusals
    assert (refusal.module, refusal.detail) == ("coarse", "it would break the error budget")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "PyTorch runs a quantized graph more"),
        ({"target": "edge", "tolerance": 1e-7}, "no layer"),
    ],
)
def test_float32_is_delivered_with_the_reason(options, words):
    net = residual()
    result = optimized(net, calls(), **INT8, **options)
    assert result.report.quantization is None and words in " ".join(result.report.notes)
    assert error_of(result.module(), net) < 1e-5


def test_a_slower_result_is_not_delivered(monkeypatch):
    monkeypatch.setattr(
        quantized.Search, "_timed_savings", lambda s, _: dict.fromkeys(s._errors, 1)
    )
    paired = quantized.paired
    monkeypatch.setattr(quantized, "paired", lambda *_: paired([1.0] * 30, [2.0] * 30))
    net = residual()
    result = optimized(net, calls(), format="native", **INT8)
    assert "int8 ran at 0.50x" in " ".join(result.report.notes)
    assert error_of(result.module(), net) < 1e-5


def test_without_calibration_only_what_needs_none_is_done(tmp_path):
    torch.export.save(torch.export.export(residual(), calls(1)[0][0]), tmp_path / "model.pt2")
    command = "optimize model.pt2 -o out --format native --precision int8 --enable quantize"
    command += " --tuning-seconds 0 --report report.json --html report.html"
    shown = subprocess.check_output(
        [sys.executable, "-m", "graphlathe_cli", *command.split()], cwd=tmp_path, text=True
    )
    found = json.loads((tmp_path / "report.json").read_text())["quantization"]
    assert found["calibrated_on"] == 0 and [x["module"] for x in found["layers"]] == ["f"]
    assert "With no calibration data" in shown and "Top-1 agreement" in shown
    assert "Most sensitive layers" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("typical", "options", "words"),
    [
        (calls(2), ALWAYS, "at least 4 calls"),
        ([*calls(1), ((image(4, 16, 1),), {}), *calls(2)], ALWAYS, "refuses a calibration input"),
        (calls(4), {}, "goes with precision 'int8'"),
        (None, {"min_cosine": 0.9}, "go with precision 'int8'"),
        (None, {**INT8, "target": "cuda"}, "neither"),
    ],
)
def test_mistakes_are_explained(typical, options, words):
    with pytest.raises(graphlathe.InvalidOptions, match=words):
        optimized(residual(), typical, **options)


def quantized_upload(scale=0.02):
    def through(x, step, zero):
        grid = (step, zero, -128, 127, torch.int8)
        return standard.dequantize_per_tensor(standard.quantize_per_tensor(x, *grid), *grid)

    def forward(s, x):
        x = through(x, 0.03, 5)
        for codes in (s.first, s.second, s.third):
            weight = standard.dequantize_per_tensor(codes, 0.001, 0, -127, 127, torch.int8)
            x = through(F.conv2d(x, weight, padding=1).relu(), scale, -128)
        return x

    torch.manual_seed(0)
    names = ("first", "second", "third")
    return Net(
        forward, **{n: torch.randint(-127, 128, (16, 16, 3, 3)).to(torch.int8) for n in names}
    )


def test_a_quantized_upload_keeps_its_scales_and_runs_in_integers():
    net, x = quantized_upload(), image(16, 24, 1)
    result = graphlathe.optimize(torch.export.export(net, (x,)), format="native", tuning_seconds=0)
    assert sum("int8" in kernel.name for kernel in result.report.breakdown.kernels) == 3
    steps = (result.module()(x) - net(x)) / 0.02
    assert steps.abs().max() < 1.01 and (steps - steps.round()).abs().max() < 1e-3


def test_the_check_allows_one_step_and_no_wrong_scale():

    net, x = quantized_upload(), image(16, 24, 1)
    program = torch.export.export(net, (x,))
    checker = Checker(program, functionalize(program), None)
    checker.add(((x,), {}))
    assert checker.check(lambda: lambda x: net(x) + 0.02).max_error > 0
    with pytest.raises(graphlathe.VerificationFailed, match="differs"):
        checker.check(lambda: lambda x: net(x) * 1.2)


def test_a_saved_graph_with_grids_for_rows_is_checked_between_its_quantizers():
    def forward(s, x):
        return rounded_by_rows(s.b(s.a(x))) * 2

    net, x = Net(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64)), torch.randn(4000, 64)
    result = graphlathe.optimize(torch.export.export(net, (x,)), target="edge")
    assert result.report.verification.method == "regions"
