"""Runs in litert-torch's own environment, and so imports nothing of Graphlathe's.

Each line of input names a .pt2 file and where its .tflite goes. Each answer is a failure, or null.
"""

import json
import os
import sys
import traceback
from operator import attrgetter
from typing import Any


def _convert(source: str, destination: str) -> None:
    import litert_torch
    import torch
    import torch.ao.quantization.fx._decomposed

    program = torch.export.load(source)
    names = set(program.graph_signature.user_inputs)
    given = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    dynamic: Any = [
        {axis: torch.export.Dim.AUTO for axis, n in enumerate(x.shape) if not isinstance(n, int)}
        for x in given
    ]
    module = program.module(check_guards=False)
    module.training = False
    quantized = any("quantized_decomposed" in str(node.target) for node in program.graph.nodes)
    if quantized:
        _unfold_weights(module)
    converted = litert_torch.convert(
        module,
        tuple(x.contiguous() for x in program.example_inputs[0]),
        dynamic_shapes=tuple(dynamic) if any(dynamic) else None,
        quant_config=_quantization() if quantized else None,
        enable_x64=True,
    )
    converted.export(destination)


def _unfold_weights(module: Any) -> None:
    """The converter takes a quantized weight only as floats that go through a quantizer."""
    import torch

    for number, node in enumerate(list(module.graph.nodes)):
        kind = str(node.target).partition("quantized_decomposed.dequantize_")[2]
        if not kind or node.args[0].op != "get_attr":
            continue
        given = torch.fx.map_arg(node.args, lambda x: attrgetter(str(x.target))(module))
        module.register_buffer(f"unfolded_{number}", node.target(*given))
        quantize = attrgetter(f"quantize_{kind}")(torch.ops.quantized_decomposed)
        with module.graph.inserting_before(node):
            floats = module.graph.get_attr(f"unfolded_{number}")
            node.update_arg(0, module.graph.call_function(quantize, (floats, *node.args[1:])))
    module.recompile()


def _quantization() -> Any:
    """The grids are the graph's. Without `is_dynamic`, the file would take and give integers."""
    from litert_torch.quantize import pt2e_quantizer as quantizer
    from litert_torch.quantize.quant_config import QuantConfig

    config = quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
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
