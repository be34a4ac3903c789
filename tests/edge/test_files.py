"""Files for phones, judged by their own runtimes and by reading their bytes."""

import json
import math
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from torch import nn

import graphlathe
from graphlathe.backends.litert.build import LiteRt
from graphlathe.bundles.flatten import flatten
from graphlathe.catalog.runtimes import LITERT
from graphlathe.ir.functional import functionalize, with_own_outputs
from graphlathe.ir.program import Program
from graphlathe.jobs import converted
from graphlathe.passes.layout import census
from graphlathe.report import Candidate, Inventory, Latency, Transpose
from tests.engine.harness import Net, Optimized, conv, image
from tests.support import require_program


def hybrid():
    def forward(s, x):
        tokens = s.stem(x).relu().flatten(2).mT
        heads = s.qkv(s.norm(tokens)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        tokens = tokens + s.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return s.head(tokens.mT.unflatten(2, (4, 4))), tokens[:, 0].cumsum(1)

    parts = {"stem": conv(3, 32, stride=2), "head": conv(32, 5), "norm": nn.LayerNorm(32)}
    return Net(forward, **parts, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32))


@pytest.fixture(scope="module", params=["tflite", "pte"])
def made(request, tmp_path_factory):
    require_program(str(LITERT.python))
    net, path = hybrid(), tmp_path_factory.mktemp("edge") / f"model.{request.param}"
    program = torch.export.export(net, (image(3, 8, 1),))
    # The request keeps the choice from resting on timing.
    return net, graphlathe.optimize(program, path, format=request.param, enable=["dead-code"])


def test_the_file_runs_in_its_runtime_and_through_load(made):
    (net, result), x = made, image(3, 8, 1)
    if result.report.format == "tflite":
        outputs = Interpreter(str(result.path)).get_signature_runner()(args_0=x.numpy())
        bare = [torch.from_numpy(outputs[f"output_{at}"]) for at in range(2)]
    else:
        program = Runtime.get().load_program(result.path)
        bare = program.load_method("forward").execute([x])
    for outputs in (bare, graphlathe.load(result.path)(x)):
        torch.testing.assert_close(tuple(outputs), net(x), atol=1e-4, rtol=1e-4)
    manifest = json.loads(zipfile.ZipFile(result.path).read("manifest.json"))
    assert manifest["format"] == result.report.format and result.report.target == "edge"


def test_the_counts_are_the_files(made):
    report, data = made[1].report, made[1].path.read_bytes()
    before, after = report.converted.before, report.converted.after
    assert (report.before.transposes, report.after.transposes) == (before.traffic, after.traffic)
    assert before.traffic.count >= 8 and after.delegates <= before.delegates
    assert [(x.operator.lower(), x.module) for x in after.outside] == [("cumsum", "")]
    if report.format == "tflite":
        model = tflite.ModelT.InitFromPackedBuf(data)
        codes = [model.operatorCodes[x.opcodeIndex] for x in model.subgraphs[0].operators]
        assert [x.builtinCode for x in codes].count(tflite.BuiltinOperator.TRANSPOSE) == 2
        assert any(b"stem#" in tensor.name for tensor in model.subgraphs[0].tensors)
        assert [x.module for x in report.transposes] == ["stem", "head"]
    else:
        (plan,) = deserialize_pte_binary(data).program.execution_plan
        assert len(plan.delegates) == after.delegates == 1 and after.traffic.count == 4
        frames = [frame for each in plan.chains[0].stacktrace for frame in each.items]
        assert {"stem", "norm", "out"} <= {frame.filename for frame in frames}
    drawn = {node.name: node for node in report.graphs.after}
    assert all(drawn[x.node].module == x.module for x in report.transposes)
    assert sum(node.transpose for node in drawn.values()) == after.traffic.count


def test_a_damaged_file_is_refused_and_a_sound_one_described(made, tmp_path):
    data = bytearray(made[1].path.read_bytes())
    data[len(data) // 2] ^= 1
    (damaged := tmp_path / "damaged").write_bytes(data)
    with pytest.raises(graphlathe.InvalidProgram, match="checksum"):
        graphlathe.load(damaged)
    command = [sys.executable, "-m", "graphlathe_cli", "inspect", made[1].path]
    assert f"in the {made[1].report.format} format" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("converter", ["litert", "executorch"])
def test_either_graph_lowers_under_stock_executorch(converter):
    net, x = hybrid(), image(3, 8, 1)
    done = Optimized(net, x, target="edge", converter=converter)
    lowered = to_edge_transform_and_lower(done.program, partitioner=[XnnpackPartitioner()])
    program = Runtime.get().load_program(lowered.to_executorch().buffer)
    outputs = program.load_method("forward").execute([x])
    torch.testing.assert_close(tuple(outputs), net(x), atol=1e-4, rtol=1e-4)


def test_a_plain_network_gets_no_permutes_for_executorch():
    def forward(s, x):
        y = s.a(x).relu()
        return s.b(y * y.mean((2, 3), keepdim=True).sigmoid() + x)

    done = Optimized(Net(forward, a=conv(), b=conv()), image(), target=None, converter="executorch")
    assert done.report.target == "edge" and done.operators["permute"] == 0


def attended(s, x):
    tokens = s.c(x).flatten(2).mT
    return s.m(tokens, tokens, tokens, need_weights=False)[0]


ESTIMATED = {
    "lstm": (lambda s, x: s.m(x[:, 0])[0], {"m": nn.LSTM(6, 4, batch_first=True)}),
    "gru": (lambda s, x: s.m(x[:, 0])[0], {"m": nn.GRU(6, 4, batch_first=True)}),
    "attention": (attended, {"c": conv(4, 8), "m": nn.MultiheadAttention(8, 2, batch_first=True)}),
    "permutes": (lambda s, x: x.permute(0, 2, 3, 1).transpose(0, 1), {}),
    "pools": (
        lambda s, x: F.avg_pool2d(F.max_pool2d(x, 2).flatten(2).unflatten(2, (3, 3)), 2),
        {},
    ),
    "reshape": (lambda s, x: s.b(s.a(x).relu().reshape(2, 8, 3, 6)), {"a": conv(), "b": conv(8)}),
}


@pytest.mark.parametrize("name", ESTIMATED)
def test_the_estimate_is_what_litert_leaves(name, tmp_path):
    require_program(str(LITERT.python))
    function, parts = ESTIMATED[name]
    upload = torch.export.export(Net(function, **parts), (image(),))
    estimate = census(Program.open(functionalize(upload), {}).lowered()).transposes
    flat = flatten(functionalize(with_own_outputs(upload)))
    flat.program.example_inputs = upload.example_inputs
    counted = LiteRt().convert_and_count(flat.program, tmp_path, {}).transposes
    assert sorted(x.bytes for x in estimate) == sorted(x.bytes for x in counted)


def test_the_operator_that_fixes_the_order_is_blamed():
    class Regroup(nn.Module):
        def forward(self, x):
            return x.reshape(2, 8, 3, 6)

    net = nn.Sequential(conv(), nn.ReLU(), Regroup(), nn.Tanh(), conv(8))
    _, into, out_of, _ = Optimized(net, image(), target="edge").report.transposes
    assert into.forced_by == "aten.reshape needs another order than aten.convolution gives"
    assert out_of.forced_by == "aten.convolution needs another order than aten.reshape gives"
    assert into.module == out_of.module == "2" and "test_files.py" in into.source


@pytest.mark.parametrize(("converter", "count"), [("litert", 2), ("executorch", 1)])
def test_a_channels_last_input_is_credited_where_the_runtime_takes_it(converter, count):
    x = image().contiguous(memory_format=torch.channels_last)
    done = Optimized(Net(lambda s, x: s.a(x), a=conv()), x, target="edge", converter=converter)
    assert done.report.before.transposes.count == count


@pytest.mark.parametrize(
    ("milliseconds", "count", "words"),
    [(2, 0, "slower"), (1, 2, "added transposes"), (0.5, 2, ""), (1, 1, "")],
)
def test_the_converters_own_file_is_kept_where_it_is_better(milliseconds, count, words):
    def side(time, transposes):
        latency = Latency(median_ms=time, p90_ms=time, samples_ms=[time] * 30)
        listed = [Transpose(node="", bytes=4, forced_by="", module="")] * transposes
        return (
            converted.Entry(Candidate(runtime="litert", graph="uploaded", latency=latency)),
            Inventory(size_bytes=1, delegates=1, transposes=listed, outside=[]),
        )

    (theirs, before), (ours, after) = side(1, 1), side(milliseconds, count)
    reason = converted._why_worse(theirs, ours, before, after)
    assert words in reason and bool(reason) == bool(words)


def test_state_lookups_and_dynamic_sizes_in_a_pte():
    def forward(s, ids):
        s.total.add_(rows := s.table(ids).sum(0))
        return s.total * 2, rows.relu()

    net = Net(forward, table=nn.Embedding(9, 4), total=torch.zeros(4))
    sizes = (({0: torch.export.Dim("count", max=12)},),)
    program = torch.export.export(net, (torch.tensor([1, 2, 3]),), dynamic_shapes=sizes)
    result = graphlathe.optimize(program, format="pte")
    run, ids = result.module(), torch.arange(7)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(run(ids), net(ids))
    assert "from 0 to 8" in " ".join(result.report.notes)
    assert math.isfinite(result.report.timing.speedup)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "pte", "target": "cpu"}, "'pte' goes with target 'edge'"),
        ({"format": "pte", "converter": "litert"}, "made by the converter 'executorch'"),
        ({"converter": "executorh"}, "did you mean 'executorch'"),
        ({"runtimes": ["litert"]}, "does not make format 'fastest'"),
    ],
)
def test_options_that_clash_are_explained(options, words):
    with pytest.raises(graphlathe.InvalidOptions, match=words):
        graphlathe.Options.parse(options)


def test_a_missing_converter_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHLATHE_LITERT_ENV", str(tmp_path))
    with pytest.raises(graphlathe.Unsupported, match="litert-torch in an environment of its own"):
        graphlathe.optimize(torch.export.export(conv(), (image(),)), format="tflite")
