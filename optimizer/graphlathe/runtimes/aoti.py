"""Native code from AOTInductor. Every use of Inductor's private API by a bundle is here."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from graphlathe.bundle import Manifest, Needs
from graphlathe.errors import Unsupported
from graphlathe.runtimes import cuda
from graphlathe.runtimes.machine import native_needs
from graphlathe.runtimes.signature import FlatCall, restore

if TYPE_CHECKING:
    from graphlathe.job import Delivery, Job

MODEL = "model.aoti.pt2"


def build(job: "Job") -> "Delivery":
    from graphlathe.runtimes.race import deliver_fastest

    return deliver_fastest(job, ["aoti"])


def load(folder: Path, manifest: Manifest) -> Callable[..., Any]:
    return restore(start(folder, manifest.details), folder, manifest.signature)


def prepare() -> None:
    """Load what every conversion needs. Probing the compiler takes seconds."""
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise Unsupported(f"AOTInductor needs a C++ compiler, and {compiler} is not on PATH")
    from torch._inductor import compile_fx, cpu_vec_isa  # noqa: F401

    cpu_vec_isa.pick_vec_isa()


def convert(program: ExportedProgram, folder: Path, settings: Mapping[str, Any]) -> None:
    """Compile a flat program. `settings` may hold `freezing`, `autotune` and `precision`."""
    prepare()
    if not all(isinstance(leaf, torch.Tensor) for leaf in program.example_inputs[0]):
        raise Unsupported("AOTInductor cannot take a dynamic number as an input")
    precision = settings.get("precision", "original")
    configs = {
        "freezing": settings.get("freezing", True),
        "max_autotune": settings.get("autotune", False),
        # Inductor otherwise draws other random numbers, and skips casts between fused operators.
        "fallback_random": True,
        "emulate_precision_casts": precision not in ("bf16", "fp16"),
    }
    with torch.no_grad(), cuda.float32_math(tf32=precision == "tf32"):
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(folder / MODEL), inductor_configs=configs
        )


def start(folder: Path, details: Mapping[str, Any]) -> FlatCall:
    """The flat function in `folder`. `details` may hold `device`, `precision` and `cuda_graph`."""
    graphed = details.get("cuda_graph", False)
    # `aoti_load_package` would run the compiler to probe the CPU, which `machine` has checked.
    # The loader's own locking records CUDA events, which a graph cannot capture.
    loader = torch._C._aoti.AOTIModelPackageLoader(str(folder / MODEL), "model", graphed, 1, -1)
    call: FlatCall = loader.run
    if details.get("device") != "cuda":
        return call
    call = cuda.with_float32_math(call, tf32=details.get("precision") == "tf32")
    return cuda.Graphed(call) if graphed else call


def needs(details: Mapping[str, Any], device: torch.device) -> Needs:
    return native_needs(device)


def usage(details: Mapping[str, Any]) -> str:
    tf32 = details.get("precision") == "tf32"
    flags = f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {tf32}\n"
    return (
        "import os, torch._inductor\n"
        "os.environ['AOTI_RUNTIME_CHECK_INPUTS'] = '1'\n"
        f"{flags if details.get('device') == 'cuda' else ''}"
        f"model = torch._inductor.aoti_load_package({MODEL!r})\n"
        "results = model(*inputs)  # inputs: tensors, each dense in its `order`\n"
    )
