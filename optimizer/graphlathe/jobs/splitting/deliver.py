"""The `split` format: from a job to a checked and timed bundle of partitions."""

import tempfile
from pathlib import Path

import torch

from graphlathe.archive import custom_ops
from graphlathe.backends.eager.build import stock_needs
from graphlathe.backends.split.load import start
from graphlathe.bundles.calling import Restored, restore
from graphlathe.bundles.machine import native_needs
from graphlathe.bundles.manifest import (
    Manifest,
    Needs,
)
from graphlathe.bundles.wiring import USAGE, Step
from graphlathe.catalog.runtimes import ONNXRUNTIME, SPLIT
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.sealing import seal
from graphlathe.jobs.splitting.accelerate import AcceleratorSplit
from graphlathe.jobs.splitting.fuse import FusionSplit


def deliver_split(job: Optimization) -> Delivery:
    made = (FusionSplit if job.options.accelerator == "fuser" else AcceleratorSplit)(job)
    optimized = made.draft.optimized
    dry = job.options.dry_run
    delivery = Delivery(SPLIT, None, optimized, None, None, []) if dry else _bundle(job, made)
    delivery.notes, delivery.split = made.draft.notes, made.report
    delivery.groups = {node.name: piece.name for piece in made.plan.pieces for node in piece.nodes}
    return delivery


def _bundle(job: Optimization, made: FusionSplit | AcceleratorSplit) -> Delivery:
    draft, optimized = made.draft, made.draft.optimized
    folder = Path(tempfile.mkdtemp(dir=job.folder)) / "bundle"
    folder.mkdir()
    wiring = draft.wiring(made.write(folder))
    wiring.custom_ops = custom_ops.used_by(optimized.program)
    wiring.tf32 = job.options.precision == "tf32"
    draft.flat.save_state(folder)
    manifest = Manifest(
        format=SPLIT,
        needs=_needs(job, wiring.steps),
        usage=USAGE,
        signature=draft.flat.signature,
        details=wiring.model_dump(exclude_none=True),
    )

    def fresh() -> Restored:
        return restore(start(folder, manifest.details), folder, draft.flat.signature)

    job.progress("verify", 0.8)
    compiled = any(step.onnx or step.kernel for step in wiring.steps)
    delivery = seal(
        job,
        optimized,
        folder,
        manifest,
        fresh if compiled else None,
        exact_at_infinity=not any(step.onnx for step in wiring.steps),
    )
    delivery.needs = [
        *dict.fromkeys([*stock_needs(optimized.program, job.device), *delivery.needs])
    ]
    return delivery


def _needs(job: Optimization, steps: list[Step]) -> Needs:
    if any(step.kernel for step in steps):
        return native_needs(torch.device(job.device))
    return Needs(
        device="cuda" if "cuda" in (job.device, *(step.device for step in steps)) else "cpu",
        packages=[ONNXRUNTIME.name] if any(step.onnx for step in steps) else [],
    )
