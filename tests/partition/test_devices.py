"""Partitions on real runtimes."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from graphlathe.errors import Unsupported
from tests.hard_cases import Parts
from tests.partition.support import X, reasons, sides, split, steps


def test_onnx_runtime_runs_what_it_can():
    pytest.importorskip("onnxscript")

    class Net(Parts):
        def forward(self, x):
            y = torch.special.i0(self.conv(x).tanh())
            return (y.reshape(x.shape[0], -1) * x.shape[3]).tanh()

    net = Net(conv=nn.Conv2d(3, 4, 2, 2))
    result = split(net, X, dynamic=({0: Dim.DYNAMIC, 3: Dim.DYNAMIC},), accelerator="onnxruntime")
    assert sides(result) == "afa"
    untried = (
        "on ONNX Runtime, special_i0 in float32 has not been shown to agree with PyTorch there"
    )
    assert all(why.startswith(untried) for why in reasons(result).values())
    assert "onnxruntime" in result.report.needs
    for step in steps(result)[::2]:
        assert (result.path / step["onnx"] / "model.onnx").exists()
    module, other = result.module(), torch.randn(3, 3, 4, 8)
    with torch.profiler.profile() as profiler:
        actual = module(other)
    torch.testing.assert_close(actual, net(other), rtol=1e-4, atol=1e-5)
    assert "aten::tanh" not in {event.name for event in profiler.events()}


def noisy(x):
    return (x.sin() + torch.rand_like(x)).cumsum(0).tanh()


def test_a_dry_run_for_cuda_needs_no_gpu():
    assert "random" in reasons(split(noisy, X, accelerator="cuda", dry_run=True))["aten.rand_like"]


def test_cuda_runs_its_partitions():
    if not torch.cuda.is_available():
        with pytest.raises(Unsupported, match="needs a CUDA device"):
            split(noisy, X, accelerator="cuda")
        return
    result = split(noisy, X, accelerator="cuda", unsupported=["cumsum"])
    assert [step["device"] for step in steps(result)][-3:] == ["cuda", "cpu", "cuda"]
    assert result.module()(X).is_cpu
