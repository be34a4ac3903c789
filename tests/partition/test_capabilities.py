"""What a profile allows, and how a program is respelled to fit it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from graphlathe.catalog.rules import RULES
from graphlathe.errors import InvalidOptions
from graphlathe.jobs.splitting import accelerate
from tests.partition.support import X, operators, profile, reasons, sides, split


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"operators": ["aten.relu"]}, "the profile lacks aten.convolution"),
        ({"unsupported": ["conv2d"]}, "the profile lacks aten.convolution"),
        ({"dtypes": ["fp16"]}, "it has a float32 tensor"),
        ({"max_rank": 3}, "it has a tensor of rank 4, above 3"),
        ({"dynamic_shapes": False}, "it has a dynamic shape"),
        ({"limits": {"conv2d": {"ranks": [3]}}}, "its input has rank 4, not one of [3]"),
        ({"limits": {"conv2d": {"arguments": {"groups": {"min": 2}}}}}, "its groups is 1, below 2"),
        (
            {"limits": {"conv2d": {"arguments": {"weight": {"max_shape": [1, 3]}}}}},
            "its weight has shape [4, 3, 2, 2], past [1, 3]",
        ),
        (
            {"limits": {"conv2d": {"arguments": {"input": {"constant": True}}}}},
            "its input depends on the inputs",
        ),
        ({"limits": {"conv2d": {"arguments": {"weight": {"constant": True}}}}}, None),
        ({"dtypes": ["int8"], "limits": {"conv2d": {"dtypes": ["float32"]}}}, None),
        ({"operators": ["aten.conv2d"]}, None),
    ],
    ids=str,
)
def test_each_part_of_a_profile(fields, reason):
    options = {"accelerator": profile(**fields), "dry_run": True}
    result = split(nn.Conv2d(3, 4, 2), X, dynamic=({0: Dim.DYNAMIC},), **options)
    assert reasons(result).get("aten.convolution") == reason


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"operators": ["relu", "aten.conv2D"]}, r"operators, item 2: .* mean 'aten\.conv2d'"),
        ({"limits": {"conv2d": {"arguments": {"strides": {}}}}}, "did you mean 'stride'"),
    ],
)
def test_a_misspelled_name_in_a_profile(fields, message):
    with pytest.raises(InvalidOptions, match=message):
        split(torch.relu, X, accelerator=profile(**fields))


def test_an_operator_keeps_the_spelling_that_the_profile_has():
    def function(x):
        return torch.mul(*x.transpose(1, 2).split(2, 1))

    listed = ["transpose", "split", "mul"]
    result = split(function, X, accelerator=profile(operators=listed))
    assert sides(result) == "a"


def test_a_rewrite_that_needs_a_missing_operator_is_left_out():
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 2))
    result = split(net, X, accelerator=profile(operators=["conv2d", "relu"]), target="edge")
    assert sides(result) == "a"
    assert operators(result, "accelerator") == [["aten.conv2d", "aten.relu", "aten.conv2d"]]
    assert any("left out" in note for note in result.report.notes)


def test_the_passes_that_may_be_left_out_exist():
    assert {"layout"}.union(*accelerate._RESHAPING_PASSES) <= set(RULES)


SIMPLE = "add mul div sum amax mean exp erf tanh sigmoid clamp pow softplus reshape mm bmm clone"


COMPOUND = {
    "aten.silu": F.silu,
    "aten.mish": F.mish,
    "aten.gelu": lambda x: F.gelu(x) + F.gelu(x.exp(), approximate="tanh"),
    "aten.hardswish": F.hardswish,
    "aten.leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "aten.softmax": lambda x: x.softmax(1),
    "aten.layer_norm": lambda x: F.layer_norm(x, [4, 5], x[0, 0], x[0, 1]),
    "aten.sub": lambda x: torch.sub(x, x.exp(), alpha=2),
    "aten.linear": lambda x: F.linear(x, X[0, 0], X[0, 0, :, 0]),
    "aten.matmul": lambda x: x @ x.reshape(2, 3, 5, 4),
    "aten.adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 1),
}


def test_exact_decompositions_make_operators_supported():
    def function(x):
        return [compute(x * (index + 2)) for index, compute in enumerate(COMPOUND.values())]

    listed = profile(operators=[*SIMPLE.split(), "select"])
    result = split(function, X, accelerator=listed, disable=["simplify"])
    assert {each.operator for each in result.report.split.decompositions} >= COMPOUND.keys()
    assert not result.report.split.fallbacks
    assert {op[5:] for op in operators(result, "accelerator")[0]} <= set(listed.operators)
    assert result.report.verification.max_error < 1e-5


@pytest.mark.parametrize(
    ("x", "listed", "forced"),
    [(X, "mul", []), (X, SIMPLE, ["aten.silu"]), (X, SIMPLE, ["sigmoid"]), (X.half(), SIMPLE, [])],
    ids=["a part is missing", "forced", "a part is forced", "each step would round"],
)
def test_no_decomposition(x, listed, forced):
    result = split(F.silu, x, accelerator=profile(operators=listed.split()), unsupported=forced)
    assert operators(result, "fallback")[0][0] == "aten.silu"
    assert not result.report.split.decompositions
