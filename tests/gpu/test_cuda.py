"""Run on any CUDA host with `pytest tests/gpu`."""

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import graphlathe
from graphlathe.bundles.gpu import MOST_GRAPHS, Graphed
from graphlathe.support.float32 import float32_math
from tests.hard_cases import CASES
from tests.runtimes.support import (
    Small,
    assert_behaves_like,
    export_case,
    small_call,
    small_program,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def odd_channels():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 21, 3), nn.ReLU(), nn.Conv2d(21, 16, 3), nn.ReLU()).eval()
    x = torch.randn(4, 3, 32, 32)
    return torch.export.export(net, (x,)), x.cuda()


@pytest.mark.parametrize("name", CASES)
def test_hard_cases_move_to_the_gpu_with_no_pass_left_out(name):
    result = graphlathe.optimize(export_case(name), target="cuda", tuning_seconds=2)
    assert [step.name for step in result.report.passes if step.rolled_back] == []
    assert result.report.environment.hardware == torch.cuda.get_device_name()
    _, args, kwargs, _ = CASES[name]()
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
    assert pytree.tree_leaves(result.module()(*args, **kwargs))[0].is_cuda


@pytest.mark.parametrize("format", ["aoti", "fastest"])
def test_compiled_results_match_at_other_sizes(format):
    result = graphlathe.optimize(small_program(), target="cuda", format=format, tuning_seconds=0)
    compiled = [found for found in result.report.candidates if found.runtime == "aoti"]
    assert [found.failure for found in compiled] == [None] * 4
    with float32_math(False, False):
        for batch in (1, 7):
            assert_behaves_like(result.module(), Small().cuda(), *small_call(batch, "cuda"))


@pytest.mark.parametrize("rule", ["channel-padding", "cudnn-fusion"])
def test_cuda_rules_fire_and_hold(rule):
    program, x = odd_channels()
    result = graphlathe.optimize(program, target="cuda", enable=[rule])
    assert rule in {event.rule for step in result.report.passes for event in step.rewrites}
    expected = program.module()(x.cpu())
    with float32_math(False, False):
        torch.testing.assert_close(result.module()(x).cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_lower_precision_stays_within_its_budget(precision):
    program, x = odd_channels()
    result = graphlathe.optimize(program, target="cuda", precision=precision)
    expected = program.module()(x.cpu())
    error = (result.module()(x).cpu() - expected).abs().max() / expected.abs().max()
    assert error <= result.report.verification.bound


def test_graphs_return_fresh_results_for_any_number_of_shapes():
    doubled = Graphed(lambda inputs: [inputs[0] * 2])
    inputs = [torch.randn(1 + turn // 2, device="cuda") for turn in range(2 * MOST_GRAPHS + 4)]
    results = [doubled([x])[0] for x in inputs]
    torch.testing.assert_close(results, [x * 2 for x in inputs])
    assert len(doubled.graphs) == MOST_GRAPHS


def test_cudnn_fusion_passes_a_nan_on():
    program, x = odd_channels()
    result = graphlathe.optimize(program, target="cuda", enable=["cudnn-fusion"])
    x[0, 0, 9, 9] = torch.nan
    assert result.module()(x)[0, :, 9, 9].isnan().all()
