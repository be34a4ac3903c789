"""The CUDA rules on the CPU. cuDNN's operators get CPU kernels that follow their schemas."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from graphlathe import Options
from graphlathe.archive.reader import read
from graphlathe.archive.writer import write
from graphlathe.ir.functional import functionalize
from graphlathe.ir.program import Program
from graphlathe.passes import cuda
from graphlathe.passes.cuda import cuda_rules
from graphlathe.passes.layout import layout
from graphlathe.rewriting.context import Context, Traits


@pytest.fixture(autouse=True)
def cudnn_on_the_cpu():
    def relu(x, weight, bias, *settings):
        return F.conv2d(x, weight, bias, *settings).relu()

    def add_relu(x, weight, z, alpha, bias, *settings):
        return (F.conv2d(x, weight, bias, *settings) + alpha * z).relu()

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_relu", relu, "CPU")
    library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
    yield
    library._destroy()


class Net(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.function(self.layer(x), x)


@pytest.fixture
def rewritten(tmp_path):
    def apply(rule, net, shape=(2, 4, 6, 6), **options):
        x = torch.randn(shape)
        program = Program.open(functionalize(torch.export.export(net, (x,))), {})
        context = Context(Options(enable=[rule], **options), Traits(eager=True, on_gpu=True))
        cuda_rules(program.graph, context)
        fired = [event.rule for event in context.report.rewrites]
        layout(program.graph, context)
        write(program.export(), tmp_path / "result.pt2")
        result = read(tmp_path / "result.pt2").program
        torch.testing.assert_close(result.module()(x), net(x))
        return fired, result

    return apply


@pytest.mark.parametrize(
    ("layer", "shape", "padded"),
    [
        (nn.Conv2d(3, 5, 3, 2, 1), (2, 3, 6, 6), (8, 4, 3, 3)),
        (nn.Conv1d(4, 6, 3, bias=False), (2, 4, 6), (8, 4, 3)),
        (nn.Linear(7, 4), (2, 3, 7), (4, 8)),
        (nn.Conv2d(4, 8, 3), (2, 4, 6, 6), None),
        (nn.Conv2d(6, 6, 3, groups=2), (2, 6, 6, 6), None),
        (nn.ConvTranspose2d(3, 5, 3), (2, 3, 6, 6), None),
    ],
)
def test_channel_padding(rewritten, layer, shape, padded):
    fired, result = rewritten("channel-padding", layer, shape)
    assert fired == (["channel-padding"] if padded else [])
    assert (padded or layer.weight.shape) in [held.shape for held in result.state_dict.values()]


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda y, x: y.relu(), "cudnn_convolution_relu"),
        (lambda y, x: (x + y).relu(), "cudnn_convolution_add_relu"),
        (lambda y, x: (y + x).relu(), "cudnn_convolution_add_relu"),
        (lambda y, x: (y + y).relu(), None),
        (lambda y, x: (y + 1).relu(), None),
        (lambda y, x: (y + x[:, :1]).relu(), None),
        (lambda y, x: y.add(x, alpha=2).relu(), None),
        (lambda y, x: y.relu() * y, None),
    ],
)
def test_cudnn_fusion(rewritten, function, operator):
    fired, result = rewritten("cudnn-fusion", Net(function))
    assert fired == (["cudnn-fusion"] if operator else [])
    assert f"aten.{operator or 'convolution'}." in str(result.graph)


def test_a_portable_result_has_no_cudnn_operators(rewritten):
    assert rewritten("cudnn-fusion", Net(lambda y, x: y.relu()), portable=True)[0] == []


def test_a_relu_that_hides_nan_is_not_fused(rewritten, monkeypatch):
    monkeypatch.setattr(cuda, "_hides_nan", cuda._hides_nan.__wrapped__)
    monkeypatch.setattr(torch.Tensor, "relu", lambda x: x.nan_to_num().clamp(min=0))
    assert rewritten("cudnn-fusion", Net(lambda y, x: torch.relu(y)))[0] == []


def test_a_fused_result_can_be_traced_again(rewritten):
    _, result = rewritten("cudnn-fusion", Net(lambda y, x: (y + x).relu()))
    with FakeTensorMode():
        x, weight = torch.empty(2, 4, 6, 6, device="meta"), torch.empty(5, 4, 3, 3, device="meta")
        made = torch.cudnn_convolution_relu(x, weight, None, [2, 2], [1, 1], [1, 1], 1)
    assert made.shape == (2, 5, 3, 3)
    assert "cudnn_convolution_add_relu" in str(result.run_decompositions({}).graph)
