import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphlathe import Options
from graphlathe.functional import functionalize
from graphlathe.passes.onnx import for_onnx
from graphlathe.program import Program
from graphlathe.rewrite import Context


class Resize(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.settings = settings

    def forward(self, x):
        return F.interpolate(x, mode="bilinear", **self.settings)


@pytest.mark.parametrize(
    ("net", "rule"),
    [
        (nn.LayerNorm(5), "norm-rows"),
        (nn.LayerNorm([4, 5]), None),
        (nn.GroupNorm(2, 6, eps=0.1), "norm-by-channel"),
        (nn.GroupNorm(6, 6), "norm-by-channel"),
        (nn.Sequential(nn.Flatten(2), nn.GroupNorm(2, 6)), None),
        (Resize(scale_factor=8), "planar-resize"),
        (Resize(size=(11, 3)), "planar-resize"),
        (Resize(scale_factor=2.3), None),
        (Resize(scale_factor=2, align_corners=True), None),
        (nn.Sequential(Resize(scale_factor=2), nn.Conv2d(6, 2, 3)), None),
    ],
)
def test_rules_fire_or_decline_and_outputs_hold(net, rule):
    torch.manual_seed(0)
    for weight in net.parameters():
        nn.init.normal_(weight)
    sizes = ({0: torch.export.Dim("batch")},)
    upload = torch.export.export(net, (torch.randn(2, 6, 4, 5),), dynamic_shapes=sizes)
    program, context = Program.open(functionalize(upload), {}), Context(Options(), "cpu", "onnx")
    for_onnx(program.graph, context)
    assert [event.rule for event in context.report.rewrites] == ([rule] if rule else [])
    x = torch.randn(3, 6, 4, 5) + 10
    torch.testing.assert_close(program.export().module()(x), net(x), rtol=1e-4, atol=1e-4)
