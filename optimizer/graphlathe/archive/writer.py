"""Save a program as a .pt2 that stock `torch.export.load` opens."""

import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from graphlathe.archive import serde
from graphlathe.errors import InvalidProgram
from graphlathe.support.aliases import StrPath
from graphlathe.support.collector import collector_paused

_MARKERS = {
    "archive_format": b"pt2",
    "archive_version": b"0",
    "byteorder": b"little",
    ".data/version": b"6\n",
}


def write(program: ExportedProgram, path: StrPath) -> None:
    """Weights go from their own memory to the file, and shared ones are stored once."""
    with collector_paused():
        graph, samples = serde.serialize(program)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in _MARKERS.items():
            _add(archive, name, data)
        _add(archive, "models/model.json", graph)
        _add(archive, "data/sample_inputs/model.pt", samples)
        _add_tensors(archive, "weights", "weight", program.state_dict)
        _add_tensors(archive, "constants", "tensor", program.constants)


def _add(archive: zipfile.ZipFile, name: str, data: bytes | memoryview) -> None:
    entry = zipfile.ZipInfo(f"archive/{name}")  # undated, so that equal programs give equal files
    entry.external_attr = 0o644 << 16
    archive.writestr(entry, data)


def _add_tensors(
    archive: zipfile.ZipFile, kind: str, prefix: str, tensors: Mapping[str, Any]
) -> None:
    config = {}
    stored: dict[tuple[object, ...], str] = {}
    for path, tensor in tensors.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or (
            tensor.layout != torch.strided or tensor.is_meta
        ):
            raise InvalidProgram(
                f"{path!r} is not a plain tensor with data, so it cannot be saved."
            )
        values = tensor.resolve_conj().resolve_neg()
        storage = values.untyped_storage()
        # torch's loader gives each file one dtype, and an empty file one shape.
        shareable = values is tensor and storage.nbytes() > 0
        key = (storage.device, storage.data_ptr(), storage.nbytes(), tensor.dtype)
        key = key if shareable else (path,)  # type: ignore[assignment]
        if key not in stored:
            stored[key] = f"{prefix}_{len(stored)}"
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
            whole = len(raw) - len(raw) % tensor.element_size()
            # DLPack, unlike `.numpy()`, leaves the caller's storage resizable.
            _add(archive, f"data/{kind}/{stored[key]}", np.from_dlpack(raw[:whole]).data)
        config[path] = {
            "path_name": stored[key],
            "is_param": isinstance(tensor, torch.nn.Parameter),
            "use_pickle": False,
            "tensor_meta": serde.describe_tensor(values),
        }
    _add(archive, f"data/{kind}/model_{kind}_config.json", json.dumps({"config": config}).encode())
