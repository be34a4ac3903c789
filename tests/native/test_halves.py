"""Products in bfloat16 are exact for operands that have been rounded to it."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import graphlathe
from graphlathe.backends.native.code.targets import SETS, WITH_HALF_DOTS
from tests.engine.harness import Net
from tests.native.support import Built, assert_as_exact_as_eager

STORED = {f"{name} weights": replace(isa, halves=True) for name, isa in SETS.items()}


@pytest.mark.parametrize("name", [*STORED, *WITH_HALF_DOTS])
def test_each_form_of_product(name, tmp_path, any_option):
    stored = name in STORED
    any_option(0, *(["bf16 weights"] if stored else ["packed", "bf16 by"]))
    layers = [nn.Linear(*sizes) for sizes in ((37, 50), (64, 100), (1312, 33), (19, 64))]
    layers.append(nn.Conv2d(17, 40, 3, 2, 1))
    module = Net(
        lambda s, *xs: [f(x) for f, x in zip(s.fs, xs, strict=True)], fs=nn.ModuleList(layers)
    )
    inputs = [torch.randn(13, layer.in_features) for layer in layers[:-1]]
    inputs.append(torch.randn(1, 17, 9, 9).contiguous(memory_format=torch.channels_last))
    for x in (*module.parameters(), *([] if stored else inputs)):
        x.data = x.data.bfloat16().float()
    built = Built(
        torch.export.export(module, (*inputs,)), tmp_path, (STORED | WITH_HALF_DOTS)[name]
    )
    assert sum("bf16" in kernel for kernel in built.kernels) == len(layers)
    assert_as_exact_as_eager(built.from_c(*inputs), module, inputs, layers)
    inputs[0][1, 36] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    inputs[0][2, 5], inputs[0][3] = math.inf, 0
    with torch.no_grad():
        got, right = built.from_c(*inputs)[0], layers[0](inputs[0])
    torch.testing.assert_close(got, right, equal_nan=True)


@pytest.mark.parametrize("tolerance", [None, 1e-5])
def test_a_job_halves_the_weights_unless_that_breaks_the_budget(tolerance):
    layer, x = nn.Linear(512, 512), torch.randn(1, 512)
    options = {"precision": "bf16", "tolerance": tolerance, "tuning_seconds": 0}
    result = graphlathe.optimize(torch.export.export(layer, (x,)), format="native", **options)
    size, error = (result.path / "weights.bin").stat().st_size, result.report.verification.max_error
    if tolerance:
        assert size > layer.weight.nbytes and error < tolerance
        assert any("No bf16 candidate" in note for note in result.report.notes)
    else:
        assert size < 0.51 * layer.weight.nbytes and 1e-4 < error < 1e-2
