"""Runs a package from AOTInductor."""

from pathlib import Path

import torch

from graphlathe.bundles import gpu
from graphlathe.bundles.calling import FlatCall
from graphlathe.bundles.manifest import Details

MODEL = "model.aoti.pt2"


def start(folder: Path, details: Details) -> FlatCall:
    """The flat function in `folder`. `details` may hold `device`, `precision` and `cuda_graph`."""
    graphed = details.get("cuda_graph", False)
    # `aoti_load_package` would run the compiler to probe the CPU, which `machine` has checked.
    # The loader's own locking records CUDA events, which a graph cannot capture.
    loader = torch._C._aoti.AOTIModelPackageLoader(str(folder / MODEL), "model", graphed, 1, -1)
    call: FlatCall = loader.run
    if details.get("device") != "cuda":
        return call
    call = gpu.with_float32_math(call, tf32=details.get("precision") == "tf32")
    return gpu.Graphed(call) if graphed else call
