"""Runs a .tflite file. No torch here."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import ArrayCall, FlatCall, threads_of
from graphlathe.bundles.single_file import MODEL


class _Call(ArrayCall):
    def __init__(self, runner: Any) -> None:
        self._runner, self._turn = runner, threading.Lock()
        self._outputs = [f"output_{at}" for at in range(len(runner.get_output_details()))]

    def on_arrays(self, inputs: list[Any]) -> Sequence[np.ndarray]:
        given = {f"args_{at}": np.asarray(x, order="C") for at, x in enumerate(inputs)}
        with self._turn:
            results = self._runner(**given)
        return [np.asarray(results[name]) for name in self._outputs]


def start(folder: Path, details: Details) -> FlatCall:
    from ai_edge_litert.interpreter import Interpreter

    model = (folder / MODEL).read_bytes()
    interpreter = Interpreter(model_content=model, num_threads=threads_of(details))
    return _Call(interpreter.get_signature_runner())
