"""Calls an ONNX runtime, which takes and gives NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphlathe.bundles.runners import ArrayCall

MODEL = "model.onnx"


class OnnxCall(ArrayCall):
    def __init__(self, run: Callable[[list[np.ndarray]], Sequence[np.ndarray]]) -> None:
        self._run = run

    def on_arrays(self, inputs: list[Any]) -> Sequence[np.ndarray]:
        return self._run([np.asarray(leaf, order="C") for leaf in inputs])
