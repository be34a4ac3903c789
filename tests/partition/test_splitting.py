"""Splitting for an accelerator, through `graphlathe.optimize`."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import graphlathe
from benchmarks.partition import random_unsupported
from graphlathe.errors import InvalidOptions, Unsupported, VerificationFailed
from graphlathe.partition import accelerate
from graphlathe.pipeline import PIPELINE
from graphlathe.profile import Profile
from graphlathe.runtimes import split as runtime
from tests.hard_cases import CASES, Parts
from tests.partition.support import operators, programs, reasons, sides, split, steps
from tests.runtimes.support import assert_behaves_like, export_case

X = torch.linspace(-2, 2, 120).sin().reshape(2, 3, 4, 5) * 3


def profile(**fields):
    return Profile(name="test", **fields)


@pytest.mark.parametrize("name", CASES)
def test_hard_cases_under_random_unsupported_operators(name):
    program, seed = export_case(name), list(CASES).index(name)
    result = graphlathe.optimize(
        program,
        unsupported=(unsupported := random_unsupported(program, seed)),
        target=["cpu", "edge"][seed % 2],
        tuning_seconds=0,
    )
    assert not [step.name for step in result.report.passes if step.rolled_back]
    assert not set(unsupported) & {op for ops in operators(result, "accelerator") for op in ops}
    module, args, kwargs, _ = CASES[name]()
    assert_behaves_like(graphlathe.load(result.path), module, args, kwargs)


def test_the_report_of_a_dry_run(tmp_path):
    class Net(Parts):
        def forward(self, x):
            ordered = self.first(x).sort(-1).values
            return self.last(ordered.cumsum(1).relu()).erf()

    net = Net(first=nn.Linear(5, 8), last=nn.Linear(8, 2))
    result = split(net, X, unsupported=["aten.sort", "erf", "aten.topk"], dry_run=True)
    report = result.report.split
    assert result.path is result.report.timing is None
    assert sides(result) == "afaf"
    assert report.flops.covered == report.flops.total == 2 * 24 * (5 * 8 + 8 * 2)
    assert report.nodes.total - report.nodes.covered == len(report.fallbacks)
    assert reasons(result)["aten.sort"] == "aten.sort is marked unsupported"
    assert [(b.source, b.target, b.bytes) for b in report.boundaries] == [
        ("inputs", "accelerator_0", 480),
        ("accelerator_0", "fallback_1", 768),
        ("fallback_1", "accelerator_2", 768),
        ("accelerator_2", "fallback_3", 192),
    ]
    assert [p.weight_bytes for p in report.partitions] == [4 * 48, 0, 4 * 18, 0]
    best = report.missing_operators[0]
    assert (best.operator, best.partitions_saved, best.bytes_saved) == ("aten.sort", 1, 1536)
    assert any("aten.topk" in note for note in result.report.notes)
    assert {node.group for node in result.report.graphs.after} > {"fallback_1", "accelerator_2"}


@pytest.mark.parametrize(
    "written", ["aten.add", "aten.add_", "torch.ops.aten.add.Tensor", "aten::add"]
)
def test_a_name_covers_overloads_and_the_in_place_form(written):
    result = split(lambda x: (x.sin() + x).add_(1).cos(), X, unsupported=[written])
    assert operators(result, "fallback") == [["aten.add", "aten.add"]]


@pytest.mark.parametrize(
    ("forced", "expected"), [("aten.batch_norm",) * 2, ("1", "aten.batch_norm"), ("aten.relu",) * 2]
)
def test_a_forced_operator_is_not_fused_or_decomposed_away(forced, expected):
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
    result = split(net, X, unsupported=[forced], target="edge")
    assert operators(result, "fallback") == [[expected]]
    assert result.report.split.fallbacks[0].module == ("2" if forced == "aten.relu" else "1")


def test_a_module_path_covers_its_children_but_not_its_namesakes():
    class Net(Parts):
        def forward(self, x):
            return self.head2(self.head[1](self.head[0](x)))

    net = Net(head=nn.ModuleList([nn.Tanh(), nn.Sigmoid()]), head2=nn.Softplus())
    result = split(net, X, unsupported=["head"])
    assert operators(result, "fallback") == [["aten.tanh", "aten.sigmoid"]]
    with pytest.raises(InvalidOptions, match="did you mean 'head2'"):
        split(net, X, unsupported=["haed2"])
    with pytest.raises(InvalidOptions, match=r"did you mean 'aten\.sigmoid'"):
        split(net, X, unsupported=["aten.sigmiod"])


def test_a_forced_operator_inside_a_branch_takes_the_whole_cond():
    def function(x):
        return torch.cond(x.sum() > 0, torch.erf, torch.cos, (x.sin(),)).tanh()

    assert "aten.erf" in reasons(split(function, X, unsupported=["aten.erf"]))["cond"]


def test_a_tuple_stays_with_the_readers_of_its_items():
    def function(x):
        best, where = x.sin().topk(2)
        return best.cos() + where

    result = split(function, X, unsupported=["aten.topk"])
    assert sides(result) == "afa"
    for program in programs(result, "accelerator"):
        given = program.graph.find_nodes(op="placeholder")
        assert all(isinstance(node.meta["val"], torch.Tensor) for node in given)


def pooled_and_reshaped(x):
    y = F.max_pool2d(x.sin(), 2).cumsum(1)
    return y.reshape(x.shape[0], -1).cos() * x.shape[3]


@pytest.mark.parametrize("boundary", [["tensor"], ["tensor", "scalar"]])
def test_a_size_is_recomputed_unless_the_profile_lets_numbers_cross(boundary, monkeypatch):
    result = split(
        pooled_and_reshaped,
        X,
        dynamic=({0: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
        unsupported=["aten.cumsum"],
        accelerator=profile(boundary=boundary),
    )
    given = programs(result, "accelerator")[-1].graph.find_nodes(op="placeholder")
    numbers = [node for node in given if not isinstance(node.meta["val"], torch.Tensor)]
    handling = {value.handling for value in result.report.split.non_tensors}
    assert bool(numbers) == ("passed" in handling) == ("scalar" in boundary)
    assert "recomputed" in handling

    other = torch.randn(5, 3, 4, 9)
    torch.testing.assert_close(result.module()(other), pooled_and_reshaped(other))
    # The manifest's own recipe, in stock torch.
    monkeypatch.chdir(result.path)
    scope = {"inputs": [other]}
    exec(json.loads((result.path / "manifest.json").read_text())["usage"], scope)
    torch.testing.assert_close(scope["results"], [pooled_and_reshaped(other)])


def test_a_derived_size_and_a_number_as_inputs():
    def function(a, b, count):
        return a.sin().cumsum(0).sum() * b.shape[0] + count

    half = Dim("half", min=2, max=50)
    dynamic = ({0: 2 * half}, {0: 2 * half + 1}, Dim.DYNAMIC)
    result = split(
        function, torch.randn(6), torch.randn(7), 3, dynamic=dynamic, unsupported=["cumsum"]
    )
    args = torch.randn(10), torch.randn(11), 8
    torch.testing.assert_close(result.module()(*args), function(*args))


@pytest.mark.parametrize("forced", ["aten.item", "aten.mul"])
def test_a_number_from_the_data_stays_with_its_readers(forced):
    def function(x):
        count = (x > 0).sum().item()
        return (x.sin() * count).cos()

    result = split(function, X, unsupported=[forced])
    assert operators(result, "fallback") == [["aten.item", "aten.mul"]]


def test_sizes_from_the_data_stay_on_one_side():
    def function(x):
        picked = x[x.sin() > 0]
        return (picked - picked.sum().tanh()).cos(), x.exp()

    result = split(function, X, unsupported=["aten.tanh"])
    assert sides(result) == "af"
    assert {"aten.index", "aten.tanh", "aten.cos"} <= set(operators(result, "fallback")[0])


def test_a_sparse_tensor_never_crosses():
    def function(x):
        return torch.sparse.mm(x.relu().to_sparse(), x.T).tanh()

    result = split(function, X[0, 0], unsupported=["aten.to_sparse"])
    assert sides(result) == "afa"
    assert {"aten.to_sparse", "aten._sparse_mm"} <= set(operators(result, "fallback")[0])


def test_random_draws_keep_their_order():
    def function(x):
        first = torch.rand_like(x.cumsum(0))
        return first, torch.rand_like(x.sin())

    result = split(function, X, unsupported=["aten.cumsum"])
    torch.manual_seed(1)
    expected = function(X)
    torch.manual_seed(1)
    torch.testing.assert_close(result.module()(X), expected)


def test_the_boundary_falls_where_the_tensor_is_smallest():
    def function(x):
        wide = x.mean(-1, keepdim=True).repeat(1, 1, 1, 50).tanh()
        return x.sin().cumsum(0).sum() + wide

    result = split(function, X, unsupported=["aten.cumsum"])
    between = [b for b in result.report.split.boundaries if b.source[0] == b.target[0] == "a"]
    assert [boundary.bytes for boundary in between] == [2 * 3 * 4 * 4]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_wrong_split_is_never_delivered(monkeypatch, quantized):
    """A quantized graph passes region by region, which must not excuse its split."""

    class Net(Parts):
        def forward(self, x):
            y = self.norm(self.conv(x)).relu()
            return (y * 3e3).round() % 2 if quantized else y

    torch.manual_seed(0)
    net = Net(conv=nn.Conv2d(3, 16, 3), norm=nn.BatchNorm2d(16, eps=0.3))
    x = torch.randn(2, 3, 32, 32)
    method = split(net, x, unsupported=["relu"]).report.verification.method
    assert method == ("regions" if quantized else "outputs")
    weights_of = runtime.weights_of
    monkeypatch.setattr(runtime, "weights_of", lambda part: [w * 1.01 for w in weights_of(part)])
    with pytest.raises(VerificationFailed, match="differs"):
        split(net, x, unsupported=["relu"])


def test_the_minimum_partition_size():
    def function(x):
        return x.sin().cos().cumsum(0).tanh().cumsum(1).exp().erf()

    assert sides(split(function, X, unsupported=["cumsum"], dry_run=True)) == "afafa"
    result = split(function, X, unsupported=["cumsum"], min_partition_size=2)
    assert sides(result) == "afa"
    assert reasons(result)["aten.tanh"] == "its partition would have 1 of the 2 operators required"


def test_transposes_stay_with_the_convolutions_that_need_them():
    class Net(Parts):
        def forward(self, nhwc):
            y = self.wide(nhwc.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).tanh()
            return self.narrow(y.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    net = Net(wide=nn.Conv2d(5, 4, 3, 3), narrow=nn.Conv2d(4, 4, 1))
    result = split(net, X.repeat(1, 3, 3, 1), accelerator="example-npu", target="edge")
    assert reasons(result)["aten.convolution"] == "its stride is 3, above 2"
    assert sides(result) == "fa"
    for side in "fallback", "accelerator":
        (calls,) = operators(result, side)
        assert calls.index("aten.permute") < calls.index("aten.convolution")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"operators": ["aten.relu"]}, "the profile lacks aten.convolution"),
        ({"unsupported": ["conv2d"]}, "the profile lacks aten.convolution"),
        ({"dtypes": ["fp16"]}, "it has a float32 tensor"),
        ({"max_rank": 3}, "it has a tensor of rank 4, above 3"),
        ({"dynamic_shapes": False}, "it has a dynamic shape"),
        ({"limits": {"conv2d": {"ranks": [3]}}}, "its input has rank 4, not one of [3]"),
        ({"limits": {"conv2d": {"arguments": {"groups": {"min": 2}}}}}, "its groups is 1, below 2"),
        (
            {"limits": {"conv2d": {"arguments": {"weight": {"max_shape": [1, 3]}}}}},
            "its weight has shape [4, 3, 2, 2], past [1, 3]",
        ),
        (
            {"limits": {"conv2d": {"arguments": {"input": {"constant": True}}}}},
            "its input depends on the inputs",
        ),
        ({"limits": {"conv2d": {"arguments": {"weight": {"constant": True}}}}}, None),
        ({"dtypes": ["int8"], "limits": {"conv2d": {"dtypes": ["float32"]}}}, None),
        ({"operators": ["aten.conv2d"]}, None),
    ],
    ids=str,
)
def test_each_part_of_a_profile(fields, reason):
    options = {"accelerator": profile(**fields), "dry_run": True}
    result = split(nn.Conv2d(3, 4, 2), X, dynamic=({0: Dim.DYNAMIC},), **options)
    assert reasons(result).get("aten.convolution") == reason


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"operators": ["relu", "aten.conv2D"]}, r"operators, item 2: .* mean 'aten\.conv2d'"),
        ({"limits": {"conv2d": {"arguments": {"strides": {}}}}}, "did you mean 'stride'"),
    ],
)
def test_a_misspelled_name_in_a_profile(fields, message):
    with pytest.raises(InvalidOptions, match=message):
        split(torch.relu, X, accelerator=profile(**fields))


def test_an_operator_keeps_the_spelling_that_the_profile_has():
    def function(x):
        return torch.mul(*x.transpose(1, 2).split(2, 1))

    listed = ["transpose", "split", "mul"]
    result = split(function, X, accelerator=profile(operators=listed))
    assert sides(result) == "a"


def test_a_rewrite_that_needs_a_missing_operator_is_left_out():
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 2))
    result = split(net, X, accelerator=profile(operators=["conv2d", "relu"]), target="edge")
    assert sides(result) == "a"
    assert operators(result, "accelerator") == [["aten.conv2d", "aten.relu", "aten.conv2d"]]
    assert any("left out" in note for note in result.report.notes)


def test_the_passes_that_may_be_left_out_exist():
    assert {"layout"}.union(*accelerate._RESHAPING_PASSES) <= {step.name for step in PIPELINE}


SIMPLE = "add mul div sum amax mean exp erf tanh sigmoid clamp pow softplus reshape mm bmm clone"
COMPOUND = {
    "aten.silu": F.silu,
    "aten.mish": F.mish,
    "aten.gelu": lambda x: F.gelu(x) + F.gelu(x.exp(), approximate="tanh"),
    "aten.hardswish": F.hardswish,
    "aten.leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "aten.softmax": lambda x: x.softmax(1),
    "aten.layer_norm": lambda x: F.layer_norm(x, [4, 5], x[0, 0], x[0, 1]),
    "aten.sub": lambda x: torch.sub(x, x.exp(), alpha=2),
    "aten.linear": lambda x: F.linear(x, X[0, 0], X[0, 0, :, 0]),
    "aten.matmul": lambda x: x @ x.reshape(2, 3, 5, 4),
    "aten.adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 1),
}


def test_exact_decompositions_make_operators_supported():
    def function(x):
        return [compute(x * (index + 2)) for index, compute in enumerate(COMPOUND.values())]

    listed = profile(operators=[*SIMPLE.split(), "select"])
    result = split(function, X, accelerator=listed, disable=["simplify"])
    assert {each.operator for each in result.report.split.decompositions} >= COMPOUND.keys()
    assert not result.report.split.fallbacks
    assert {op[5:] for op in operators(result, "accelerator")[0]} <= set(listed.operators)
    assert result.report.verification.max_error < 1e-5


@pytest.mark.parametrize(
    ("x", "listed", "forced"),
    [(X, "mul", []), (X, SIMPLE, ["aten.silu"]), (X, SIMPLE, ["sigmoid"]), (X.half(), SIMPLE, [])],
    ids=["a part is missing", "forced", "a part is forced", "each step would round"],
)
def test_no_decomposition(x, listed, forced):
    result = split(F.silu, x, accelerator=profile(operators=listed.split()), unsupported=forced)
    assert operators(result, "fallback")[0][0] == "aten.silu"
    assert not result.report.split.decompositions


def test_onnx_runtime_runs_what_it_can():
    pytest.importorskip("onnxscript")

    class Net(Parts):
        def forward(self, x):
            y = torch.special.i0(self.conv(x).tanh())
            return (y.reshape(x.shape[0], -1) * x.shape[3]).tanh()

    net = Net(conv=nn.Conv2d(3, 4, 2, 2))
    result = split(net, X, dynamic=({0: Dim.DYNAMIC, 3: Dim.DYNAMIC},), accelerator="onnxruntime")
    assert sides(result) == "afa"
    assert all(why.startswith("ONNX Runtime cannot run it") for why in reasons(result).values())
    assert "onnxruntime" in result.report.needs
    for step in steps(result)[::2]:
        assert (result.path / step["onnx"] / "model.onnx").exists()
    module, other = result.module(), torch.randn(3, 3, 4, 8)
    with torch.profiler.profile() as profiler:
        actual = module(other)
    torch.testing.assert_close(actual, net(other), rtol=1e-4, atol=1e-5)
    assert "aten::tanh" not in {event.name for event in profiler.events()}


def noisy(x):
    return (x.sin() + torch.rand_like(x)).cumsum(0).tanh()


def test_a_dry_run_for_cuda_needs_no_gpu():
    assert "random" in reasons(split(noisy, X, accelerator="cuda", dry_run=True))["aten.rand_like"]


def test_cuda_runs_its_partitions():
    if not torch.cuda.is_available():
        with pytest.raises(Unsupported, match="needs a CUDA device"):
            split(noisy, X, accelerator="cuda")
        return
    result = split(noisy, X, accelerator="cuda", unsupported=["cumsum"])
    assert [step["device"] for step in steps(result)][-3:] == ["cuda", "cpu", "cuda"]
    assert result.module()(X).is_cpu
