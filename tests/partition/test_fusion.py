"""Classifying operators, growing groups, and running their kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import graphlathe
from graphlathe.backends.aoti import load as aoti
from graphlathe.errors import InvalidOptions, Unsupported
from graphlathe.partition import FusionRules, Kind, fusion_rules, groups
from tests.archive.files import Function
from tests.partition.support import split
from tests.support import require_program

X = torch.linspace(-2, 2, 96).reshape(2, 6, 8)


def kinds(rules, function):
    return list(rules.kinds(torch.export.export(Function(function), (X,))).values())


def grouped(function, *args, **options):
    options = {"accelerator": "fuser", "dry_run": True, "disable": ["simplify"], **options}
    found = split(function, *(args or [X]), **options).report.split.groups
    return [(group.kind, " ".join(name[5:] for name in group.operators)) for group in found]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (F.gelu, Kind.ELEMENTWISE),
        (torch.relu_, Kind.ELEMENTWISE),
        (lambda x: x.mean(1), Kind.REDUCTION),
        (lambda x: torch.var_mean(x, 1), Kind.REDUCTION),
        (lambda x: x.sum_to_size(6, 1), Kind.REDUCTION_TO_SIZE),
        (lambda x: F.layer_norm(x, [8]), Kind.NORMALIZATION),
        (lambda x: x.softmax(1), Kind.NORMALIZATION),
        (lambda x: x.cumsum(1), Kind.NOT_FUSIBLE),
        (torch.rand_like, Kind.NOT_FUSIBLE),
        (lambda x: x * 1j, Kind.NOT_FUSIBLE),
    ],
)
def test_built_in_kinds(function, kind):
    assert set(kinds(FusionRules(), function)) == {kind}


def test_rules_and_switches():
    def function(x):
        return x.sin().cos().flip(0).flip(1)

    rules, on, off = FusionRules(), Kind.ELEMENTWISE, Kind.NOT_FUSIBLE
    rules.register(torch.ops.aten.flip, lambda node: on if node.args[1] == [0] else off)
    assert kinds(rules, function) == [on, on, on, off]
    rules.disable("aten.sin")
    assert kinds(rules, function) == [off, on, on, off]
    rules.disable(Kind.ELEMENTWISE)
    rules.enable(torch.ops.aten.sin.default)
    assert kinds(rules, function) == [on, off, off, off]
    rules.enable("elementwise")
    assert kinds(rules, function) == [on, on, on, off]
    with pytest.raises(InvalidOptions, match="did you mean 'reduction'"):
        rules.disable("reductoin")


def test_a_group_and_the_traffic_that_it_saves():
    result = split(lambda x: x.sin().cos().tanh(), X, accelerator="fuser", dry_run=True)
    (group,) = result.report.split.groups
    assert (group.kind, group.bytes_saved) == ("elementwise", 4 * X.nbytes)


def test_a_reduction_joins_what_feeds_it_and_what_follows():
    assert grouped(lambda x: x * x.sin().sum(-1, keepdim=True).rsqrt()) == [
        ("reduction", "sin sum rsqrt mul")
    ]


def test_reductions_over_other_axes_are_other_groups():
    assert grouped(lambda x: x.sin().softmax(1).cos().softmax(2).tanh()) == [
        ("normalization", "sin softmax cos"),
        ("normalization", "softmax tanh"),
    ]


def test_strides_from_the_samples_part_groups():
    def function(x, y):
        return x.sin().cos() + y.exp().erf()

    transposed = X.transpose(1, 2).contiguous().transpose(1, 2)
    assert len(grouped(function, X, X.clone(), portable=True, disable=["layout"])) == 1
    assert len(grouped(function, X, transposed, portable=True, disable=["layout"])) == 2


def test_a_group_never_closes_a_cycle():
    def function(x):
        y = x.sin().cos()
        return (y + y.cumsum(0)).tanh()

    assert grouped(function) == [("elementwise", "sin cos"), ("elementwise", "add tanh")]


def test_a_long_chain_is_cut(monkeypatch):
    monkeypatch.setattr(groups, "MOST_OPERATORS", 2)
    assert [ops for _, ops in grouped(lambda x: x.sin().cos().exp().erf())] == [
        "sin cos",
        "exp erf",
    ]


def test_switches_reach_a_job():
    def function(x):
        return x.sin().cos().sum(1).exp().erf().flip(0)

    apart = [("elementwise", "sin cos"), ("elementwise", "exp erf")]
    assert grouped(function, unsupported=["reduction"]) == apart
    assert grouped(function, unsupported=["aten.sum"]) == apart
    fusion_rules.register("aten.flip", Kind.ELEMENTWISE)
    assert grouped(function) == [("reduction", "sin cos sum exp erf flip")]


def test_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Unsupported, match="needs a C\\+\\+ compiler"):
        split(lambda x: x.sin().cos(), X, accelerator="fuser")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return ((x * self.scale).softmax(-1) + x / x.shape[0]).cumsum(0)


def test_kernels_are_shared_and_other_inputs_run_uncompiled(monkeypatch):
    require_program("g++")
    model = nn.Sequential(Layer(), Layer())
    result = split(model, X[0], dynamic=({0: Dim.DYNAMIC},), accelerator="fuser")
    found = result.report.split.groups
    assert (len(found), len(list(result.path.glob("kernel_*")))) == (2, 1)
    assert all(group.kernel and group.bytes_saved for group in found)

    calls, start = [], aoti.start

    def counting(*args):
        kernel = start(*args)
        return lambda inputs: calls.append(1) or kernel(inputs)

    monkeypatch.setattr(aoti, "start", counting)
    loaded = graphlathe.load(result.path)
    for x in X[1], torch.randn(9, 8):
        with torch.no_grad():
            torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-5)
        assert len(calls) == len(found)


def test_a_group_may_read_an_input_with_the_name_of_a_builtin():
    model = nn.Sequential(nn.Softmax(-1), nn.Tanh())
    assert len(split(model, X[0], accelerator="fuser", dry_run=True).report.split.groups) == 1
