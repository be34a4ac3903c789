"""Runs an ONNX file."""

from pathlib import Path
from typing import Any

from graphlathe.backends.onnx.arrays import MODEL, OnnxCall
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import FlatCall, threads_of
from graphlathe.errors import Unsupported


def providers(details: Details) -> list[Any]:
    if details.get("device") != "cuda":
        return ["CPUExecutionProvider"]
    tf32 = str(int(details.get("precision") == "tf32"))
    return [("CUDAExecutionProvider", {"use_tf32": tf32}), "CPUExecutionProvider"]


def start(folder: Path, details: Details) -> FlatCall:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads_of(details)
    options.log_severity_level = 3
    # Long enough to bridge calls in a loop, and short enough to leave the cores to other work.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    chosen = providers(details)
    if details.get("device") == "cuda":
        import torch

        chosen[0][1]["device_id"] = torch.cuda.current_device()
    session = onnxruntime.InferenceSession(str(folder / MODEL), options, providers=chosen)
    if details.get("device") == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise Unsupported("ONNX Runtime cannot use the GPU here: install onnxruntime-gpu")
    names = [given.name for given in session.get_inputs()]
    return OnnxCall(lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))))
