"""The back end."""

import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch.export import ExportedProgram

from graphlathe.archive.writer import write
from graphlathe.backends.edge import heads, spell_out
from graphlathe.backends.edge.backend import EdgeBackend, modules_of
from graphlathe.backends.edge.owners import OWNERS
from graphlathe.backends.litert import strided
from graphlathe.backends.litert.inventory import debug_name, inventory
from graphlathe.backends.litert.load import start
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.single_file import MODEL
from graphlathe.catalog import rules
from graphlathe.catalog.runtimes import LITERT
from graphlathe.errors import Unsupported
from graphlathe.options import Target
from graphlathe.report import Inventory
from graphlathe.rewriting.context import Converter, Pass, Traits
from graphlathe.rewriting.driver import applying

_FORMS = Pass(
    rules.Edge.step(),
    applying(spell_out.RULES, heads.RULES, strided.RULES),
    after=rules.Convolutions.step(),
)


class LiteRt(EdgeBackend):
    start = staticmethod(start)

    def traits(self, target: Target) -> Traits:
        converter = Converter(cancels_permutes=True, broadcasts_products=True)
        return Traits((_FORMS, OWNERS), converter=converter)

    def convert_and_count(
        self, program: ExportedProgram, folder: Path, settings: Details
    ) -> Inventory:
        # The converter names each tensor after the classes in this stack.
        for node, module in modules_of(program).items():
            node.meta["nn_module_stack"] = {"model": ("", debug_name(module, node.name))}
        with tempfile.TemporaryDirectory() as scratch:
            write(program, source := Path(scratch, "flat.pt2"))
            _convert(source, folder / MODEL)
        return inventory(folder / MODEL)

    def usage(self, details: Details) -> str:
        return (
            "from ai_edge_litert.interpreter import Interpreter\n"
            "run = Interpreter('model.tflite').get_signature_runner()\n"
            "results = run(args_0=array)  # {'output_0': ...}\n"
        )


@cache
def _converter(for_process: int) -> "subprocess.Popen[str]":
    """It takes seconds to start, so it serves until this process ends."""
    command = [str(LITERT.python), "-I", str(Path(__file__).with_name("converter.py"))]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True
    )


def _convert(source: Path, destination: Path) -> None:
    converter = _converter(os.getpid())
    assert converter.stdin and converter.stdout
    print(json.dumps([str(source), str(destination)]), file=converter.stdin, flush=True)
    if not (answer := converter.stdout.readline()):
        _converter.cache_clear()
        raise Unsupported(f"litert-torch ended with status {converter.wait()}")
    if failure := json.loads(answer):
        raise Unsupported(f"litert-torch cannot convert it: {failure}")
