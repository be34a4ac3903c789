"""Calls an ONNX runtime, which takes and gives NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphlathe.bundles.calling import FlatCall
from graphlathe.errors import Unsupported

MODEL = "model.onnx"


def on_tensors(run: Callable[[list[np.ndarray]], Any]) -> FlatCall:
    return lambda inputs: [torch.from_numpy(x) for x in run([_array(leaf) for leaf in inputs])]


def _array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    if leaf.dtype == torch.bfloat16:
        raise Unsupported("ONNX Runtime and OpenVINO are called through NumPy, without bfloat16")
    return leaf.contiguous().numpy(force=True)
