"""Runs an ONNX file."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from graphlathe.backends.onnx.arrays import MODEL, OnnxCall
from graphlathe.bundles.admission import InvalidInputs
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import FlatCall, threads_of

_INT32 = np.iinfo(np.int32)
# Each holds its own packed weights.
_MOST_AT_ONCE = 4


def hints(details: Details) -> dict[str, str]:
    # Left alone, OpenVINO computes in bfloat16 where it can, and quantizes some products.
    precision = {"bf16": "bf16", "fp16": "f16"}.get(details.get("precision", ""), "f32")
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "PERFORMANCE_HINT": "LATENCY",
    }


def start(folder: Path, details: Details) -> FlatCall:
    import openvino

    threads = {"INFERENCE_NUM_THREADS": threads_of(details), "ENABLE_HYPER_THREADING": True}

    def compiled() -> Any:
        return openvino.Core().compile_model(str(folder / MODEL), "CPU", hints(details) | threads)

    first = compiled()
    static = [
        (list(port.shape), port.element_type.to_dtype()) if port.partial_shape.is_static else None
        for port in first.outputs
    ]
    # The requests of one compiled model wait for each other, so each call at a time has its own.
    idle, turns = [first.create_infer_request()], threading.Semaphore(_MOST_AT_ONCE)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with turns:
            try:
                request = idle.pop()
            except IndexError:
                request = compiled().create_infer_request()
            try:
                return infer(request, arrays)
            finally:
                idle.append(request)

    def infer(request: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in enumerate(arrays):
            if array.dtype == np.int64 and array.size:
                _check_fits_int32(array)
            request.set_input_tensor(index, openvino.Tensor(array, shared_memory=True))
        # A result of known shape is written straight into the memory that the caller gets.
        fresh = [form and np.empty(*form) for form in static]
        for index, result in enumerate(fresh):
            if result is not None:
                request.set_output_tensor(index, openvino.Tensor(result, shared_memory=True))
        request.infer(share_outputs=True)
        return [
            request.get_output_tensor(index).data.copy() if result is None else result
            for index, result in enumerate(fresh)
        ]

    return OnnxCall(run)


def _check_fits_int32(array: np.ndarray) -> None:
    if array.min() < _INT32.min or array.max() > _INT32.max:
        raise InvalidInputs(
            "OpenVINO holds integers in 32 bits, and an input does not fit. "
            "Optimize again with such inputs, and another runtime is chosen."
        )
