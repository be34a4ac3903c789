"""Each rule fires on its pattern and leaves a lookalike alone, and the outputs hold.

`Optimized` fails on a rolled-back pass, and the job's check has zeros, ties and huge values.
"""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from graphlathe.backends.eager.build import Eager
from graphlathe.backends.executorch.build import ExecuTorch
from graphlathe.backends.litert.build import LiteRt
from graphlathe.catalog.rules import RULES
from graphlathe.passes import simplify
from graphlathe.passes.pipeline import pipeline
from graphlathe.rewriting import driver
from tests.engine.harness import Net, Optimized, conv, image
from tests.engine.rule_cases import CASES, SDPA, first_token, linear, projections


@pytest.fixture
def attempts(monkeypatch):
    """What came of each rule function that the driver called."""
    seen, attempt = set(), driver._attempt

    def watched(graph, node, rule, context):
        refusals = len(context.report.refusals)
        fired = attempt(graph, node, rule, context)
        unmatched = "refused" if len(context.report.refusals) > refusals else "tried"
        seen.add((rule.rewrite.__name__, "fired" if fired else unmatched))
        return fired

    monkeypatch.setattr(driver, "_attempt", watched)
    return seen


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}: {case.name}")
def test_rule(case, attempts):
    rule, _, function = case.rule.partition(" ")
    # Left on, these would rename the operators that the cases count.
    aside = [] if rule in ("in-place", "dense-blocks") else ["memory"]
    options = {"enable": [rule], "portable": True, "disable": aside, **case.options}
    inputs = [torch.randn(shape) for shape in case.shapes]
    done = Optimized(Net(case.function, **case.parts), *inputs, **options)
    assert not function or (function, case.outcome) in attempts
    fired = (function, "fired") in attempts if function else bool(done.fired(rule))
    assert fired == (case.outcome == "fired"), done.refusals(rule)
    if case.outcome == "refused":
        assert case.expect and case.expect in done.refusals(rule)
    else:
        assert {name: done.operators[name] for name in case.expect} == case.expect
    if fired:
        assert_hides_no_nan(done, inputs)


def assert_hides_no_nan(done, inputs):
    """It may spread further than it did."""
    inputs[0].view(-1)[inputs[0].numel() // 2] = math.nan
    with torch.no_grad():
        sides = [run(*[x.clone() for x in inputs]) for run in (done.module, done.program.module())]
    for expected, actual in zip(*map(tree_leaves, sides), strict=True):
        numbers = ~actual.isnan()
        torch.testing.assert_close(actual[numbers], expected[numbers], rtol=1e-4, atol=1e-4)


def test_every_rule_function_has_both_kinds_of_case():
    traits = (backend().traits("cpu") for backend in (Eager, LiteRt, ExecuTorch))
    steps = [step for each in traits for step in pipeline(each) if step.name != "cuda"]
    rules = [rule for step in steps for rule in getattr(step.run, "keywords", {}).get("rules", ())]
    wanted = {f"{rule.name} {rule.rewrite.__name__}" for rule in (*rules, *simplify.RULES)}
    elsewhere = ("layout", "precision", "cuda", "openvino")
    names = {rule for step, own in RULES.items() if step not in elsewhere for rule in own}
    wanted |= names - {name.split()[0] for name in wanted} - {"fused-relu"}
    for fires in (True, False):
        assert {case.rule for case in CASES if (case.outcome == "fired") == fires} == wanted


def test_one_query_is_left_for_one_token():
    net = Net(first_token, **projections, out=linear(6, 6), norm=nn.LayerNorm(6))
    done = Optimized(net, torch.randn(2, 6, 6), portable=True, disable=["few-queries"])
    (attention,) = (n for n in done.program.graph.nodes if SDPA in str(n.target))
    assert attention.meta["val"].shape == (2, 2, 1, 3)


def test_a_disabled_rule_is_left_out():
    done = Optimized(Net(lambda s, x: x * x.sigmoid()), image(), disable=["activations"])
    assert done.operators["sigmoid"] == 1


@pytest.mark.parametrize(
    "activation", [F.relu, F.relu6, F.hardsigmoid, F.hardswish, F.leaky_relu, F.gelu, F.silu]
)
def test_fused_kernels_pass_a_nan_on(activation):
    def function(s, x):
        return activation(s.f(activation(s.b(y := activation(s.a(x))) + y)))

    x = image(size=12)
    done = Optimized(Net(function, a=conv(), b=conv(), f=linear(12, 3)), x, enable=["kernels"])
    assert done.fired("conv-kernel") and done.fired("linear-kernel")
    x[0, 0, 0, 0] = math.nan
    done.holds(x)


def test_relu_is_fused_on_request():
    net = Net(lambda s, x: s.a((s.b(y := s.a(x).relu()) + y).relu()), a=conv(), b=conv())
    done = Optimized(net, image(), enable=["conv-kernel", "fused-relu"], disable=["memory"])
    assert done.operators["relu"] == 0


@pytest.mark.parametrize(
    ("options", "left"), [({}, 0), ({"portable": True}, 1), ({"target": "edge"}, 1)]
)
def test_quantized_weights_are_widened_for_pytorch_alone(options, left):
    def function(s, x):
        widen = torch.ops.quantized_decomposed.dequantize_per_tensor
        return F.conv2d(x, widen(s.codes, 0.01, 3, -128, 127, torch.int8))

    codes = torch.randint(-128, 128, (4, 4, 3, 3), dtype=torch.int8)
    done = Optimized(Net(function, codes=codes), image(), **options)
    assert done.operators["dequantize_per_tensor"] == left
