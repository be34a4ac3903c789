import itertools
import random

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import graphlathe
from graphlathe import interface
from graphlathe.passes.layout import Handler, handlers, register_handler
from graphlathe.rewriting.cut import ALWAYS, NEVER, Term, cheapest
from tests.engine.harness import Net, Optimized, conv, image

quantized = torch.ops.quantized_decomposed


@torch.library.custom_op("layout_tests::shift", mutates_args=())
def shift(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.roll(1, dim).contiguous()


shift.register_fake(lambda x, dim: x.new_empty(x.shape))


def between_convolutions(middle, **options):
    x = image(size=4)
    channels = middle(x).shape[1]
    net = Net(lambda s, x: s.b(middle(s.a(x))), a=conv(), b=conv(channels))
    return Optimized(net, x, **{"target": "edge", "disable": ["algebra"], **options})


@pytest.mark.parametrize("largest", [20, 2**40])
def test_the_cut_matches_brute_force(largest):
    choose = random.Random(0)
    for _ in range(150):
        count, terms = choose.randint(3, 9), []
        for _ in range(choose.randint(1, 14)):
            one, *several = choose.sample(range(count), choose.randint(2, min(4, count)))
            sides = choose.sample([[one], several], 2)
            terms.append(Term(choose.randint(1, largest), *sides))

        def cost(chosen, terms=terms):
            on = {ALWAYS, *chosen}
            return sum(t.price for t in terms if on & set(t.switched) and set(t.kept) - on)

        free = range(NEVER + 1, count)
        subsets = (c for size in range(count) for c in itertools.combinations(free, size))
        assert cost(cheapest(count, terms)) == pytest.approx(min(map(cost, subsets)), rel=1e-8)


def quantize_and_back(x):
    grid = (torch.linspace(0.1, 0.4, 4), torch.zeros(4).long(), 1, -128, 127, torch.int8)
    return quantized.dequantize_per_channel(quantized.quantize_per_channel(x, *grid), *grid)


FOLLOW = {
    "broadcast": lambda x: x * x[0, :, :1] + x[0, 0],
    "reduction": lambda x: x - x.amax(-1, True) + x.std((1, 2), keepdim=True),
    "dropped axes": lambda x: x * x.sum((2, 3))[..., None, None],
    "softmax": lambda x: x.softmax(1).cumsum(-1),
    "cat and split": lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1),
    "pad": lambda x: F.pad(F.pad(x, (1, 0, 0, 2, 1, 1), value=2), (1, 1, 1, 1), "reflect"),
    "indexing": lambda x: x[:, torch.tensor([2, 0])][:, :, :, torch.tensor([1, 1, 3])],
    "sort": lambda x: x.sort(1).values + x.topk(1, -1).values,
    "pool and resize": lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=3.0),
    "group norm": lambda x: F.instance_norm(F.group_norm(x, 2)),
    "layer norm": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2),
    "tokens": lambda x: F.layer_norm(x.flatten(2).mT, [4]).mT.unflatten(2, (4, 4)),
    "quantize": quantize_and_back,
}


@pytest.mark.parametrize("name", FOLLOW)
def test_only_the_boundary_is_transposed(name):
    report = between_convolutions(FOLLOW[name]).report
    assert report.after.transposes.count == 2
    assert report.missing_handlers == []


def test_permutes_are_only_wrappers():
    net = Net(lambda s, x: s.b(F.silu(y := s.a(x)) + y).relu(), a=conv(), b=conv())
    done = Optimized(net, image(), target="edge", channels_last=["all"], check=False)
    assert done.report.after.transposes.count == 0
    for node in done.program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.permute.default
    ):
        neighbours = [node.args[0]], node.users
        assert any(all("convolution" in str(n.target) for n in side) for side in neighbours)
    x = image()
    expected = net(x).permute(0, 2, 3, 1)
    actual = done.program.module()(interface.apply(done.report.interface[0], x))
    torch.testing.assert_close(actual, expected)
    assert actual.is_contiguous()


def test_a_channels_last_input_keeps_its_guards():
    net = Net(lambda s, x: s.a(x).unflatten(2, (-1, 2)).sum(3), a=conv())
    options = {"target": "edge", "channels_last": ["inputs_0"], "check": False}
    done = Optimized(net, image(), dynamic=[{2: Dim.AUTO}], **options)
    assert done.program.module()(torch.randn(2, 10, 6, 4)).shape == (2, 4, 5, 6)
    with pytest.raises(AssertionError, match="Guard"):
        done.program.module()(torch.randn(2, 7, 6, 4))


@pytest.mark.parametrize(("name", "words"), [("y", "there are: inputs_0"), ("inputs_0", "writes")])
def test_an_impossible_interface_is_explained(name, words):
    with pytest.raises(graphlathe.InvalidOptions, match=words):
        Optimized(Net(lambda s, x: x.add_(1) * 2), image(), channels_last=[name])


def test_the_caller_can_do_the_shuffle():
    net, x = Net(lambda s, x: s.a(x), a=conv(3, 8, 7, stride=2)), torch.randn(2, 3, 11, 12)
    done = Optimized(net, x, shuffle_inputs=["inputs_0"], check=False)
    (change,) = done.report.interface
    indices = interface.gather_indices(change, x.shape)
    gathered = x.flatten()[indices].where(indices >= 0, 0).reshape(change.shape)
    assert torch.equal(gathered, interface.apply(change, x))
    torch.testing.assert_close(done.program.module()(gathered), net(x))
    with pytest.raises(graphlathe.InvalidOptions, match="only reader"):
        Optimized(Net(lambda s, x: (s.a(x), x + 1), a=net.a), x, shuffle_inputs=["inputs_0"])


def test_the_cut_transposes_the_smaller_tensor_where_greedy_does_not():
    net = Net(lambda s, x: s.a(x).repeat(1, 8, 1, 1).sin(), a=conv())
    options = {"target": "edge"}
    cut, greedy = (
        Optimized(net, image(), partitioner=name, **options).program
        for name in ("min-cut", "greedy")
    )
    last = [program.graph.output_node().args[0][0].args[0].target for program in (cut, greedy)]
    assert last == [torch.ops.aten.sin.default, torch.ops.aten.permute.default]


def test_a_shared_conversion_is_counted_once_and_explained():
    net = Net(lambda s, x: s.a(x) * s.b(x), a=conv(), b=conv(kernel=1))
    first, last = Optimized(net, image(), target="edge").report.transposes
    assert (first.bytes, last.bytes, first.module) == (4 * 288, 4 * 288, "a")
    assert "aten.convolution needs" in first.forced_by
    assert "harness.py:" in first.source


def test_an_unknown_operator_is_a_barrier_until_it_has_a_handler(monkeypatch):
    monkeypatch.setattr(handlers, "_TABLE", dict(handlers._TABLE))
    report = between_convolutions(lambda x: shift(x, 2)).report
    assert (report.after.transposes.count, report.missing_handlers) == (4, ["layout_tests.shift"])
    register_handler(torch.ops.layout_tests.shift, Handler(axes=["dim"]))
    report = between_convolutions(lambda x: shift(x, 2)).report
    assert (report.after.transposes.count, report.missing_handlers) == (2, [])


def test_branches_of_a_cond_are_laid_out_too():
    def forward(s, x):
        return torch.cond(x.sum() > 0, lambda y: s.b(s.n(s.a(y))), lambda y: y.sin(), (x,))

    done = Optimized(Net(forward, a=conv(), b=conv(), n=nn.GroupNorm(2, 4)), image(), target="edge")
    assert (done.report.before.transposes.count, done.report.after.transposes.count) == (4, 2)


@pytest.mark.parametrize("target", ["cpu", "edge"])
def test_every_node_names_its_module(target):
    net = nn.Sequential(nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU()), conv()).eval()
    options = {"target": target, "enable": ["conv-kernel"], "strip_source": True}
    done = Optimized(net, image(), **options)
    nodes = [node for node in done.program.graph.nodes if node.op == "call_function"]
    listed = {node.name: node.module for node in done.report.graphs.after}
    for node in nodes:
        path, kind = list(node.meta["nn_module_stack"].values())[-1]
        assert type(net.get_submodule(path)).__name__ == kind.rpartition(".")[2]
        assert listed[node.name] == path != ""
    assert b'.py\\"' not in done.result.path.read_bytes()
    assert ".py" not in done.report.model_dump_json()


def test_group_norm_stays_accurate_far_from_zero():
    net = Net(lambda s, x: s.b(s.n(F.max_pool2d(x, 2))), n=nn.GroupNorm(2, 4), b=conv())
    done = Optimized(net, image(size=64))
    assert done.operators["contiguous"] == 2
    far = image(size=64) + 300
    torch.testing.assert_close(done.program.module()(far), net(far), atol=1e-3, rtol=0)
