"""Load an untrusted .pt2 without running any of its content. torch never sees the file."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from graphlathe.archive import custom_ops as libraries
from graphlathe.archive import schema, serde, stand_ins
from graphlathe.archive.container import Container, open_container
from graphlathe.archive.samples import load_inputs, read_samples
from graphlathe.archive.validation import ArchiveInfo, Contents, examine, geometry
from graphlathe.errors import GraphlatheError, InvalidProgram, Unsupported
from graphlathe.limits import Limits
from graphlathe.support.aliases import Call, StrPath
from graphlathe.support.collector import collector_paused
from graphlathe.support.torch_private import pytree
from graphlathe.support.wording import root_cause

__all__ = ["Loaded", "load_inputs", "read"]


@dataclass
class Loaded:
    program: ExportedProgram
    info: ArchiveInfo


def read(
    path: StrPath,
    *,
    limits: Limits | None = None,
    custom_ops: Iterable[str] = (),
    device: str | None = None,
) -> Loaded:
    """Validate and load a program.

    `custom_ops` lists modules to import and allow, or single operators as `namespace::name`.
    `device` moves the program, for `cuda` to the current GPU. None keeps the export's device where
    it exists, and otherwise takes the CPU.
    """
    limits = limits or Limits()
    # A graph is millions of objects and no garbage, so collecting meanwhile only costs time.
    with collector_paused(), open_container(path, limits) as container:
        contents = examine(container, limits)
        libraries.require(contents.targets, custom_ops)
        move = _Move(contents.device_type, device)
        samples = None
        if contents.samples:
            samples = read_samples(container.read(contents.samples), limits, move.storage)
        try:
            # Plain tensors, even under a caller's inference mode: the program may write to them.
            with torch.inference_mode(False):
                program = _build(container, contents, samples, move)
        except (GraphlatheError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # torch raises many kinds for a graph that makes no sense
            raise InvalidProgram(
                f"torch {torch.__version__} cannot load this program, saved by torch "
                f"{contents.info.torch_version}: {root_cause(error)}"
            ) from error
    return Loaded(program, contents.info)


class _Move:
    """Where each device of the export is found now."""

    def __init__(self, source: str, wanted: str | None) -> None:
        if wanted == "cuda" and not torch.cuda.is_available():
            raise Unsupported("This machine has no CUDA device that torch can use.")
        self.source, self._keeps_index = source, wanted is None
        self.target = wanted or (
            "cuda" if source == "cuda" and torch.cuda.is_available() else "cpu"
        )

    def place(self, device: schema.Device) -> torch.device:
        kind, index = device["type"], device.get("index")
        if kind == "meta" or (kind == "cpu" and self.source != "cpu"):
            return torch.device(kind)  # what a GPU program keeps on the CPU stays there
        if self.target == "cpu":
            return torch.device("cpu")
        if (
            kind != "cuda"
            or not self._keeps_index
            or index is None
            or index >= torch.cuda.device_count()
        ):
            index = torch.cuda.current_device()
        return torch.device("cuda", index)

    def storage(self, storage: Any, location: str) -> Any:
        """As `map_location` for `torch.load`."""
        saved = torch.device(location)
        placed = self.place({"type": saved.type, "index": saved.index})  # type: ignore[typeddict-item]
        return storage if placed.type != "cuda" else storage.cuda(placed.index)

    def autocast_regions(self, graph: schema.Graph) -> None:
        """They name their device as a string. One that had no effect must not gain one."""
        swap = {self.source: self.target, self.target: self.source}
        for node in graph["nodes"]:
            arguments = [named["arg"] for named in node["inputs"]]
            for argument in arguments:
                if "as_graph" in argument:
                    self.autocast_regions(argument["as_graph"]["graph"])
                elif "as_string" in argument and node["target"].endswith(".wrap_with_autocast"):
                    argument["as_string"] = swap.get(argument["as_string"], argument["as_string"])


def _build(
    container: Container, contents: Contents, samples: Call | None, move: _Move
) -> ExportedProgram:
    module = contents.program["graph_module"]
    if move.source != move.target:
        move.autocast_regions(module["graph"])
    weights, constants = _read_tensors(container, contents, move)
    stand_ins.provide(module)
    stand_ins.forget_parsed_specs()
    try:
        program = serde.deserialize(contents.program, weights, constants, samples, move.place)
    finally:
        stand_ins.forget_parsed_specs()
    if program.call_spec.in_spec.num_leaves != len(contents.info.inputs) or (
        program.call_spec.out_spec.num_leaves != len(contents.info.outputs)
    ):
        raise InvalidProgram("The program's inputs and outputs do not match its graph.")
    if samples and len(pytree.tree_leaves(samples)) != len(contents.info.inputs):
        raise InvalidProgram("The program's sample inputs do not match its inputs.")
    if samples:
        program.example_inputs = stand_ins.with_classes(program.call_spec.in_spec, samples)
    return program


def _read_tensors(
    container: Container, contents: Contents, move: _Move
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    devices = {
        payload["path_name"]: move.place(meta["device"])
        for payload in (*contents.weights.values(), *contents.constants.values())
        if (meta := payload["tensor_meta"])
    }

    def read_storage(entry: str) -> torch.UntypedStorage:
        data = torch.empty(container.size(entry), dtype=torch.uint8, device="cpu")
        container.read_into(entry, data.numpy().data)
        return data.to(devices[entry]).untyped_storage()

    # Reading, checksums and page faults all release the GIL.
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        storages = dict(zip(devices, pool.map(read_storage, devices), strict=True))

    def tensor(payload: schema.Payload) -> torch.Tensor:
        meta, storage = payload["tensor_meta"], storages[payload["path_name"]]
        assert meta is not None
        sizes, strides, offset = geometry(meta)
        dtype = getattr(torch, schema.DTYPES[meta["dtype"]][0])
        view = torch.empty(0, dtype=dtype, device=storage.device)
        view.set_(storage, offset, sizes, strides)
        return torch.nn.Parameter(view, meta["requires_grad"]) if payload["is_param"] else view

    return (
        {path: tensor(payload) for path, payload in contents.weights.items()},
        {path: tensor(payload) for path, payload in contents.constants.items()},
    )
