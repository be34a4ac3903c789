"""Writes standard ONNX."""

import logging
from pathlib import Path

import torch
from torch.export import ExportedProgram

from graphlathe.backends.onnx.arrays import MODEL
from graphlathe.backends.onnx.blind_rows import zero_blind_rows
from graphlathe.backends.protocol import Backend
from graphlathe.bundles.manifest import Details, Needs
from graphlathe.options import Target
from graphlathe.rewriting.context import Traits


class OnnxBackend(Backend):
    def traits(self, target: Target) -> Traits:
        return Traits(lowers_precision=True)

    def prepare(self) -> None:
        import onnxscript  # noqa: F401

    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        write_onnx(program, folder)

    def needs(self, details: Details, device: torch.device) -> Needs:
        return super().needs(details, device).model_copy(update={"packages": [details["runtime"]]})


def write_onnx(program: ExportedProgram, folder: Path) -> None:
    """Write a flat program. Its weights go beside the model, which lifts the 2 GB limit."""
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
