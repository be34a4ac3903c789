import subprocess
import sys

import pytest
import torch

import graphlathe
from graphlathe.report import Report
from tests.engine.harness import Net, Optimized, conv, image, operators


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
        with pytest.raises(graphlathe.InvalidOptions, match="overlaps an input"):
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


def test_own_inputs_are_checked_and_bad_ones_named(upload):
    calls = [((image(),), {}) for _ in range(3)]
    assert graphlathe.optimize(upload, inputs=calls).report.verification.cases == 10
    for bad, words in [(image().double(), "float32"), (image(size=7), r"shape \[2, 4, 6, 6\]")]:
        with pytest.raises(graphlathe.InvalidOptions, match=words):
            graphlathe.optimize(upload, inputs=[((bad,), {})])


def test_a_mistyped_rule_gets_a_suggestion(upload):
    with pytest.raises(graphlathe.InvalidOptions, match="did you mean 'conv-shuffle'"):
        graphlathe.optimize(upload, enable=["conv_shuffle"])


@pytest.mark.parametrize("batch", [0, 1])
def test_rules_settle_when_tuned_for_a_size_that_looks_absent(batch):
    net = Net(
        lambda s, x: s.f(x).view(*x.shape[:2], 2, 4).transpose(1, 2).sin(), f=torch.nn.Linear(8, 8)
    )
    sizes = ({0: torch.export.Dim("batch", min=0), 1: torch.export.Dim("length")},)
    done = Optimized(net, torch.randn(3, 5, 8), dynamic=sizes, shapes={"inputs_0": [batch, 8, 8]})
    done.holds(torch.randn(2, 3, 8))
