import json
import os
import shutil
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _pytree as pytree

import graphlathe
from graphlathe import InvalidProgram, Unsupported
from graphlathe.backends.protocol import backend_of
from graphlathe.bundles.admission import InvalidInputs
from graphlathe.bundles.flatten import flatten
from graphlathe.bundles.manifest import (
    Manifest,
    read_manifest,
    write_manifest,
)
from graphlathe.catalog.runtimes import RUNTIMES
from graphlathe.support.files import MANIFEST
from tests.runtimes.support import Small, assert_behaves_like, small_call, small_program


def write_bundle(program, folder, runtime):
    flat, details = flatten(program), {"runtime": runtime}
    backend = backend_of(RUNTIMES[runtime])
    backend.convert(flat.program, folder, {})
    flat.save_state(folder)
    manifest = Manifest(
        format="onnx",
        needs=backend.needs(details, torch.device("cpu")),
        usage=backend.usage(details),
        signature=flat.signature,
        details=details,
    )
    write_manifest(folder, manifest)
    return folder


@pytest.fixture(scope="module", params=["onnxruntime", "openvino"])
def folder(request, tmp_path_factory):
    return write_bundle(small_program(), tmp_path_factory.mktemp("bundle"), request.param)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def edit(folder, change):
    fields = json.loads((folder / MANIFEST).read_text())
    change(fields)
    (folder / MANIFEST).write_text(json.dumps(fields))


@pytest.mark.parametrize("batch", [1, 5])
def test_a_bundle_runs_like_the_original_in_float32(folder, batch):
    assert_behaves_like(graphlathe.load(folder), Small(), *small_call(batch))


@pytest.mark.parametrize("base", [".", "copy"])
def test_a_zip_runs_with_or_without_an_inner_folder(copy, tmp_path, base):
    root = copy if base == "." else tmp_path
    zipped = shutil.make_archive(str(tmp_path / "result"), "zip", root, base)
    assert_behaves_like(graphlathe.load(zipped), Small(), *small_call())


def test_the_usage_works_without_graphlathe_or_torch(folder):
    script = (
        "import sys, numpy as np\n"
        "sys.modules['graphlathe'] = sys.modules['torch'] = None\n"
        "inputs = [np.zeros(shape, np.float32) for shape in ((3, 3, 8, 8), 4, ())]\n"
        f"{read_manifest(folder).usage}"
        "print([result.shape for result in results])\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert printed.strip() == "[(), (3, 4), (3, 8, 6, 6)]"


def test_telemetry_is_off_before_the_runtimes_load():
    script = (
        "import os, sys, graphlathe.backends.onnx\n"
        "assert not {'openvino', 'onnxruntime'} & set(sys.modules)\n"
        "from openvino_telemetry import Telemetry\n"
        "print(Telemetry.opted_out_by_env(), os.environ['ORT_DISABLE_TELEMETRY'])\n"
    )
    clean = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=clean, text=True)
    assert printed.split() == ["True", "1"]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda m: m.update(version=99), Unsupported, "Upgrade Graphlathe"),
        (lambda m: m.pop("signature"), InvalidProgram, "signature: Field required"),
        (lambda m: m["files"].update({"../x": m["files"]["state.pt"]}), InvalidProgram, "outside"),
        (lambda m: m["needs"].update(torch="1.0.0"), Unsupported, r"torch 1\.0\.0 \(this is"),
        (lambda m: m["needs"].update(platform="Plan9 mips"), Unsupported, "Plan9 mips"),
        (lambda m: m["needs"].update(cpu_features=["avx9"]), Unsupported, "a CPU with avx9"),
        (lambda m: m["needs"].update(packages=["absent_runtime"]), Unsupported, "absent_runtime"),
        (lambda m: m["needs"].update(device="cuda", gpu_capability="1.0"), Unsupported, "CUDA|GPU"),
    ],
)
def test_a_bundle_that_does_not_fit_is_refused(copy, change, kind, message):
    edit(copy, change)
    with pytest.raises(kind, match=message):
        graphlathe.load(copy)


def test_damaged_and_missing_files_are_named(copy):
    (copy / "state.pt").write_bytes(b"short")
    with pytest.raises(InvalidProgram, match=r"state\.pt .* is damaged"):
        graphlathe.load(copy)
    (copy / "model.onnx.data").unlink()
    with pytest.raises(InvalidProgram, match=r"model\.onnx\.data is missing"):
        graphlathe.load(copy)
    (copy / MANIFEST).unlink()
    with pytest.raises(InvalidProgram, match="is not a bundle"):
        graphlathe.load(copy)


Pair = namedtuple("Pair", ["doubled", "halved"])
pytree._register_namedtuple(Pair, serialized_type_name="tests.runtimes.Pair")


class Integers(torch.nn.Module):
    def forward(self, ids, scale):
        return Pair(ids * 2, scale / 2)


@pytest.fixture(scope="module")
def on_openvino(tmp_path_factory):
    program = torch.export.export(Integers(), (torch.arange(3), torch.tensor(1.0)))
    return graphlathe.load(write_bundle(program, tmp_path_factory.mktemp("bundle"), "openvino"))


def test_openvino_refuses_integers_that_it_would_truncate(on_openvino):
    with pytest.raises(InvalidInputs, match="32 bits"):
        on_openvino(torch.tensor([0, 1, 2**40]), torch.tensor(1.0))


def test_threads_get_their_own_named_results(on_openvino):
    with ThreadPoolExecutor(3) as pool:
        pairs = list(pool.map(on_openvino, torch.arange(90).view(30, 3), torch.arange(30.0)))
    assert torch.equal(torch.cat([pair.doubled for pair in pairs]), torch.arange(90) * 2)
    assert torch.equal(torch.stack([pair.halved for pair in pairs]), torch.arange(30) / 2)
