"""The check must fail for each kind of wrong result, and the pipeline must then recover."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.export import Dim

import graphlathe
from graphlathe import VerificationFailed
from graphlathe.checking.verify import Checker
from graphlathe.ir.functional import functionalize
from graphlathe.passes import pipeline
from tests.engine.harness import Net, Optimized, conv, image

MASK = torch.tensor([0, 0, -1e30, -torch.inf])


def reference(x):
    y = x.sin()
    x.mul_(2)
    return y, y[1:], x.cos() + MASK, (x > 0).long()


def wrong(**changes):
    def run(x):
        outputs = list(reference(x))
        for name, change in changes.items():
            outputs[int(name[-1])] = change(outputs[int(name[-1])])
        return tuple(outputs)

    return run


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (wrong(at0=lambda y: y.mul_(1.001)), "output0 differs"),
        (wrong(at1=torch.clone), "share memory"),
        (wrong(at2=lambda y: y + 0.01), "output2 differs"),
        (wrong(at2=lambda y: y.nan_to_num()), "infinities"),
        (wrong(at2=lambda y: y.index_fill(1, torch.tensor(0), torch.nan)), "NaNs"),
        (wrong(at2=lambda y: y.t().contiguous().t()), "strides"),
        (wrong(at3=lambda y: 1 - y), "places"),
        (wrong(at3=lambda y: y.int()), "int32"),
        (wrong(at3=lambda y: y[1:]), "shape"),
        (lambda x: reference(x.clone()), "input inputs_0 differs"),
        (lambda x: list(reference(x)), "structure"),
        (lambda x: x.view(5), "fails to run"),
    ],
)
def test_the_check_fails(run, words):
    upload = torch.export.export(Net(lambda s, x: reference(x)), (torch.randn(3, 4),))
    checker = Checker(upload, functionalize(upload), None)
    checker.add(((torch.randn(3, 4),), {}))
    assert checker.check(lambda: reference).max_error == 0
    with pytest.raises(VerificationFailed, match=words):
        checker.check(lambda: run)


def with_pass(monkeypatch, run):
    steps = list(pipeline.SHARED)
    monkeypatch.setattr(
        "graphlathe.passes.pipeline.SHARED", [*steps[:3], pipeline.Pass("bad", run), *steps[3:]]
    )


def swap(old, new):
    def run(graph, context):
        for node in graph.fx.find_nodes(op="call_function", target=old):
            node.target = new

    return run


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (swap(torch.ops.aten.sin.default, torch.ops.aten.cos.default), "differs"),
        (lambda *_: 1 / 0, "ZeroDivision"),
    ],
)
def test_a_bad_pass_is_found_left_out_and_named(monkeypatch, run, words):
    with_pass(monkeypatch, run)
    net, x = Net(lambda s, x: s.n(s.c(x)).sin(), c=conv(), n=nn.BatchNorm2d(4)), image()
    result = graphlathe.optimize(torch.export.export(net, (x,)), target="edge")
    (bad,) = (step for step in result.report.passes if step.rolled_back)
    assert (bad.name, words in bad.rolled_back) == ("bad", True)
    assert any(event.rule == "batch-norm" for s in result.report.passes for event in s.rewrites)
    torch.testing.assert_close(result.module()(x), net(x))


def magnifying():
    def forward(s, x):
        y = s.n(s.a(x)).sin()
        return s.b(
            torch.fake_quantize_per_tensor_affine(y, 1e-6, 0, -(2**30), 2**30).mul(1e6).remainder(2)
        )

    return Net(forward, a=conv(), n=nn.BatchNorm2d(4), b=conv())


@pytest.mark.parametrize("target", ["cpu", "edge"])
def test_rounding_before_a_quantizer_is_checked_by_region(target):
    done = Optimized(magnifying(), image(size=12), target=target, check=False)
    assert done.report.verification.method == "regions"
    assert done.fired("batch-norm")


def test_a_real_error_before_a_quantizer_is_still_found(monkeypatch):
    with_pass(monkeypatch, swap(torch.ops.aten.sin.default, torch.ops.aten.tanh.default))
    report = graphlathe.optimize(
        torch.export.export(magnifying(), (image(),)), target="edge"
    ).report
    assert [step.name for step in report.passes if step.rolled_back] == ["bad"]


def test_an_ill_conditioned_upload_widens_the_bound_and_a_tolerance_does_not():
    net = Net(lambda s, x: (s.n(s.c(x)) * 1e4).sin(), c=conv(), n=nn.BatchNorm2d(4))
    program = torch.export.export(net, (image(),))
    check = graphlathe.optimize(program, target="edge").report.verification
    assert 1e-4 < check.max_error <= check.bound < 0.1
    report = graphlathe.optimize(program, target="edge", tolerance=1e-6).report
    assert report.verification.max_error <= 1e-6
    assert "algebra" in [step.name for step in report.passes if step.rolled_back]


def test_an_upload_that_gives_only_nan_proves_nothing():
    with pytest.raises(VerificationFailed, match="all NaN"):
        Optimized(Net(lambda s, x: (-x.abs() - 1).log()), image())


@pytest.mark.parametrize("sample", [True, False])
def test_token_ids_stay_in_range(sample):
    net = Net(lambda s, ids: s.table(ids.view(-1)), table=nn.Embedding(7, 3))
    program = torch.export.export(net, (torch.zeros(2, 50).long(),))
    program.example_inputs = program.example_inputs if sample else None
    assert graphlathe.optimize(program).report.verification.cases == 3


def test_random_draws_keep_their_order_and_layout():
    def forward(s, x):
        torch.rand(3)
        return s.b(F.dropout(y := s.a(x), 0.5, True) + torch.rand_like(y) + torch.rand_like(y))

    net, x = Net(forward, a=conv(), b=conv()), image()
    done = Optimized(net, x, check=False)
    outputs = [(torch.manual_seed(1), run(x))[1] for run in (net, done.program.module())]
    torch.testing.assert_close(*outputs)
    assert any("training mode" in note for note in done.report.notes)


def test_dynamic_sizes_are_checked_at_several_sizes_and_stay_guarded():
    net = Net(lambda s, x: s.c(x).flatten(1).sum(1), c=conv())
    dynamic = [{0: Dim("batch", max=9), 2: 2 * Dim("half", min=2, max=20)}]
    done = Optimized(net, image(), dynamic=dynamic, shapes={"inputs_0": [5, 4, 10, 6]})
    assert done.report.verification.sizes[0] == "5x4x10x6"
    assert len(done.report.verification.sizes) == 4
    done.holds(torch.randn(1, 4, 40, 6))
    with pytest.raises(AssertionError):
        done.program.module()(torch.randn(10, 4, 6, 6))
    for shapes, words in [({"x": [1]}, "inputs_0"), ({"inputs_0": [2, 5, 6, 6]}, "does not fit")]:
        with pytest.raises(graphlathe.InvalidOptions, match=words):
            Optimized(net, image(), dynamic=dynamic, shapes=shapes)


@pytest.mark.parametrize("sample", [True, False])
def test_generated_boxes_name_images_that_exist(sample):
    net = Net(lambda s, x, boxes: torchvision.ops.roi_align(s.c(x), boxes, 2), c=conv())
    program = torch.export.export(net, (image(), torch.tensor([[1.0, 0, 0, 4, 5]])))
    program.example_inputs = program.example_inputs if sample else None
    check = graphlathe.optimize(program, target="edge").report.verification
    assert (check.cases, check.bound) == (8, 1e-4)


def test_nans_in_supplied_inputs_are_kept():
    net, x = Net(lambda s, x: s.c(x).relu(), c=conv()), image()
    x[0, 0, 0, 0] = torch.nan
    program = torch.export.export(net, (image(),))
    result = graphlathe.optimize(program, inputs=[((x,), {})], enable=["conv-kernel"])
    torch.testing.assert_close(result.module()(x), net(x), equal_nan=True)
