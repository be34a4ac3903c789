"""A back end in one file."""

import subprocess
import sys
from functools import partial
from pkgutil import resolve_name

import pytest
import torch

import graphlathe
from graphlathe.backends.protocol import Backend, Variant, backend_of
from graphlathe.catalog import runtimes
from graphlathe.catalog.runtimes import RUNTIMES, Runtime, register
from tests.released.make_results import FOLDER
from tests.runtimes.support import Small, assert_behaves_like, small_call, small_program

HERE = "tests.runtimes.test_backends"


class Toy(Backend):
    def convert(self, program, folder, settings):
        torch.export.save(program, folder / "toy.pt2")
        (folder / "offset").write_text(str(settings.get("offset", 0)))

    @staticmethod
    def start(folder, details):
        module = torch.export.load(folder / "toy.pt2").module()
        add = partial(torch.add, other=int((folder / "offset").read_text()))
        return lambda inputs: list(map(add, module(*inputs)))

    def variants(self, graph, device, alone):
        return [Variant("off by one", {"offset": 1})]

    def usage(self, details):
        return "results = torch.export.load('toy.pt2').module()(*inputs)"


@pytest.fixture(scope="module")
def toy():
    register(Runtime("toy", "toy", f"{HERE}:Toy", f"{HERE}:Toy.start"))
    yield graphlathe.optimize(small_program(), format="toy")
    del RUNTIMES["toy"]


def test_one_line_gives_a_checked_bundle(toy):
    assert (toy.report.format, toy.report.verification.cases > 1) == ("toy", True)
    assert_behaves_like(graphlathe.load(toy.path), Small(), *small_call(5))
    assert "toy" in runtimes.buildable("cpu") and "toy" not in runtimes.buildable("cuda")


def test_the_second_heat_builds_variants_and_checks_them_too(toy):
    (variant,) = (found for found in toy.report.candidates if found.settings == "off by one")
    assert "differs" in variant.failure and not variant.delivered


@pytest.mark.parametrize("name", list(RUNTIMES))
def test_a_row_names_its_back_ends_own_loader(name):
    assert resolve_name(RUNTIMES[name].start) is backend_of(RUNTIMES[name]).start


def test_loading_imports_no_building_code():
    script = (
        f"import sys, graphlathe; graphlathe.load({str(FOLDER / 'split')!r});"
        "print(*{name.split('.')[1] for name in sys.modules if name.startswith('graphlathe.')})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "backends" in loaded and not loaded & {"jobs", "passes", "ir", "checking", "partition"}


def test_a_formats_name_stands_for_the_passes_of_its_runtimes():
    options = graphlathe.Options.parse({"disable": ["onnx"]})
    assert options.disables("openvino") and not options.disables("algebra")
