import pytest
import torch
from torch import nn
from torch.export import Dim

from graphlathe.bundles.admission import InvalidInputs
from graphlathe.bundles.calling import Restored
from graphlathe.bundles.flatten import flatten
from graphlathe.bundles.manifest import Signature
from tests.hard_cases import CASES
from tests.runtimes.support import assert_behaves_like, export_case


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def restored(program):
    """Like a runtime, the flat function here returns only fresh, contiguous tensors."""
    flat = flatten(program)
    module = flat.program.module(check_guards=False)

    def call(inputs):
        fresh = torch.contiguous_format
        return [result.detach().clone(memory_format=fresh) for result in module(*inputs)]

    return Restored(
        call, Signature.model_validate_json(flat.signature.model_dump_json()), flat.state
    )


def of(function, args, dynamic=None):
    return restored(torch.export.export(Function(function), args, dynamic_shapes=dynamic))


@pytest.mark.parametrize(
    "name",
    [
        "pixel_shuffle_between_convs",
        "mutated_buffer_is_not_a_constant",
        "in_place_writes_keep_their_order",
        "outputs_that_alias_or_must_not",
        "per_channel_quantize_around_permutes",
        "dynamic_sizes_cross_partitions",
        "cond_branches_share_weights_with_the_outside",
        "nested_inputs_and_non_tensor_outputs",
    ],
)
def test_hard_cases_keep_their_calling_convention(name):
    module, args, kwargs, _ = CASES[name]()
    assert_behaves_like(restored(export_case(name)), module, args, kwargs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x + y).t(),
        lambda x, y: (x + y)[:, ::2],
        lambda x, y: (x + y)[:1].expand(5, -1),
        lambda x, y: (x + y).split(2, 1),
        lambda x, y: (x.add_(y), x[1:], y.view(x.shape[0], 2, 2)),
        lambda x, y: (x.to(torch.float32), y.to(torch.float64), y.contiguous()),
        lambda x, y: (x.shape[0] * 2, float("inf"), (x > y).nonzero()),
    ],
)
def test_views_strides_and_numbers_hold_at_other_sizes(function):
    rows = {0: Dim.DYNAMIC}
    candidate = of(function, (torch.randn(3, 4), torch.randn(3, 4)), (rows, rows))
    assert_behaves_like(candidate, function, (torch.randn(6, 4), torch.randn(6, 4)))


def test_inputs_reach_the_runtime_with_the_traced_strides():
    candidate = of(torch.add, (torch.randn(4, 3).t(), torch.randn(3, 8)[:, ::2]))
    inner, seen = candidate.call, []
    candidate.call = lambda inputs: inner(seen.extend(inputs) or inputs)
    x, y = torch.randn(3, 4), torch.randn(4, 3).t()
    torch.testing.assert_close(candidate(y=y, x=x), x + y)
    assert [tensor.stride() for tensor in seen] == [(1, 3), (4, 1)]


def test_a_runtime_that_returns_its_input_does_not_alias_it():
    candidate = of(lambda x, y: x * 1, (torch.randn(3), torch.randn(3)))
    candidate.call = lambda inputs: inputs[:1]
    x = torch.ones(3)
    candidate(x, x).zero_()
    assert x.sum() == 3


@pytest.fixture(scope="module")
def derived():
    n = Dim("n", min=3, max=9)
    args = (torch.randn(8, 2), torch.randn(5, 2))
    return of(lambda x, y: x.sum(0) + y.sum(0), args, ({0: 2 * n}, {0: n + 1}))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(7, 2), torch.ones(5, 2)), r"axis 0 of x must be 2\*n"),
        ((torch.ones(20, 2), torch.ones(11, 2)), "axis 0 of x must be at most 18, not 20"),
        ((torch.ones(4, 2), torch.ones(3, 2)), "axis 0 of x must be at least 6, not 4"),
        ((torch.ones(6, 2), torch.ones(5, 2)), r"y must have shape \[4, 2\], not \[5, 2\]"),
        ((torch.ones(6, 3), torch.ones(4, 2)), r"x must have shape \[6, 2\]"),
        ((torch.ones(6), torch.ones(4, 2)), "x must have shape"),
        ((torch.ones(6, 2).double(), torch.ones(4, 2)), "x must be float32"),
        ((torch.ones(6, 2, device="meta"), torch.ones(4, 2)), "x must be on cpu"),
        (([1.0], torch.ones(4, 2)), "x must be a tensor, not list"),
        ((torch.ones(6, 2),), r"expected the arguments \(x, y\)"),
    ],
)
def test_wrong_inputs_are_refused_by_name(derived, args, message):
    assert derived(torch.ones(6, 2), torch.ones(4, 2)).tolist() == [10, 10]
    with pytest.raises(InvalidInputs, match=message):
        derived(*args)


def test_the_tracers_guards_are_kept():
    def function(x, y):
        return x + 1 if x.shape[0] % 2 == 0 else y

    candidate = of(function, (torch.randn(4), torch.randn(4)), ({0: Dim.AUTO}, None))
    assert candidate(torch.zeros(6), torch.zeros(4)).sum() == 6
    with pytest.raises(InvalidInputs, match=r"x\.size\(\)\[0\] % 2"):
        candidate(torch.zeros(5), torch.zeros(4))


def test_constant_and_dynamic_numbers():
    fixed = of(torch.mul, (torch.ones(2), 3))
    with pytest.raises(InvalidInputs, match="y was fixed to 3"):
        fixed(torch.ones(2), 4)
    free = of(torch.mul, (torch.ones(2), 3), (None, Dim.DYNAMIC))
    assert free(torch.ones(2), 4).tolist() == [4, 4]


def test_a_written_input_may_not_overlap_another():
    candidate = of(lambda x, y: x.add_(1) + y, (torch.ones(2), torch.ones(2)))
    both = torch.zeros(4)
    assert candidate(both[:2], both[2:]).tolist() == [1, 1]
    with pytest.raises(InvalidInputs, match="shares memory with y"):
        candidate(both[:2], both[1:3])


def test_a_backward_pass_fails_loudly():
    x = torch.ones(2, requires_grad=True)
    output = of(torch.mul, (torch.ones(2), torch.ones(2)))(x, x)
    with pytest.raises(RuntimeError, match="no backward pass"):
        (output + x).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_input_that_refuses_nan_takes_every_other_value(dtype):
    plain = of(torch.add, (torch.ones(3, dtype=dtype), torch.ones(3, dtype=dtype)))
    x, y = plain.signature.inputs
    guarded = {"inputs": [x.model_copy(update={"refuses_nan": True}), y]}
    run = Restored(plain.call, plain.signature.model_copy(update=guarded))
    fine = torch.tensor([-torch.inf, torch.finfo(dtype).max, -1], dtype=dtype)
    assert torch.equal(run(fine, torch.zeros_like(fine)), fine)
    nan = torch.full_like(fine, torch.nan)
    assert run(fine, nan).isnan().all()
    for refused in (nan, nan.copysign(fine), -fine):
        with pytest.raises(InvalidInputs, match="x holds NaN or infinity"):
            run(refused, fine)


def test_keywords_are_not_taken_by_position():
    class Three(torch.nn.Module):
        def forward(self, a, b, c):
            return a + 2 * b + 4 * c

    a, b, c = (torch.full((1,), number) for number in (1.0, 10.0, 100.0))
    flat = flatten(torch.export.export(Three(), (), {"a": a, "c": c, "b": b}))
    run = Restored(lambda inputs: flat.program.module()(*inputs), flat.signature)
    assert run(b=b, c=c, a=a).item() == 421
    with pytest.raises(InvalidInputs, match="a, c, b must be passed by keyword"):
        run(a, b, c)
