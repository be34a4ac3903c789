"""Each runtime gives PyTorch's answer, or raises, or is left out of the race."""

import math
import os
import random
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphlathe
from graphlathe import GraphlatheError
from graphlathe.backends.conforming import conform
from graphlathe.backends.protocol import backend_of
from graphlathe.backends.trust import Trust
from graphlathe.bundles.admission import InvalidInputs
from graphlathe.bundles.calling import Restored
from graphlathe.catalog.runtimes import RUNTIMES
from graphlathe.ir.nodes import is_pointwise, tensors_in
from tests.engine.harness import Net
from tests.operators.differential import RANK, all_trials, built, compare, program_of
from tests.support import require_program

COMPILED = ["onnxruntime", "openvino", "aoti", "native"]
# Where an infinity spreads otherwise than in PyTorch, or a far tail is only small.
NATIVE_LIMITS = {"gelu": Trust.ROUGH} | {
    name: Trust.FINITE
    for trial_names in (
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d",
        "_upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler scaled_dot_product_attention",
        "conv_transpose1d conv_transpose2d conv_transpose3d",
    )
    for name in trial_names.split()
}
TABLED = [name for name, row in RUNTIMES.items() if backend_of(row).operators()]


@pytest.fixture(scope="module")
def drawn():
    """`benchmarks.operators` tries them all."""
    draw = random.Random(int(os.environ.get("GRAPHLATHE_TEST_SEED", 0)))
    usual = [t for t in all_trials() if t.dtype in (torch.float32, torch.int64)]
    return [trial for trial in draw.sample(usual, 90) if trial.node]


def converts_surely(trial):
    """A converter refuses some forms of an operator that it knows, and with them a whole sample."""
    key = trial.entries[0][0]
    plain = trial.dtype == torch.float32 and "float64" not in key and "div" not in key
    return plain and is_pointwise(trial.node)


@pytest.mark.parametrize("name", TABLED)
def test_the_table_holds_on_a_seeded_sample(name, drawn):
    require_program("g++")
    backend = backend_of(RUNTIMES[name])
    table = backend.operators()
    trials = [trial for trial in drawn if table.trust(trial.node) not in (Trust.OUT, Trust.SMALL)]
    trials = [t for t in trials if str(tensors_in(t.node)[0].dtype)[6:] not in table.lacks.split()]
    assert len(trials) > 30
    if RUNTIMES[name].converts:
        trials = list(filter(converts_surely, trials))
    for trial in trials:
        trial.bits = table.integer_bits
    flat = program_of(trials)
    conform(flat, table)
    found = compare(trials, Restored(built(backend, flat), flat.signature))
    promised = [table.trust(trial.node) for trial in trials]
    promised = [Trust.FINITE if level is Trust.RESPELLED else level for level in promised]
    if name == "native":
        promised = [
            NATIVE_LIMITS.get(trial.entries[0][0].split()[0], level)
            for trial, level in zip(trials, promised, strict=True)
        ]
    broken = [
        (trial.entries, why)
        for trial, (level, why), least in zip(trials, found, promised, strict=True)
        if RANK(level) > RANK(least)
    ]
    assert len(trials) > 8 and not broken


def on(runtime, function, *inputs, **parts):
    require_program("g++")
    program = torch.export.export(Net(function, **parts), inputs)
    options = {"format": RUNTIMES[runtime].format, "runtimes": [runtime], "tuning_seconds": 0}
    return graphlathe.optimize(program, **options).module()


def guards(s, x, y, z, w, far):
    poles = (x + 1e-8).log(), (y + 1 + 1e-8).log(), F.logsigmoid(z), z.sigmoid().log()
    return *poles, (x + 1e-10).log1p(), (w / 3).floor(), w * 1.000001, s.f((far - 5000) / 0.1)


def lookups(s, ids, at, divisor):
    torch._assert_async((divisor > -1).all(), "the divisor is negative")
    return s.table(ids[1:]), s.table.weight[at + 1], s.table.weight[0, 0].abs().long() // divisor


def divisions(s, n, m, x):
    return torch.div(n, 7, rounding_mode="floor"), m % 7, -m // 7, x // 0.1


PARTS = {"f": nn.Linear(4, 4), "table": nn.Embedding(9, 2)}
ONES = torch.ones(3, dtype=torch.int64)


@cache
def caller(runtime):
    """Calls one of the three functions. They are built as one program, since a build is slow."""
    usual = {
        guards: [torch.rand(4) for _ in range(5)],
        lookups: [ONES.clone() for _ in range(3)],
        divisions: [torch.tensor([9]), torch.tensor([5]), torch.rand(1)],
    }
    if runtime == "openvino":
        del usual[divisions]

    def together(s, *groups):
        return [function(s, *group) for function, group in zip(usual, groups, strict=True)]

    run = on(runtime, together, *usual.values(), **PARTS)
    return lambda one, *given: run(*(usual | {one: [*given]}).values())[[*usual].index(one)]


@pytest.mark.parametrize("runtime", COMPILED)
def test_guards_poles_and_centres(runtime):
    given = [torch.full((4,), number) for number in (0.0, -1.0, -20.0, 41.999996, 5000.25)]
    with torch.no_grad():
        expected = Net(guards, **PARTS)(*given)
    assert expected[0][0].item() == pytest.approx(-18.420681) and expected[2][0] == -20
    *elementwise, summed = caller(runtime)(guards, *given)
    torch.testing.assert_close(elementwise, expected[:-1], rtol=5e-7, atol=0)
    torch.testing.assert_close(summed, expected[-1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("runtime", ["onnxruntime", "aoti", "native"])
def test_divisions_are_exact(runtime):
    given = torch.tensor([1700000003]), torch.tensor([123456789]), torch.ones(1)
    results = caller(runtime)(divisions, *given)
    assert [result.item() for result in results] == [242857143, 1, -17636685, 9]


def test_a_runtime_that_would_be_wrong_is_out_with_its_reason():
    program = torch.export.export(Net(lambda s, n: n % 7), (torch.tensor([9]),))
    result = graphlathe.optimize(program, format="onnx", tuning_seconds=0)
    reasons = [found.failure for found in result.report.candidates if found.runtime == "openvino"]
    assert reasons and all("not exact" in reason for reason in reasons)
    assert result.module()(torch.tensor([123456789])).item() == 1
    with pytest.raises(GraphlatheError, match="erfinv in float32"):
        on("openvino", lambda s, x: x.erfinv(), torch.rand(3))


@pytest.mark.parametrize("runtime", COMPILED)
def test_what_pytorch_refuses_raises(runtime):
    run, ones = partial(caller(runtime), lookups), ONES
    assert run(torch.tensor([99, 0, 8]), -10 * ones, ones)[0].shape == (2, 2)
    for inputs, words in [
        ((9 * ones, ones, ones), "embedding in table is outside its table"),
        ((-ones, ones, ones), "outside its table"),
        ((ones, 8 * ones, ones), "outside its table"),
        ((ones, -11 * ones, ones), "outside its table"),
        ((ones, ones, 0 * ones), "divides an integer by zero"),
        ((ones, ones, -ones), "the divisor is negative"),
    ]:
        with pytest.raises(InvalidInputs, match=words):
            run(*inputs)


def test_a_nan_that_the_program_makes_is_passed_on():
    run = on("openvino", lambda s, x: (x.log().relu(), x.sqrt().amax(0)), torch.rand(2) + 1)
    passed, largest = run(torch.tensor([-1.0, 1]))
    assert math.isnan(passed[0]) and passed[1] == 0 and math.isnan(largest)
