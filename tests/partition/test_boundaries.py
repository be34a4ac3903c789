"""What may cross between partitions, and where the boundary falls."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.partition.support import X, operators, profile, programs, sides, split


def test_a_tuple_stays_with_the_readers_of_its_items():
    def function(x):
        best, where = x.sin().topk(2)
        return best.cos() + where

    result = split(function, X, unsupported=["aten.topk"])
    assert sides(result) == "afa"
    for program in programs(result, "accelerator"):
        given = program.graph.find_nodes(op="placeholder")
        assert all(isinstance(node.meta["val"], torch.Tensor) for node in given)


def pooled_and_reshaped(x):
    y = F.max_pool2d(x.sin(), 2).cumsum(1)
    return y.reshape(x.shape[0], -1).cos() * x.shape[3]


@pytest.mark.parametrize("boundary", [["tensor"], ["tensor", "scalar"]])
def test_a_size_is_recomputed_unless_the_profile_lets_numbers_cross(boundary, monkeypatch):
    result = split(
        pooled_and_reshaped,
        X,
        dynamic=({0: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
        unsupported=["aten.cumsum"],
        accelerator=profile(boundary=boundary),
    )
    given = programs(result, "accelerator")[-1].graph.find_nodes(op="placeholder")
    numbers = [node for node in given if not isinstance(node.meta["val"], torch.Tensor)]
    handling = {value.handling for value in result.report.split.non_tensors}
    assert bool(numbers) == ("passed" in handling) == ("scalar" in boundary)
    assert "recomputed" in handling

    other = torch.randn(5, 3, 4, 9)
    torch.testing.assert_close(result.module()(other), pooled_and_reshaped(other))
    # The manifest's own recipe, in stock torch.
    monkeypatch.chdir(result.path)
    scope = {"inputs": [other]}
    exec(json.loads((result.path / "manifest.json").read_text())["usage"], scope)
    torch.testing.assert_close(scope["results"], [pooled_and_reshaped(other)])


def test_a_derived_size_and_a_number_as_inputs():
    def function(a, b, count):
        return a.sin().cumsum(0).sum() * b.shape[0] + count

    half = Dim("half", min=2, max=50)
    dynamic = ({0: 2 * half}, {0: 2 * half + 1}, Dim.DYNAMIC)
    result = split(
        function, torch.randn(6), torch.randn(7), 3, dynamic=dynamic, unsupported=["cumsum"]
    )
    args = torch.randn(10), torch.randn(11), 8
    torch.testing.assert_close(result.module()(*args), function(*args))


@pytest.mark.parametrize("forced", ["aten.item", "aten.mul"])
def test_a_number_from_the_data_stays_with_its_readers(forced):
    def function(x):
        count = (x > 0).sum().item()
        return (x.sin() * count).cos()

    result = split(function, X, unsupported=[forced])
    assert operators(result, "fallback") == [["aten.item", "aten.mul"]]


def test_sizes_from_the_data_stay_on_one_side():
    def function(x):
        picked = x[x.sin() > 0]
        return (picked - picked.sum().tanh()).cos(), x.exp()

    result = split(function, X, unsupported=["aten.tanh"])
    assert sides(result) == "af"
    assert {"aten.index", "aten.tanh", "aten.cos"} <= set(operators(result, "fallback")[0])


def test_a_sparse_tensor_never_crosses():
    def function(x):
        return torch.sparse.mm(x.relu().to_sparse(), x.T).tanh()

    result = split(function, X[0, 0], unsupported=["aten.to_sparse"])
    assert sides(result) == "afa"
    assert {"aten.to_sparse", "aten._sparse_mm"} <= set(operators(result, "fallback")[0])


def test_random_draws_keep_their_order():
    def function(x):
        first = torch.rand_like(x.cumsum(0))
        return first, torch.rand_like(x.sin())

    result = split(function, X, unsupported=["aten.cumsum"])
    torch.manual_seed(1)
    expected = function(X)
    torch.manual_seed(1)
    torch.testing.assert_close(result.module()(X), expected)


def test_the_boundary_falls_where_the_tensor_is_smallest():
    def function(x):
        wide = x.mean(-1, keepdim=True).repeat(1, 1, 1, 50).tanh()
        return x.sin().cumsum(0).sum() + wide

    result = split(function, X, unsupported=["aten.cumsum"])
    between = [b for b in result.report.split.boundaries if b.source[0] == b.target[0] == "a"]
    assert [boundary.bytes for boundary in between] == [2 * 3 * 4 * 4]
