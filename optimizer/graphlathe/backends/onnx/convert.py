"""Writes standard ONNX."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from graphlathe.backends.onnx.arrays import MODEL
from graphlathe.backends.protocol import Backend
from graphlathe.bundles.manifest import Details, Needs
from graphlathe.options import Target
from graphlathe.rewriting.context import Integers, Traits


class OnnxBackend(Backend):
    def traits(self, target: Target) -> Traits:
        return Traits(lowers_precision=True)

    def integers(self) -> Integers:
        """Without VNNI, both runtimes add each pair of products in 16 bits."""
        return Integers(span=1)

    def prepare(self) -> None:
        """The exporter translates its library of operators on first use."""
        import torch._functorch.aot_autograd
        import torch._functorch.partitioners  # noqa: F401
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib()

    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        write_onnx(program, folder)

    def needs(self, details: Details, device: torch.device) -> Needs:
        return super().needs(details, device).model_copy(update={"packages": [details["runtime"]]})


def write_onnx(program: ExportedProgram, folder: Path) -> None:
    """Write a flat program. Its weights go beside the model, which lifts the 2 GB limit."""
    names = [f"result{index}" for index in range(len(program.graph_signature.user_outputs))]
    # The exporter's warnings are about its own internals.
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        exported = torch.onnx.export(
            program, dynamo=True, output_names=names, verbose=False, optimize=False
        )
    finally:
        logging.disable(silenced)
    assert exported is not None
    _tidy(exported.model)
    exported.save(folder / MODEL, external_data=True)


def _tidy(model: Any) -> None:
    """The exporter's own optimizer, without its rewrites: they drop constants near 0 or 1."""
    from onnx_ir.passes import common
    from onnxscript import optimizer

    optimizer.inline(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(model)
    for step in (
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    ):
        step(model)
