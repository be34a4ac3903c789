"""What a result needs at run time on a GPU: a pinned precision, and CUDA graphs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphlathe.bundles.runners import FlatCall
from graphlathe.support.float32 import shared_float32_math

# Each graph holds its own activations, so further shapes run without one.
MOST_GRAPHS = 8
_WARM_UP_CALLS = 3


def on_current_gpu(call: FlatCall, tf32: bool, graphed: bool = False) -> FlatCall:
    """Every call then runs on the GPU that is current now, with TF32 on or off."""
    gpu = torch.cuda.current_device()

    def with_precision(inputs: list[Any]) -> Sequence[Tensor]:
        with shared_float32_math(tf32):
            return call(inputs)

    # A graph keeps the kernels that it was captured with, so a replay needs no setting.
    run = Graphed(with_precision) if graphed else with_precision

    def pinned(inputs: list[Any]) -> Sequence[Tensor]:
        with torch.cuda.device(gpu):
            return run(inputs)

    return pinned


class Graphed:
    """Replays a flat function of CUDA tensors from a graph, captured once for each input shape."""

    def __init__(self, call: FlatCall) -> None:
        self.call = call
        self.graphs: dict[Any, tuple[Any, list[Tensor], Sequence[Tensor]]] = {}
        # Every call goes through the same buffers, whatever its thread or stream.
        self._lock = threading.Lock()
        self._free = torch.cuda.Event()

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        key = tuple(tensor.shape for tensor in inputs)
        with self._lock:
            self._free.wait()
            if key not in self.graphs and len(self.graphs) < MOST_GRAPHS:
                self.graphs[key] = self._capture(inputs)
            if key in self.graphs:
                graph, held, outputs = self.graphs[key]
                for buffer, tensor in zip(held, inputs, strict=True):
                    buffer.copy_(tensor)
                graph.replay()
                results: Sequence[Tensor] = [output.clone() for output in outputs]
            else:
                results = self.call(inputs)
            self._free.record()
        return results

    @torch.inference_mode(False)  # Later calls write to these buffers, in whatever mode.
    def _capture(self, inputs: list[Tensor]) -> tuple[Any, list[Tensor], Sequence[Tensor]]:
        held = [tensor.clone() for tensor in inputs]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):  # Kernels load and cuDNN plans outside the capture.
                self.call(list(held))
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # By default, a capture fails if any other thread uses the GPU meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self.call(list(held))
        return graph, held, outputs
