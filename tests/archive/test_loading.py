"""Ordinary exports load, and what is written opens in stock torch."""

import collections
import json
import sys
import warnings
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from graphlathe.archive import custom_ops, validate
from graphlathe.archive.reader import load_inputs, read
from graphlathe.archive.stand_ins import StandIn
from graphlathe.archive.writer import write
from graphlathe.errors import InvalidOptions, InvalidProgram, Unsupported
from tests.archive.files import (
    CONSTANTS,
    GRAPH,
    SAMPLES,
    WEIGHTS,
    Function,
    Touch,
    entries_of,
    ordinary,
    pack,
)
from tests.hard_cases import CASES, Parts

X = torch.linspace(-1, 1, 24).reshape(8, 3)


def exported(function, *args, **options):
    return torch.export.export(Function(function), args, **options)


def describe(program):
    def value(node):
        tensor = node.meta.get("val")
        if not isinstance(tensor, torch.Tensor):
            return str(tensor)
        return str((type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device))

    nodes = [(value(node), node.meta.get("nn_module_stack")) for node in program.graph.nodes]
    return program.graph_module.code, nodes, program.range_constraints, program._guards_code


def round_trip(program, folder, **options):
    """The reader must build what stock torch builds, from torch's file and from the writer's."""
    torch.export.save(program, folder / "torch.pt2")
    loaded = read(folder / "torch.pt2", **options).program
    with warnings.catch_warnings(action="error"):
        write(loaded, folder / "ours.pt2")
    stock = torch.export.load(folder / "ours.pt2")
    assert describe(read(folder / "ours.pt2", **options).program) == describe(stock)
    args, kwargs = program.example_inputs
    expected = program.module()(*args, **kwargs)
    for copy in loaded, stock:
        args, kwargs = copy.example_inputs
        actual = copy.module()(*args, **kwargs)
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        for left, right in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
            assert torch.equal(left, right) if torch.is_tensor(left) else left == right
    return loaded


@pytest.mark.parametrize(
    ("name", "decomposed"),
    [
        ("shared_conv_weight_with_different_batchnorms", False),
        ("mutated_buffer_is_not_a_constant", True),
        ("per_channel_quantize_around_permutes", False),
        ("in_place_writes_keep_their_order", False),
        ("dynamic_sizes_cross_partitions", False),
        ("cond_branches_share_weights_with_the_outside", False),
        ("nested_inputs_and_non_tensor_outputs", False),
    ],
)
def test_hard_cases(tmp_path, name, decomposed):
    module, args, kwargs, shapes = CASES[name]()
    program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    round_trip(program.run_decompositions() if decomposed else program, tmp_path)


def in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x.T


def fused(x):
    image, weight = x.reshape(1, 2, 3, 4), x.reshape(-1)[:4].reshape(2, 2, 1, 1)
    convolve = torch.ops.mkldnn._convolution_pointwise
    return convolve(image, weight, None, [0, 0], [1, 1], [1, 1], 1, "relu", [0.0], "")


def suppress(x):
    import torchvision

    return torchvision.ops.nms(x.reshape(6, 4), x[:6, 0], 0.5)


PROGRAMS = {
    "data-dependent sizes": lambda x: x[x > 0].sum() + x[0, 0].item(),
    "infinities": lambda x: x.masked_fill(x > 0, -torch.inf).clamp(max=torch.inf),
    "bitwise operators": lambda x: (x > 0) & (x < 0.5) | (x < -0.5),
    "a keyword as an argument": lambda x: x.clone().uniform_(1, 1),
    "unused results": lambda x: x.max(0).values,
    "autocast": in_autocast,
    "oneDNN": fused,
    "torchvision": suppress,
}
if torch.__version__ >= "2.14":  # 2.11 cannot save it
    PROGRAMS["vmap"] = lambda x: torch.vmap(torch.sin)(x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_unusual_but_ordinary_programs(tmp_path, name):
    round_trip(exported(PROGRAMS[name], X), tmp_path)


def test_derived_sizes_and_float_arithmetic_on_sizes(tmp_path):
    size = Dim("size", min=2, max=64)
    program = exported(
        lambda a, b: (a[1:] * a.shape[0] ** 0.5, b[: int(a.shape[0] / 2)]),
        X,
        torch.ones(17),
        dynamic_shapes=(({0: Dim.AUTO}, {0: Dim.AUTO}),),
    )
    round_trip(program, tmp_path)
    shapes = (({0: size}, {0: 2 * size + 1}),)
    round_trip(
        exported(lambda a, b: (a + 1, b + 1), X, torch.ones(17), dynamic_shapes=shapes), tmp_path
    )
    assert read(tmp_path / "torch.pt2").program.run_decompositions({}).range_constraints
    assert validate(tmp_path / "torch.pt2").inputs[1].shape[0].startswith("f(s")


def test_an_operator_without_a_shape_function_can_be_traced_again(tmp_path):
    program = exported(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -9, 9), X)
    traced = round_trip(program, tmp_path).run_decompositions({})
    assert torch.equal(traced.module()(X), program.module()(X))


def test_the_summary(tmp_path):
    info = validate(pack(ordinary(), tmp_path / "a.pt2"))
    assert (info.device, info.torch_version) == ("cpu", torch.__version__)
    assert [(value.name, value.dtype) for value in info.inputs] == [
        ("x", "float32"),
        ("label", "string"),
    ]
    assert info.inputs[0].shape[1] == 3
    assert info.operators["aten.relu.default"] == 1
    assert info.nodes == sum(info.operators.values())
    assert info.has_sample_inputs


def test_guards_survive_reading_and_writing(tmp_path):
    write(read(pack(ordinary(), tmp_path / "a.pt2")).program, tmp_path / "b.pt2")
    module = torch.export.load(tmp_path / "b.pt2").module()
    assert module(torch.ones(10, 3), label="left")["y"].shape == (5, 6)
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(9, 3), label="left")


def test_no_sample_inputs(tmp_path):
    loaded = read(pack({**ordinary(), SAMPLES: b""}, tmp_path / "a.pt2"))
    write(loaded.program, tmp_path / "b.pt2")
    assert not loaded.info.has_sample_inputs
    assert torch.export.load(tmp_path / "b.pt2").example_inputs is None


@pytest.mark.parametrize("root", ["", "my model (1)/", "downloads/modèle/"])
def test_recompressed_by_a_zip_tool(tmp_path, root):
    entries = {"data/": b"", ".DS_Store": b"x", "extra/notes.txt": b"hello", **ordinary()}
    path = pack(entries, tmp_path / "a.zip", root, zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/model/._byteorder", b"x")
    expected = read(pack(ordinary(), tmp_path / "b.pt2")).program.state_dict
    torch.testing.assert_close(read(path).program.state_dict, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_saved_on_a_gpu(tmp_path, device):
    model = nn.Sequential(nn.Linear(3, 3), Function(lambda x: in_autocast(x + torch.ones(3))))
    entries = entries_of(torch.export.export(model, (X,)))
    for name in GRAPH, WEIGHTS, CONSTANTS:
        entries[name] = entries[name].replace(b'"cpu"', f'"{device}"'.encode())
    with zipfile.ZipFile(pack({SAMPLES: entries[SAMPLES]}, tmp_path / "s.zip")) as outer:
        inner = zipfile.ZipFile(outer.open(outer.namelist()[0]))
        parts = {name: inner.read(name) for name in inner.namelist()}
    place = f"{device}:0".encode()
    moved = b"X" + len(place).to_bytes(4, "little") + place
    parts = {name: data.replace(b"X\3\0\0\0cpu", moved) for name, data in parts.items()}
    assert any(moved in data for data in parts.values())
    entries[SAMPLES] = pack(parts, tmp_path / "s.zip", root="").read_bytes()

    loaded = read(pack(entries, tmp_path / "a.pt2"), device="cpu")
    assert loaded.info.device == ("cuda" if device == "cuda" else "cpu")
    actual = loaded.program.module()(*loaded.program.example_inputs[0])
    torch.testing.assert_close(actual, model(X), rtol=0, atol=0)


def test_moving_to_cuda(tmp_path):
    path = pack(ordinary(), tmp_path / "a.pt2")
    if not torch.cuda.is_available():
        with pytest.raises(Unsupported, match="no CUDA device"):
            read(path, device="cuda")
        return
    program = read(path, device="cuda").program
    args, kwargs = program.example_inputs
    assert program.module()(*args, **kwargs)["y"].is_cuda


def test_tied_weights_and_views_stay_shared(tmp_path):
    class Net(Parts):
        def forward(self, x):
            return x[:4] + self.whole + self.same + self.row + self.bits + self.none.sum()

    whole = torch.randn(3, 4).T
    parts = {"whole": whole, "same": whole, "row": whole[1], "none": torch.ones(0, 2)}
    program = torch.export.export(Net(**parts, bits=whole.view(torch.int32)), (X,))
    write(program, tmp_path / "a.pt2")
    for copy in read(tmp_path / "a.pt2").program, torch.export.load(tmp_path / "a.pt2"):
        state = copy.state_dict
        torch.testing.assert_close(state, dict(program.state_dict), check_stride=True)
        state["row"].zero_()
        assert not state["whole"][1].any()
        assert state["same"].data_ptr() == state["whole"].data_ptr()


def test_custom_metadata_survives(tmp_path):
    program = exported(torch.relu, X)
    list(program.graph.nodes)[1].meta["custom"] = {"group": ["it's", 1]}
    assert list(round_trip(program, tmp_path).graph.nodes)[1].meta["custom"] == {
        "group": ["it's", 1]
    }


LIBRARY = """
import torch

@torch.library.custom_op("{0}::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

double.register_fake(torch.empty_like)
"""


def calling(namespace, folder):
    entries = entries_of(exported(torch.ops.aten.clone, X))
    entries[GRAPH] = entries[GRAPH].replace(b"aten.clone", f"{namespace}.double".encode())
    entries[GRAPH] = entries[GRAPH].replace(b'"name": "self"', b'"name": "x"')
    return pack(entries, folder / "a.pt2")


@pytest.mark.parametrize("imported", [False, True])
def test_custom_operators_need_their_module_listed(tmp_path, monkeypatch, imported):
    module, namespace = f"kernels_{imported}", f"acme_{imported}"
    (tmp_path / f"{module}.py").write_text(LIBRARY.format(namespace))
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        __import__(module)
    path = calling(namespace, tmp_path)

    assert validate(path).custom_operators == [f"{namespace}.double.default"]
    with pytest.raises(InvalidProgram, match=f"{namespace}::double"):
        validate(path, custom_namespaces=["other"])
    with pytest.raises(InvalidProgram, match="custom_ops"):
        read(path, custom_ops=["json"])
    assert (module in sys.modules) == imported
    with pytest.raises(InvalidOptions, match="cannot import 'absent'"):
        read(path, custom_ops=["absent"])

    program = read(path, custom_ops=[module]).program
    assert torch.equal(program.module()(X), X * 2)
    assert torch.equal(
        read(path, custom_ops=custom_ops.used_by(program)).program.module()(X), X * 2
    )


def returning(kind, context, folder, **more):
    """A program that returns (x + 1, x + 2) in a class that this process has never seen."""
    entries = entries_of(exported(lambda x: (x + 1, x + 2), X))
    document = json.loads(entries[GRAPH])
    signature = document["graph_module"]["module_call_graph"][0]["signature"]
    spec = json.loads(signature["out_spec"])
    spec[1].update(type=kind, context=context)
    signature["out_spec"] = json.dumps(spec)
    document["graph_module"].update(more)
    return pack({**entries, GRAPH: json.dumps(document)}, folder / "a.pt2"), signature["out_spec"]


def test_an_output_class_has_a_stand_in_until_the_real_one_is_registered(tmp_path):
    path, spec = returning("hub.outputs.Result", '["logits", "hidden"]', tmp_path)
    early = read(path).program
    output = early.module()(X)
    assert isinstance(output, StandIn)
    assert output.logits is output["logits"] is output[0]
    assert torch.equal(output.hidden, X + 2)
    write(early, tmp_path / "b.pt2")
    assert pytree.treespec_dumps(read(tmp_path / "b.pt2").program.call_spec.out_spec) == spec

    class Result(collections.OrderedDict):
        pass

    pytree.register_pytree_node(
        Result,
        lambda value: (list(value.values()), list(value)),
        lambda values, keys: Result(zip(keys, values, strict=True)),
        serialized_type_name="hub.outputs.Result",
    )
    for program in early, read(path).program, torch.export.load(tmp_path / "b.pt2"):
        assert type(program.module()(X)) is Result


def test_dataclass_and_named_tuple_outputs(tmp_path):
    path, _ = returning("shop.Boxes", '[["low", "high"], ["mask"]]', tmp_path)
    assert torch.equal(read(path).program.module()(X).high, X + 2)

    fields = {"shop.Pair": {"field_names": ["low", "high"]}}
    path, spec = returning(
        "collections.namedtuple", "shop.Pair", tmp_path, treespec_namedtuple_fields=fields
    )
    write(read(path).program, tmp_path / "b.pt2")
    program = read(tmp_path / "b.pt2").program
    assert program.module()(X)._fields == ("low", "high")
    assert pytree.treespec_dumps(program.call_spec.out_spec) == spec


@pytest.mark.parametrize(
    ("saved", "calls"),
    [
        (X, [((X,), {})]),
        ((X, 2), [((X, 2), {})]),
        ({"x": X}, [((), {"x": X})]),
        (((X,), {"k": 1}), [((X,), {"k": 1})]),
        ([X, (X, X), {"x": X}], [((X,), {}), ((X, X), {}), ((), {"x": X})]),
    ],
)
def test_input_files(tmp_path, saved, calls):
    torch.save(saved, tmp_path / "inputs.pt")
    torch.testing.assert_close(load_inputs(tmp_path / "inputs.pt"), calls)


@pytest.mark.parametrize(
    ("saved", "message"),
    [([], "empty"), (3, "bare int"), (Touch("touched"), "unsafe"), (X.numpy(), "numpy")],
)
def test_bad_input_files(tmp_path, monkeypatch, saved, message):
    monkeypatch.chdir(tmp_path)
    torch.save(saved, "inputs.pt")
    with pytest.raises(InvalidOptions, match=message):
        load_inputs("inputs.pt")
    assert not (tmp_path / "touched").exists()
