"""Every part of a file that torch would interpret, and every file that is no program."""

import contextlib
import json
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch

from graphlathe.archive import grammar, validate
from graphlathe.archive.reader import read
from graphlathe.errors import InvalidProgram, LimitExceeded, Unsupported
from graphlathe.limits import Limits
from tests.archive.files import (
    CONSTANTS,
    GRAPH,
    SAMPLES,
    WEIGHTS,
    Touch,
    edited,
    ordinary,
    pack,
    pickled,
)

NODE = "graph_module/graph/nodes/1"
CALL = "graph_module/module_call_graph/0/signature"
SIZE = "graph_module/graph/tensor_values/x/sizes/0/as_expr/expr_str"
SPECS = "graph_module/signature/input_specs"
META = "config/linear.weight/tensor_meta"
CODE = "open('touched', 'w')"
LEAF = {"type": None, "context": None, "children_spec": []}


def tree(kind, context, *children):
    return {"type": kind, "context": context, "children_spec": list(children)}


def spec(root):
    return json.dumps([1, root])


def call_spec(argument, keyword="label"):
    positional = tree("builtins.tuple", "null", argument)
    keywords = tree("builtins.dict", json.dumps([keyword]), LEAF)
    return spec(tree("builtins.tuple", "null", positional, keywords))


@pytest.fixture(autouse=True)
def nothing_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("place", "value"),
    [(SIZE, CODE), ("guards_code", [CODE])],
)
def test_stock_torch_does_run_such_content(tmp_path, place, value):
    """Without this, the other tests could pass on content that is harmless anyway."""
    path = pack(edited(GRAPH, place, value), tmp_path / "a.pt2")
    with contextlib.suppress(Exception):
        torch.export.load(path).module()(torch.ones(8, 3), label="left")
    (tmp_path / "touched").unlink()


EDITS = [
    (GRAPH, SIZE, CODE, "not a symbolic size"),
    (GRAPH, SIZE, "Symbol('s0').__class__", "not a symbolic size"),
    (GRAPH, SIZE, f"Add({CODE!r}, Integer(1))", "not a symbolic size"),
    (GRAPH, SIZE, f"Symbol('s0', integer={CODE})", "not a symbolic size"),
    (GRAPH, SIZE, "Pow(Integer(9), Pow(Integer(9), Integer(9)))", "too large"),
    (GRAPH, SIZE, "Float('1e999999999')", "not a symbolic size"),
    (GRAPH, SIZE, "-" * 50_000 + "1", "not a symbolic size"),
    (GRAPH, "guards_code", [CODE], "not a guard"),
    (GRAPH, "guards_code", ["torch.save(1, 'touched')"], "not a guard"),
    (GRAPH, "guards_code", ["L['x'].numpy().tofile('touched')"], "not a guard"),
    (GRAPH, "guards_code", ["L['\"+str(1)+\"'] == 1"], "quotes"),
    (GRAPH, "guards_code", [f"True, '')\n  {CODE}\n  (1"], "not a guard"),
    (GRAPH, "guards_code", ["9**9**9 > 0"], "too large"),
    (GRAPH, "guards_code", ["((2**64)**64)**64 > 0"], "too large"),
    (GRAPH, "graph_module/graph/inputs/4", {"as_string": f"' or {CODE} or '"}, "quotes"),
    (GRAPH, f"{SPECS}/4/constant_input/value", {"as_string": "a\nb"}, "control characters"),
    (GRAPH, f"{SPECS}/4/constant_input/name", f"a={CODE}", "plain Python name"),
    (GRAPH, f"{NODE}/target", "torch.save", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.os.system", "not an operator"),
    (GRAPH, f"{NODE}/target", "_operator.attrgetter", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.ops.aten.from_file.default", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.ops.aten.save.default", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.ops.aten.add.Tensor.__class__", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.ops.aten.__class__.mro", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.ops.image.write_file.default", "not an operator"),
    (GRAPH, f"{NODE}/target", "torch.ops.aten.add.Tensor\n", "not an operator"),
    (
        GRAPH,
        f"{NODE}/target",
        "torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch",
        "not an operator",
    ),
    (GRAPH, f"{NODE}/inputs/0/arg", {"as_operator": "torch.load"}, "not an operator"),
    (
        GRAPH,
        f"{NODE}/inputs/0/arg",
        {"as_string_to_argument": {"a": {"as_operator": "torch.load"}}},
        "not an operator",
    ),
    (GRAPH, f"{NODE}/name", f"a = {CODE}; b", "plain Python name"),
    (GRAPH, f"{NODE}/inputs/0/name", f"a={CODE}, b", "plain Python name"),
    (GRAPH, f"{NODE}/outputs/0/as_tensor/name", "__import__", "plain Python name"),
    (GRAPH, f"{NODE}/inputs/0/arg", {"as_int": CODE}, "valid integer"),
    (GRAPH, f"{NODE}/inputs/0/arg", {"as_int": 1, "as_float": 1.0}, "exactly one"),
    (GRAPH, f"{NODE}/inputs/0/arg", {"as_custom_obj": {}}, "custom objects"),
    (GRAPH, f"{NODE}/metadata/custom", "[" * 100_000, "nested too deeply"),
    (GRAPH, f"{CALL}/forward_arg_names", [f"x={CODE}", "label"], "plain Python name"),
    (GRAPH, f"{CALL}/in_spec", call_spec(LEAF, "a=print(1)"), "plain Python name"),
    (GRAPH, f"{CALL}/in_spec", call_spec(tree("builtins.dict", '["a\'b"]', LEAF)), "quotes"),
    (
        GRAPH,
        f"{CALL}/in_spec",
        call_spec(tree("my.Batch", '[["a=print(1)"]]', LEAF)),
        "plain Python name",
    ),
    (
        GRAPH,
        f"{CALL}/out_spec",
        spec(tree("collections.defaultdict", {"default_factory_module": "this"}, LEAF)),
        "cannot be loaded safely",
    ),
    (
        GRAPH,
        f"{CALL}/out_spec",
        spec(tree("builtins.dict", '[{"__enum__": true, "fqn": "this:s", "name": "a"}]', LEAF)),
        "not strings or integers",
    ),
    (GRAPH, f"{SPECS}/0/parameter/parameter_name", 'a"+print(1)+"', "quotes"),
    (GRAPH, f"{SPECS}/0/parameter/parameter_name", "linear.__class__", "special attribute"),
    (GRAPH, f"{SPECS}/0/parameter/parameter_name", "_\uff3fclass__", "special attribute"),
    (GRAPH, f"{SPECS}/0/parameter/parameter_name", "other", "which the archive lacks"),
    (GRAPH, "range_constraints/u99999999999", {"min_val": 0, "max_val": 1}, "index above"),
    (GRAPH, "range_constraints/u+9_999_999_999", {"min_val": 0, "max_val": 1}, "index above"),
    (GRAPH, "schema_version/major", 7, "too old"),
    (GRAPH, "schema_version/major", 9, "too new"),
    (WEIGHTS, "config/linear.weight/use_pickle", True, "not a plain tensor"),
    (CONSTANTS, "config/offset/path_name", "opaque_obj_0", "not a plain tensor"),
    (WEIGHTS, "config/linear.weight/path_name", "../../models/model.json", "not a plain tensor"),
    (WEIGHTS, f"{META}/storage_offset", {"as_int": 1}, "needs 40 bytes, but only 36"),
    (WEIGHTS, f"{META}/strides/0", {"as_int": -3}, "greater than or equal to 0"),
]


@pytest.mark.parametrize(
    ("entry", "place", "value", "message"), EDITS, ids=lambda value: str(value)[-30:]
)
def test_an_edited_field_is_refused(tmp_path, entry, place, value, message):
    path = pack(edited(entry, place, value), tmp_path / "a.pt2")
    for opener in validate, read:
        with pytest.raises(InvalidProgram, match=message):
            opener(path)


def test_subgraphs_are_checked_too(tmp_path):
    entries = ordinary()
    entries[GRAPH] = entries[GRAPH].replace(b"torch.ops.aten.relu.default", b"torch.save")
    with pytest.raises(InvalidProgram, match=r"torch\.save"):
        validate(pack(entries, tmp_path / "a.pt2"))


def test_torchscript_builtins_are_not_operators(tmp_path):
    entries = edited(GRAPH, f"{NODE}/target", "torch.ops.aten.format.default")
    with pytest.raises(Unsupported, match=r"aten\.format\.default"):
        read(pack(entries, tmp_path / "a.pt2"))


def test_metadata_that_torch_would_follow_is_dropped(tmp_path):
    entries = edited(GRAPH, f"{NODE}/metadata/source_fn_stack", "a,torch.save")
    graph = read(pack(entries, tmp_path / "a.pt2")).program.graph
    assert not any("source_fn_stack" in node.meta for node in graph.nodes)


def test_a_guard_loses_its_comments():
    assert grammar.guard("L['x'].size()[0]>2 # \"), print(1)") == "L['x'].size()[0] > 2"


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (pickled(((Touch("touched"),), {})), "unsafe unpickling"),
        (pickle.dumps(Touch("touched")), "not written by torch.save"),
        (pickled((({"a'b": torch.ones(8, 3)},), {"label": "left"})), "quotes"),
        (pickled(((torch.ones(8, 3),), {})), "do not match"),
        (pickled(torch.ones(8, 3)), r"not \(args, kwargs\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sample_inputs_are_plain_data(tmp_path, samples, message):
    with pytest.raises(InvalidProgram, match=message):
        read(pack({**ordinary(), SAMPLES: samples}, tmp_path / "a.pt2"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/aotinductor/model/a.so", "AOTInductor"),
        ("data/weights/model.pt", "torch 2.8 or earlier"),
        ("data/constants/model.pt", "torch 2.8 or earlier"),
        ("data/constants/opaque_obj_0", "pickled custom objects"),
        ("models/second.json", "2 programs"),
        ("extra/../../a", "outside the archive"),
        ("models\\model.json", "twice"),
        ("run.py", "no part of a program"),
    ],
)
def test_an_extra_entry_is_refused(tmp_path, name, message):
    path = pack({**ordinary(), name: pickled(Touch("touched"))}, tmp_path / "a.pt2")
    with pytest.raises(InvalidProgram, match=message):
        validate(path)


def test_weights_without_data_are_not_taken_for_zeros(tmp_path):
    path = pack({**ordinary(), "data/weights/weight_0": b""}, tmp_path / "a.pt2")
    with pytest.raises(InvalidProgram, match="fake or meta"):
        validate(path)


def test_a_flipped_bit_in_a_weight_is_found(tmp_path):
    entries = ordinary()
    path = pack(entries, tmp_path / "a.pt2")
    data = bytearray(path.read_bytes())
    data[data.index(entries["data/weights/weight_0"])] ^= 1
    path.write_bytes(data)
    with pytest.raises(InvalidProgram, match="Bad CRC"):
        read(path)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    data = pack(ordinary(), tmp_path / "a.pt2").read_bytes()
    for length in range(10, len(data), 101):
        (tmp_path / "cut.pt2").write_bytes(data[:length])
        with pytest.raises(InvalidProgram, match="truncated"):
            validate(tmp_path / "cut.pt2")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "empty"),
        (pickled({"weight": torch.ones(1)}), "a checkpoint"),
        (pickle.dumps(Touch("touched")), "a pickle"),
        (b"\x08\x0a\x12\x07pytorch\x1a\x06", "an ONNX model"),
        (b'\x08\x12\0\0\0\0\0\0{"weight":{}}', "a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"hello", "not a torch.export program"),
        ({"m/data.pkl": b"", "m/constants.pkl": b""}, "TorchScript"),
        ({"serialized_exported_program.json": b"{}", "version": b"7.3"}, "2.8 or earlier"),
        ({"model.pt2": b""}, "unpack it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(tmp_path, content, kind):
    path = tmp_path / "a.pt2"
    pack(content, path, root="") if isinstance(content, dict) else path.write_bytes(content)
    with pytest.raises(InvalidProgram, match=kind) as refusal:
        validate(path)
    assert "torch.export.save(" in str(refusal.value)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InvalidProgram, match="No such file"):
        validate(tmp_path / "absent.pt2")
    with pytest.raises(InvalidProgram, match="a folder"):
        validate(tmp_path)


def test_compression_without_a_memory_bound_is_refused(tmp_path):
    with pytest.raises(InvalidProgram, match="compression method"):
        validate(pack(ordinary(), tmp_path / "a.pt2", method=zipfile.ZIP_BZIP2))


@pytest.mark.parametrize("name", Limits.model_fields)
def test_each_limit_names_itself(tmp_path, name):
    with pytest.raises(LimitExceeded, match=f"`{name}`"):
        validate(pack(ordinary(), tmp_path / "a.pt2"), Limits(**{name: 1}))


@pytest.mark.parametrize(
    ("entries", "name"),
    [
        (lambda: edited(WEIGHTS, f"{META}/sizes/0", {"as_int": 2**60}), "tensor_bytes"),
        (lambda: {**ordinary(), GRAPH: b'{"graph_module":' + b"[" * 10_000}, "nesting"),
        (lambda: {**ordinary(), GRAPH: b"[" + b"[]," * 13_000_000}, "nodes"),
        (
            lambda: {**ordinary(), SAMPLES: pickled(((torch.ones(1).expand(2**50),), {}))},
            "tensor_bytes",
        ),
    ],
)
def test_the_default_limits_stop_a_bomb(tmp_path, entries, name):
    with pytest.raises(LimitExceeded, match=f"`{name}`"):
        read(pack(entries(), tmp_path / "a.pt2"))


def test_validation_needs_no_torch(tmp_path):
    script = (
        "import sys, graphlathe.archive, graphlathe.support.files;"
        "print(graphlathe.archive.validate(sys.argv[1]).weight_bytes, 'torch' in sys.modules)"
    )
    path = pack(ordinary(), tmp_path / "a.pt2")
    assert subprocess.check_output([sys.executable, "-c", script, path]) == b"60 False\n"
