"""Integer kernels give the exact sums, on each instruction set, between guard pages."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphlathe.backends.native.code.targets import SETS, WITH_DOTS
from graphlathe.backends.native.lowering.codes import rounded_by_rows, standard
from graphlathe.ir.functional import functionalize
from graphlathe.ir.program import Program
from graphlathe.options import Options
from graphlathe.passes.simplify import simplify
from graphlathe.quantizing import lanes
from graphlathe.rewriting.context import Context, Traits
from tests.native.support import Built

INT8 = (-128, 127, torch.int8)
# The weight's shape, the input's, and a convolution's stride, padding, dilation and groups.
LAYERS = [
    ((19, 70), (2, 7, 70), None),
    ((40, 256), (11, 256), None),
    ((17, 3, 5, 5), (1, 3, 13, 14), (2, 2, 1, 1)),
    ((24, 40, 3, 3), (2, 40, 6, 7), (1, 2, 2, 1)),
    ((32, 8, 3, 1), (1, 32, 5, 6), (1, 0, 1, 4)),
    ((9, 2, 3, 1), (1, 2, 5, 6), (1, 1, 1, 1)),
    ((8, 22, 4), (2, 22, 15), (3, 1, 1, 1)),
]


def codes_for(shape, span):
    """At the very limit of what sums over the span allow, and of one sign in each output."""
    signs = torch.tensor([1, -1] * shape[0])[: shape[0]].view(-1, *[1] * (len(shape) - 1))
    if span is None:
        return torch.randint(100, 128, shape).mul(signs).to(torch.int8)
    return (signs * (lanes.MOST // (2 * span) - (torch.rand(shape) < 0.2).int())).to(torch.int8)


class Layers(nn.Module):
    def __init__(self, span):
        super().__init__()
        self.codes = [codes_for(shape, span) for shape, _, _ in LAYERS]

    def forward(self, *inputs):
        results = []
        for x, codes, (_, _, geometry) in zip(inputs, self.codes, LAYERS, strict=True):
            scales = torch.full((len(codes),), 2.0**-6)
            weight = standard.dequantize_per_channel(codes, scales, None, 0, *INT8)
            grid = (0.25, -100, *INT8)
            x = standard.dequantize_per_tensor(standard.quantize_per_tensor(x, *grid), *grid)
            layer = F.linear if geometry is None else getattr(F, f"conv{x.dim() - 2}d")
            results.append(layer(x, weight, torch.ones(len(codes)), *(geometry or ())))
        return results


def program_of(module, inputs):
    """With its constants folded, as in a job."""

    program = Program.open(functionalize(torch.export.export(module, inputs)), {})
    simplify(program.graph, Context(Options(), Traits()))
    return program.export()


@pytest.mark.parametrize(
    ("isa", "span", "form"),
    [
        (SETS["avx2"], 1, "narrow 1"),
        (SETS["avx2"], 4, "narrow 4"),
        (SETS["avx2"], 8, "narrow 8"),
        (SETS["avx2"], None, "wide"),
        (SETS["avx512"], 4, "narrow 4"),
        (SETS["neon"], None, "plain"),
        (WITH_DOTS["neon"], None, "sdot"),
        (WITH_DOTS["avx2"], None, "vnni"),
        (WITH_DOTS["avx512"], None, "vnni"),
    ],
    ids=lambda given: getattr(given, "name", None),
)
def test_sums_are_exact_and_never_saturate(isa, span, form, tmp_path):
    torch.manual_seed(0)
    module = Layers(span)
    # Most inputs are at the top of the grid.
    inputs = tuple(torch.randn(shape) * 40 + 80 for _, shape, _ in LAYERS)
    built = Built(program_of(module, inputs), tmp_path, isa)
    products = [name for name in built.kernels if name.startswith("product")]
    assert len(products) == len(LAYERS) and all("int8" in name for name in products)
    assert products[1].endswith(form) and not built.contents.fallbacks
    torch.testing.assert_close(built.from_c(*inputs), module(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("isa", [SETS["avx2"], WITH_DOTS["neon"]], ids=["avx2", "sdot"])
def test_each_row_gets_its_own_grid(isa, tmp_path):
    torch.manual_seed(0)
    codes, scales = torch.randint(-20, 20, (19, 70), dtype=torch.int8), torch.rand(19)

    class ByRows(nn.Module):
        def forward(self, x):
            weight = standard.dequantize_per_channel(codes, scales, None, 0, *INT8)
            return F.linear(rounded_by_rows(x), weight)

    x = torch.randn(7, 70) * torch.tensor([1, 0, 1e-4, 1e20, 1, 1, 1])[:, None]
    x[4], x[5, 69] = x[4].abs(), torch.nan
    built = Built(program_of(ByRows(), (x,)), tmp_path, isa)
    assert built.kernels[0] == "quantize-rows" and "int8" in built.kernels[1]
    (got,), right = built.from_c(x), ByRows()(x)
    size = right.abs().amax(1, keepdim=True).clamp(min=1e-30)
    torch.testing.assert_close(got / size, right / size, rtol=0, atol=1e-5, equal_nan=True)
