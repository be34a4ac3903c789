"""The back end. Its result is the program itself."""

import re
from pathlib import Path

import torch
from torch.export import ExportedProgram

from graphlathe.archive.writer import write
from graphlathe.backends.eager import kernels, memory
from graphlathe.backends.eager.load import MODEL, start
from graphlathe.backends.protocol import Backend
from graphlathe.bundles.manifest import Details
from graphlathe.catalog import rules
from graphlathe.ir.nodes import all_nodes
from graphlathe.options import Target
from graphlathe.rewriting.context import Pass, Traits
from graphlathe.rewriting.driver import applying
from graphlathe.support.torch_private import OpOverload, pytree
from graphlathe.timing.tuning import Bench

_PASSES = (
    Pass(
        rules.Kernels.step(),
        applying(kernels.RULES),
        lambda c: not c.traits.on_gpu,
        rules.TIDY,
        lowers=True,
    ),
    Pass(
        rules.Memory.step(),
        memory.reuse_memory,
        lambda c: c.traits.runs_whole,
        rules.TIDY,
        lowers=True,
    ),
    Pass(
        "no-gradients",
        memory.refuse_gradients,
        lambda c: c.traits.runs_whole,
        rules.TIDY,
        required=True,
    ),
)
_LIBRARIES = {
    "mkldnn": "a PyTorch build with oneDNN, on an x86-64 CPU",
    "torchvision": "`import torchvision` before loading",
    "quantized_decomposed": "`import torch.ao.quantization.fx._decomposed` before loading",
}


class Eager(Backend):
    start = staticmethod(start)

    def traits(self, target: Target) -> Traits:
        return Traits() if target == "edge" else Traits(_PASSES, Bench, eager=True)

    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        write(program, folder / MODEL)

    def usage(self, details: Details) -> str:
        return f"import torch\nresults = torch.export.load({MODEL!r}).module()(*inputs)\n"


def stock_needs(program: ExportedProgram, device: str) -> list[str]:
    """What stock PyTorch needs in order to load and run the program."""
    targets = {node.target for node in all_nodes(program.graph_module)}
    spaces = {t.namespace for t in targets if isinstance(t, OpOverload)} - {"aten", "prims"}
    found = [f"torch {'.'.join(torch.__version__.split('.')[:2])} or later"]
    found += ["a CUDA device"] if device == "cuda" else []
    found += [_LIBRARIES.get(name, f"the {name} operators, registered") for name in sorted(spaces)]
    classes = re.findall(
        r'"type": "([\w.]+)\.\w+"', pytree.treespec_dumps(program.call_spec.out_spec)
    )
    homes = sorted(set(classes) - {"builtins", "collections", "torch"})
    return found + [f"`import {name}` before loading" for name in homes]
