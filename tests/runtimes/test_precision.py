import pytest
import torch
from torch import nn

import graphlathe
from graphlathe import InvalidOptions, Options
from graphlathe.checking.verify import BUDGETS, Checker
from graphlathe.ir.functional import functionalize
from graphlathe.ir.program import Program
from graphlathe.passes.precision import lower_precision
from graphlathe.rewriting.context import Context, Traits

aten = torch.ops.aten


def lowered(module, x, precision):
    upload = torch.export.export(module.eval(), (x,))
    functional = functionalize(upload)
    checker = Checker(upload, functional, BUDGETS[precision])
    checker.add(((x,), {}))
    program, context = (
        Program.open(functional, {}),
        Context(Options(precision=precision), Traits(eager=True)),
    )
    context.check = lambda graph: checker.check(Program(functional, graph).export().module)
    lower_precision(program.graph, context)
    result = program.export()
    return result, context.report, checker.check(result.module)


def operators(program, target):
    return program.graph.find_nodes(op="call_function", target=target)


@pytest.mark.parametrize(("precision", "low"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_chain_is_cast_down_once_and_up_once(precision, low):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    )
    program, report, verification = lowered(net, torch.randn(2, 3, 8, 8), precision)
    casts = operators(program, aten._to_copy.default)
    assert [cast.kwargs["dtype"] for cast in casts] == [low, torch.float32]
    assert {weight.dtype for weight in program.state_dict.values()} == {low}
    assert len(report.rewrites) == 2
    assert 1e-5 < verification.max_error < BUDGETS[precision]


class Cancelling(nn.Module):
    """`fragile` adds a large offset, and what matters is left when that is taken away again."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fragile, self.last = (nn.Linear(16, 16) for _ in range(3))
        self.fragile.bias.data += 500

    def forward(self, x):
        return self.last(self.fragile(self.first(x)) - 500)


def test_a_layer_that_breaks_the_budget_stays_in_float32():
    program, report, _ = lowered(Cancelling(), torch.randn(4, 16), "bf16")
    assert [event.module for event in report.rewrites] == ["first", "last"]
    assert [event.module for event in report.refusals] == ["fragile"]
    types = [node.meta["val"].dtype for node in operators(program, aten.linear.default)]
    assert types == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_a_mask_stays_finite_in_half_precision():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.full((4, 4), -1e9).tril(-1))

        def forward(self, x):
            return (x @ x.T + self.mask).softmax(-1)

    program, report, _ = lowered(Masked(), torch.rand(4, 4), "fp16")
    assert report.rewrites
    (mask,) = program.state_dict.values()
    assert mask.min() == torch.finfo(torch.float16).min


def test_a_job_delivers_bfloat16_behind_a_float32_interface():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).eval(), torch.randn(1, 8, 8, 8)
    program = torch.export.export(net, (x,))
    result = graphlathe.optimize(program, precision="bf16", tuning_seconds=0)
    assert torch.bfloat16 in {weight.dtype for weight in result.program.state_dict.values()}
    torch.testing.assert_close(result.module()(x), net(x), rtol=0, atol=0.05)
    with pytest.raises(InvalidOptions, match="needs target 'cuda'"):
        graphlathe.optimize(program, precision="tf32")
