"""Finds device faults with no GPU, on tensors that hold CPU data and say that they are on CUDA."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.overrides import TorchFunctionMode

from benchmarks.models import exported
from graphlathe import Options
from graphlathe.archive import validate
from graphlathe.archive.reader import read
from graphlathe.archive.writer import write
from graphlathe.backends.protocol import backend_of
from graphlathe.catalog.runtimes import AOTI, TORCH
from graphlathe.ir.functional import functionalize
from graphlathe.ir.marks import CONSTANT
from graphlathe.ir.nodes import tensors_in
from graphlathe.ir.program import Program
from graphlathe.passes import cuda
from graphlathe.passes.pipeline import finish_region, pipeline
from graphlathe.report import PassReport, Verification
from graphlathe.rewriting.context import Context
from graphlathe.support.torch_private import is_fake, pytree

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# These may mix devices.
_CROSSING = {"copy_", "__getitem__", "__setitem__", "to", "type_as", "set_"}


class Pretended(TorchFunctionMode):
    """As with a GPU, mixing devices raises, and so does handing NumPy a CUDA tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if any(is_fake(x) or x.is_meta for x in tensors) or (not tensors and active_fake_mode()):
            return func(*args, **kwargs)
        there = [is_there(x) for x in tensors]
        if name == "__get__" and any(there):
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (asked := func.__self__.__name__) in answers:
                return answers[asked]
        if name in ("numpy", "__array__", "__dlpack__") and any(there) and not kwargs.get("force"):
            raise TypeError("a CUDA tensor cannot be given to NumPy")
        stray = [x for x, on in zip(tensors, there, strict=True) if not on and x.dim()]
        if any(there) and stray and name not in _CROSSING:
            raise RuntimeError(f"{name} is given tensors on both the CPU and the GPU")
        named = [x for x in leaves if isinstance(x, torch.device)]
        moved = name == "to" and len(tensors) == 2
        goes = named[0] == GPU if named else there[-1] if moved else any(there) and name != "cpu"
        args, kwargs = pytree.tree_map_only(torch.device, _real, (args, kwargs))
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and result is tensors[0] and goes != there[0]:
            result = result.clone()
        for made in pytree.tree_leaves(result) if goes and name not in ("copy_", "set_") else ():
            if isinstance(made, Tensor) and not made.is_meta and not is_fake(made):
                made.untyped_storage().pretended = True
        return result


def is_there(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pretended")


def _real(device: torch.device) -> torch.device:
    return CPU if device == GPU else device


def _moved(program: Program) -> None:
    graph = program.graph
    for node in graph.nodes:
        if node in CONSTANT:
            CONSTANT[node] = CONSTANT[node].to(GPU)
        node.args, node.kwargs = pytree.tree_map_only(
            torch.device, lambda _: GPU, (node.args, dict(node.kwargs))
        )
        for fake in tensors_in(node):
            fake.fake_device = GPU


def take_through_the_passes(name: str) -> str:
    """For a .pt2 and for a compiler, in float32 and fp16, with the rules for CUDA forced on."""
    fired = set()
    for runtime, precision in ((TORCH, "original"), (AOTI, "fp16")):
        program = Program.open(functionalize(read(exported(name)).program), {})
        options = Options(precision=precision, enable=["channel-padding", "cudnn-fusion"])
        traits = replace(backend_of(runtime).traits("cuda"), on_gpu=True)
        context = Context(options, traits, finish=finish_region)
        context.check = lambda graph: Verification(cases=0, sizes=[], max_error=0, bound=1)
        # Only cuDNN can say whether its ReLU hides NaN.
        with torch.no_grad(), Pretended(), patch.object(cuda, "_hides_nan", lambda *_: False):
            _moved(program)
            for step in pipeline(traits):
                if step.applies(context):
                    context.report = PassReport(name=step.name)
                    step.run(program.graph, context)
                    fired |= {event.rule for event in context.report.rewrites}
            graph = program.lowered()
            left = [n for n in graph.nodes if n in CONSTANT and not CONSTANT[n].is_cuda]
        left += [n for n in graph.nodes if any(x.dim() and not x.is_cuda for x in tensors_in(n))]
        if left:
            raise RuntimeError(f"left on the CPU: {left}")
        with tempfile.TemporaryDirectory() as folder:
            write(program.export(graph), path := Path(folder, "model.pt2"))
            if validate(path).device != "cuda":
                raise RuntimeError("the saved result is not for CUDA")
            read(path, device="cpu")
    return f"every tensor stayed on the GPU, through {', '.join(sorted(fired))}"


_WATCHED_SERVER = """
import runpy, sys, torch
from graphlathe.support import forks

def starts(*args):
    print("CUDA was started")
    sys.exit(1)

torch.cuda._lazy_init = torch._C._cuda_init = torch._C._cuda_getDeviceCount = starts
torch.cuda._device_count_nvml = lambda: 1

def serve(run, preload=int, before_each=str):
    preload()
    before_each(sys.stdin.read())
    print("preloaded")

forks.serve = serve
runpy.run_module(sys.argv.pop(), run_name="__main__")
"""


def forks_start_no_cuda() -> str:
    """Each fork server loads what it would on a GPU host, and must not reach the driver."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    order = {"backend": AOTI.backend, "program": None, "inputs": "", "folder": "", "runs": []}
    step = json.dumps({"conversion": order, "threads": 1, "custom_ops": [], "gpu": 0, "env": {}})
    for server in ("graphlathe_workers.template", "graphlathe.jobs.workshop"):
        command = [sys.executable, "-c", _WATCHED_SERVER, server]
        said = subprocess.run(
            command, env=env, input=step, stdout=subprocess.PIPE, text=True
        ).stdout
        if said.strip() != "preloaded":
            raise RuntimeError(f"{server}: {said or 'it did not load'}")
    return "neither fork server reaches the driver"
