"""Runs in litert-torch's own environment, and so imports nothing of Graphlathe's.

Each line of input names a .pt2 file and where its .tflite goes. Each answer is a failure, or null.
"""

import json
import os
import sys
import traceback
from typing import Any


def _convert(source: str, destination: str) -> None:
    import litert_torch
    import torch

    program = torch.export.load(source)
    names = set(program.graph_signature.user_inputs)
    given = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    dynamic: Any = [
        {axis: torch.export.Dim.AUTO for axis, n in enumerate(x.shape) if not isinstance(n, int)}
        for x in given
    ]
    module = program.module(check_guards=False)
    module.training = False
    converted = litert_torch.convert(
        module,
        tuple(x.contiguous() for x in program.example_inputs[0]),
        dynamic_shapes=tuple(dynamic) if any(dynamic) else None,
        enable_x64=True,
    )
    converted.export(destination)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The converter prints its progress.
    for line in sys.stdin:
        try:
            failure = _convert(*json.loads(line))  # type: ignore[func-returns-value]
        except Exception as error:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}"
        print(json.dumps(failure), file=answers)


if __name__ == "__main__":
    _serve()
