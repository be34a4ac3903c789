"""Fails when torch changes a private API that the engine relies on."""

import pytest
import sympy
import torch
from torch.export import Dim

from graphlathe.support import torch_private as private
from tests.engine.harness import Net, operators


@pytest.fixture
def dynamic():
    net = Net(lambda s, x: x.t().reshape(-1, 4 * x.shape[1])[:, ::2])
    return torch.export.export(net, (torch.ones(8, 3),), dynamic_shapes=(({0: Dim.AUTO},),))


def test_sizes_are_read_without_new_guards(dynamic):
    x = dynamic.graph.find_nodes(op="placeholder")[0].meta["val"]
    mode = private.fake_mode_of([None, [x]])
    known = len(mode.shape_env.guards)
    assert mode is x.fake_mode and isinstance(private.expression(x.shape[0]), sympy.Basic)
    assert private.typical_sizes(x) == ([8, 3], [3, 1])
    with private.inferring(mode):
        assert private.traced_size(x[:5].shape[0]) == 5
    assert len(mode.shape_env.guards) == known


def test_guards_survive_functionalizing(dynamic, tmp_path):
    torch.export.save(dynamic, tmp_path / "saved.pt2")
    loaded = torch.export.load(tmp_path / "saved.pt2")
    assert private.guards(private.functionalize(loaded)) == private.guards(loaded) != []


def test_an_unread_draw_survives_functionalizing():
    net = Net(lambda s, x: [torch.rand(2), x.add_(torch.rand(2))][1])
    found = operators(private.functionalize(torch.export.export(net, (torch.ones(2),))))
    assert (found["rand"], found["add_"]) == (2, 0)


def test_schemas_and_kernels():
    aten = torch.ops.aten
    assert private.schema(aten.add_.Tensor).is_mutable
    assert private.has_kernel(aten.add.Tensor, "CPU")
    assert not private.has_kernel(aten.cudnn_convolution_relu.default, "CPU")


def test_the_profiler_shows_both_ends_of_a_copy():
    x = torch.ones(2, 3).t()
    with torch.profiler.profile(record_shapes=True) as profile:
        x.contiguous()
    ((to, source),) = private.executed_copies(profile)
    assert (to.sizes, to.strides, source.strides) == ([3, 2], [2, 1], [1, 3])
