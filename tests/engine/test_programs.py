"""Programs with state, odd names or sizes from the data."""

import types

import pytest
import torch
from torch import nn

import graphlathe
from tests.engine.harness import Net, Optimized, conv, image, network


def test_training_mode_is_kept_and_the_callers_state_is_not_touched():
    net, x = network().train(), image()
    program = torch.export.export(net, (x,))
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    result = graphlathe.optimize(program, threads=1, enable=["kernels"])
    assert torch.equal(random_state, torch.get_rng_state())
    assert (threads, int(net[1].num_batches_tracked)) == (torch.get_num_threads(), 0)
    assert any("training mode" in note for note in result.report.notes)
    module = result.module()
    torch.testing.assert_close(module(x), net(x))
    torch.testing.assert_close(module.state_dict()["1.running_var"], net[1].running_var)


def test_shapes_that_depend_on_the_data_pass_through():
    net = Net(
        lambda s, x: s.f((y := s.c(x).flatten(2))[y[..., 0] > 0]).relu(),
        c=conv(),
        f=nn.Linear(36, 2),
    )
    Optimized(net, image(), enable=["kernels"]).holds(image())


def test_an_input_may_have_the_name_of_a_builtin():
    x = image()
    done = Optimized(nn.Sequential(conv()), x, channels_last=["input"], check=False)
    torch.testing.assert_close(done.program.module()(x.permute(0, 2, 3, 1)), done.module(x))
    Optimized(nn.Sequential(nn.ReLU(inplace=True), conv()), x)


@pytest.mark.parametrize("registered", [True, False])
def test_a_cache_that_is_written_under_another_name_carries_over(registered):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.holder = types.SimpleNamespace(cache=torch.zeros(4))
            if registered:
                self.register_buffer("cache", self.holder.cache, persistent=False)

        def forward(self, x):
            return self.holder.cache.add_(x) * 2

    program = torch.export.export(Cached(), (torch.ones(4),))
    module = graphlathe.optimize(program, target="edge").module()
    assert [int(module(torch.ones(4))[0]) for _ in range(3)] == [2, 4, 6]
