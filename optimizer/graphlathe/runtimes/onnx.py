"""Standard ONNX, run by ONNX Runtime or OpenVINO."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.export import ExportedProgram

from graphlathe.bundle import Manifest, Needs
from graphlathe.errors import Unsupported
from graphlathe.runtimes.signature import FlatCall, InvalidInputs, restore

if TYPE_CHECKING:
    from graphlathe.job import Delivery, Job

# Both report usage by default, OpenVINO as soon as it is imported. The exporter may import either.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

MODEL = "model.onnx"
RUNTIMES = ("onnxruntime", "openvino")
_INT32 = np.iinfo(np.int32)


def build(job: "Job") -> "Delivery":
    from graphlathe.runtimes.race import deliver_fastest

    return deliver_fastest(job, ["onnx"])


def load(folder: Path, manifest: Manifest) -> Callable[..., Any]:
    return restore(start(folder, manifest.details), folder, manifest.signature)


def prepare() -> None:
    """Load what every conversion needs."""
    _package("onnxscript")


def convert(program: ExportedProgram, folder: Path, settings: Mapping[str, Any]) -> None:
    """Write a flat program. Its weights go beside the model, which lifts the 2 GB limit."""
    from graphlathe.runtimes.blind_rows import zero_blind_rows  # Loading a bundle needs no graphs.

    prepare()
    zero_blind_rows(program)
    names = [f"result{index}" for index in range(len(program.graph_signature.user_outputs))]
    # The exporter's warnings are about its own internals.
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        exported = torch.onnx.export(program, dynamo=True, output_names=names, verbose=False)
    finally:
        logging.disable(silenced)
    assert exported is not None
    exported.save(folder / MODEL, external_data=True)


def start(folder: Path, details: Mapping[str, Any]) -> FlatCall:
    """The flat function in `folder`, on as many threads as torch uses now.

    `details` holds the `runtime`, and may hold the `device` and a lower `precision`.
    """
    on_openvino = details["runtime"] == "openvino"
    run = (_openvino if on_openvino else _onnxruntime)(folder / MODEL, details)

    def call(inputs: list[Any]) -> list[torch.Tensor]:
        return [torch.from_numpy(result) for result in run([_array(leaf) for leaf in inputs])]

    return call


def needs(details: Mapping[str, Any], device: torch.device) -> Needs:
    return Needs(device="cuda" if device.type == "cuda" else "cpu", packages=[details["runtime"]])


def usage(details: Mapping[str, Any]) -> str:
    if details["runtime"] == "openvino":
        return (
            "import openvino\n"
            f"model = openvino.Core().compile_model({MODEL!r}, 'CPU', {_hints(details)})\n"
            "results = model(inputs).to_tuple()  # inputs: a list of NumPy arrays\n"
        )
    return (
        "import onnxruntime\n"
        f"session = onnxruntime.InferenceSession({MODEL!r}, providers={_providers(details)})\n"
        "names = [given.name for given in session.get_inputs()]\n"
        "results = session.run(None, dict(zip(names, inputs)))  # inputs: a list of NumPy arrays\n"
    )


def _package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Unsupported(f"{name} is missing: install Graphlathe's `onnx` extra") from error


def _array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    if leaf.dtype == torch.bfloat16:
        raise Unsupported("ONNX Runtime and OpenVINO are called through NumPy, without bfloat16")
    return leaf.contiguous().numpy(force=True)


def _providers(details: Mapping[str, Any]) -> list[Any]:
    if details.get("device") != "cuda":
        return ["CPUExecutionProvider"]
    tf32 = str(int(details.get("precision") == "tf32"))
    return [("CUDAExecutionProvider", {"use_tf32": tf32}), "CPUExecutionProvider"]


def _onnxruntime(model: Path, details: Mapping[str, Any]) -> Callable[[list[np.ndarray]], Any]:
    onnxruntime = _package("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Long enough to bridge calls in a loop, and short enough to leave the cores to other work.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    session = onnxruntime.InferenceSession(str(model), options, providers=_providers(details))
    if details.get("device") == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise Unsupported("ONNX Runtime cannot use the GPU here: install onnxruntime-gpu")
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _hints(details: Mapping[str, Any]) -> dict[str, str]:
    # Left alone, OpenVINO computes in bfloat16 where it can, and quantizes some products.
    precision = {"bf16": "bf16", "fp16": "f16"}.get(details.get("precision", ""), "f32")
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "PERFORMANCE_HINT": "LATENCY",
    }


def _openvino(model: Path, details: Mapping[str, Any]) -> Callable[[list[np.ndarray]], Any]:
    openvino = _package("openvino")
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}
    compiled = openvino.Core().compile_model(str(model), "CPU", _hints(details) | threads)
    static = [
        (list(port.shape), port.element_type.to_dtype()) if port.partial_shape.is_static else None
        for port in compiled.outputs
    ]
    local = threading.local()  # A request serves one call at a time.

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        if not hasattr(local, "request"):
            local.request = compiled.create_infer_request()
        request = local.request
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

    return run


def _check_fits_int32(array: np.ndarray) -> None:
    if array.min() < _INT32.min or array.max() > _INT32.max:
        raise InvalidInputs(
            "OpenVINO holds integers in 32 bits, and an input does not fit. "
            "Optimize again with such inputs, and another runtime is chosen."
        )
