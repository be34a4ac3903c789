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
        quant_config=_quantization(program),
        enable_x64=True,
    )
    converted.export(destination)


def _quantization(program: Any) -> Any:
    """The converter reads the grids from the graph, and only asks whether inputs have any."""
    from litert_torch.quantize import pt2e_quantizer as quantizer
    from litert_torch.quantize.quant_config import QuantConfig

    targets = " ".join(str(node.target) for node in program.graph.nodes)
    if "quantized_decomposed" not in targets:
        return None
    dynamic = ".quantize_per_tensor" not in targets
    config = quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    return QuantConfig(pt2e_quantizer=quantizer.PT2EQuantizer().set_global(config))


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
