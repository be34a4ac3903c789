"""Splitting for an accelerator, through `graphlathe.optimize`."""

import pytest
import torch
from torch import nn

import graphlathe
from benchmarks.partition import random_unsupported
from graphlathe.backends.split import load as runtime
from graphlathe.errors import InvalidOptions, VerificationFailed
from tests.hard_cases import CASES, Parts
from tests.partition.support import X, operators, reasons, sides, split
from tests.runtimes.support import assert_behaves_like, export_case


@pytest.mark.parametrize("name", CASES)
def test_hard_cases_under_random_unsupported_operators(name):
    program, seed = export_case(name), list(CASES).index(name)
    result = graphlathe.optimize(
        program,
        unsupported=(unsupported := random_unsupported(program, seed)),
        target=["cpu", "edge"][seed % 2],
        tuning_seconds=0,
    )
    assert not [step.name for step in result.report.passes if step.rolled_back]
    assert not set(unsupported) & {op for ops in operators(result, "accelerator") for op in ops}
    module, args, kwargs, _ = CASES[name]()
    assert_behaves_like(graphlathe.load(result.path), module, args, kwargs)


def test_the_report_of_a_dry_run(tmp_path):
    class Net(Parts):
        def forward(self, x):
            ordered = self.first(x).sort(-1).values
            return self.last(ordered.cumsum(1).relu()).erf()

    net = Net(first=nn.Linear(5, 8), last=nn.Linear(8, 2))
    result = split(net, X, unsupported=["aten.sort", "erf", "aten.topk"], dry_run=True)
    report = result.report.split
    assert result.path is result.report.timing is None
    assert sides(result) == "afaf"
    assert report.flops.covered == report.flops.total == 2 * 24 * (5 * 8 + 8 * 2)
    assert report.nodes.total - report.nodes.covered == len(report.fallbacks)
    assert reasons(result)["aten.sort"] == "aten.sort is marked unsupported"
    assert [(b.source, b.target, b.bytes) for b in report.boundaries] == [
        ("inputs", "accelerator_0", 480),
        ("accelerator_0", "fallback_1", 768),
        ("fallback_1", "accelerator_2", 768),
        ("accelerator_2", "fallback_3", 192),
    ]
    assert [p.weight_bytes for p in report.partitions] == [4 * 48, 0, 4 * 18, 0]
    best = report.missing_operators[0]
    assert (best.operator, best.partitions_saved, best.bytes_saved) == ("aten.sort", 1, 1536)
    assert any("aten.topk" in note for note in result.report.notes)
    assert {node.group for node in result.report.graphs.after} > {"fallback_1", "accelerator_2"}


@pytest.mark.parametrize(
    "written", ["aten.add", "aten.add_", "torch.ops.aten.add.Tensor", "aten::add"]
)
def test_a_name_covers_overloads_and_the_in_place_form(written):
    result = split(lambda x: (x.sin() + x).add_(1).cos(), X, unsupported=[written])
    assert operators(result, "fallback") == [["aten.add", "aten.add"]]


@pytest.mark.parametrize(
    ("forced", "expected"), [("aten.batch_norm",) * 2, ("1", "aten.batch_norm"), ("aten.relu",) * 2]
)
def test_a_forced_operator_is_not_fused_or_decomposed_away(forced, expected):
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
    result = split(net, X, unsupported=[forced], target="edge")
    assert operators(result, "fallback") == [[expected]]
    assert result.report.split.fallbacks[0].module == ("2" if forced == "aten.relu" else "1")


def test_a_module_path_covers_its_children_but_not_its_namesakes():
    class Net(Parts):
        def forward(self, x):
            return self.head2(self.head[1](self.head[0](x)))

    net = Net(head=nn.ModuleList([nn.Tanh(), nn.Sigmoid()]), head2=nn.Softplus())
    result = split(net, X, unsupported=["head"])
    assert operators(result, "fallback") == [["aten.tanh", "aten.sigmoid"]]
    with pytest.raises(InvalidOptions, match="did you mean 'head2'"):
        split(net, X, unsupported=["haed2"])
    with pytest.raises(InvalidOptions, match=r"did you mean 'aten\.sigmoid'"):
        split(net, X, unsupported=["aten.sigmiod"])


def test_a_forced_operator_inside_a_branch_takes_the_whole_cond():
    def function(x):
        return torch.cond(x.sum() > 0, torch.erf, torch.cos, (x.sin(),)).tanh()

    assert "aten.erf" in reasons(split(function, X, unsupported=["aten.erf"]))["cond"]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_wrong_split_is_never_delivered(monkeypatch, quantized):
    """A quantized graph passes region by region, which must not excuse its split."""

    class Net(Parts):
        def forward(self, x):
            y = self.norm(self.conv(x)).relu()
            return (y * 3e3).round() % 2 if quantized else y

    torch.manual_seed(0)
    net = Net(conv=nn.Conv2d(3, 16, 3), norm=nn.BatchNorm2d(16, eps=0.3))
    x = torch.randn(2, 3, 32, 32)
    method = split(net, x, unsupported=["relu"]).report.verification.method
    assert method == ("regions" if quantized else "outputs")
    weights_of = runtime.weights_of
    monkeypatch.setattr(runtime, "weights_of", lambda part: [w * 1.01 for w in weights_of(part)])
    with pytest.raises(VerificationFailed, match="differs"):
        split(net, x, unsupported=["relu"])


def test_the_minimum_partition_size():
    def function(x):
        return x.sin().cos().cumsum(0).tanh().cumsum(1).exp().erf()

    assert sides(split(function, X, unsupported=["cumsum"], dry_run=True)) == "afafa"
    result = split(function, X, unsupported=["cumsum"], min_partition_size=2)
    assert sides(result) == "afa"
    assert reasons(result)["aten.tanh"] == "its partition would have 1 of the 2 operators required"


def test_transposes_stay_with_the_convolutions_that_need_them():
    class Net(Parts):
        def forward(self, nhwc):
            y = self.wide(nhwc.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).tanh()
            return self.narrow(y.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    net = Net(wide=nn.Conv2d(5, 4, 3, 3), narrow=nn.Conv2d(4, 4, 1))
    result = split(net, X.repeat(1, 3, 3, 1), accelerator="example-npu", target="edge")
    assert reasons(result)["aten.convolution"] == "its stride is 3, above 2"
    assert sides(result) == "fa"
    for side in "fallback", "accelerator":
        (calls,) = operators(result, side)
        assert calls.index("aten.permute") < calls.index("aten.convolution")
