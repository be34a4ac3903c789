"""Compares a callable with the module that it came from, down to strides, aliasing and writes."""

import copy

import torch
from torch.utils import _pytree as pytree

from tests.hard_cases import CASES


def export_case(name):
    module, args, kwargs, dynamic = CASES[name]()
    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)


def assert_behaves_like(candidate, original, args, kwargs=None, calls=2):
    for _ in range(calls):
        sides = []
        for function in (candidate, original):
            given = copy.deepcopy((args, kwargs or {}))
            with torch.no_grad():
                sides.append(pytree.tree_flatten((function(*given[0], **given[1]), given)))
        (actual, actual_tree), (expected, expected_tree) = sides
        assert actual_tree == expected_tree
        assert list(map(_sharing(actual), actual)) == list(map(_sharing(expected), expected))
        for ours, theirs in zip(actual, expected, strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert (type(ours), ours) == (type(theirs), theirs)
                continue
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
            assert _strides(ours) == _strides(theirs)


def _strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _sharing(leaves):
    addresses = [_address(leaf) for leaf in leaves]
    return lambda leaf: addresses.index(_address(leaf))


def _address(leaf):
    return leaf.untyped_storage().data_ptr() if isinstance(leaf, torch.Tensor) else None


class Small(torch.nn.Module):
    """A convolution, a norm and a linear layer, with a written buffer and a keyword input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)
        self.head = torch.nn.Linear(8, 4)
        self.norm.running_var.uniform_(0.5, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.eval()

    def forward(self, x, *, gain):
        self.calls.add_(1)
        maps = self.norm(self.conv(x)).relu()
        return {"scores": self.head(maps.mean((2, 3))) * gain + self.calls, "row": maps[:, :, 0]}


def small_call(batch=2, device="cpu"):
    return (torch.randn(batch, 3, 8, 8, device=device),), {"gain": torch.rand(4, device=device)}


def small_program():
    sizes = {"x": {0: torch.export.Dim("batch", max=8)}, "gain": None}
    return torch.export.export(Small(), *small_call(), dynamic_shapes=sizes)
