"""Runs a package from AOTInductor."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from graphlathe.bundles import gpu
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import FlatCall

MODEL = "model.aoti.pt2"
# Calls that run side by side on a CPU. They share the weights.
_MOST_AT_ONCE = 4


def start(folder: Path, details: Details) -> FlatCall:
    """The flat function in `folder`. `details` may hold `device`, `precision` and `cuda_graph`."""
    graphed = details.get("cuda_graph", False)
    # `aoti_load_package` would run the compiler to probe the CPU, which `machine` has checked.
    # Before torch 2.13 it also unpacks into /tmp, whatever TMPDIR says.
    unpacked = tempfile.TemporaryDirectory(prefix="graphlathe-")
    shutil.unpack_archive(folder / MODEL, unpacked.name, "zip")
    library, runners = next(Path(unpacked.name).rglob("*.so")), torch._C._aoti
    on_gpu = details.get("device") == "cuda"
    if on_gpu:
        # The runner's own locking records CUDA events, which a graph cannot capture.
        settings = f"cuda:{torch.cuda.current_device()}", str(library.parent), graphed
        runner = runners.AOTIModelContainerRunnerCuda(str(library), 1, *settings)  # type: ignore[call-overload]
    else:
        runner = runners.AOTIModelContainerRunnerCpu(str(library), _MOST_AT_ONCE)

    def call(inputs: list[Any], keeps_the_files: object = unpacked) -> Any:
        return runner.run(inputs)

    if not on_gpu:
        return call
    return gpu.on_current_gpu(call, details.get("precision") == "tf32", graphed)
