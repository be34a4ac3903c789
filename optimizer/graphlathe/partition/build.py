"""The `split` format: from a job to a checked and timed bundle of partitions."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from graphlathe import bundle, runtimes
from graphlathe.archive import custom_ops
from graphlathe.interface import convert_inputs
from graphlathe.job import Delivery, Job, Optimized
from graphlathe.measure import paired
from graphlathe.partition.accelerate import AcceleratorSplit
from graphlathe.partition.fuse import FusionSplit
from graphlathe.report import Verification
from graphlathe.runtimes import aoti, pt2, split
from graphlathe.runtimes.refusals import with_refusals
from graphlathe.runtimes.turns import take_turns
from graphlathe.verify import Checker, OutOfBounds


def build(job: Job) -> Delivery:
    made = (FusionSplit if job.options.accelerator == "fuser" else AcceleratorSplit)(job)
    draft, optimized = made.draft, made.draft.optimized
    delivery = Delivery("split", None, optimized, None, None, [], draft.notes, split=made.report)
    delivery.groups = {node.name: piece.name for piece in made.plan.pieces for node in piece.nodes}
    if job.options.dry_run:
        return delivery

    folder = delivery.path = Path(tempfile.mkdtemp(dir=job.folder)) / "bundle"
    folder.mkdir()
    wiring = draft.wiring(made.write(folder))
    wiring.custom_ops = custom_ops.used_by(optimized.program)
    wiring.tf32 = job.options.precision == "tf32"
    draft.flat.save_state(folder)
    needs = _needs(job, wiring.steps)
    manifest = bundle.Manifest(
        format="split",
        needs=needs,
        usage=split.USAGE,
        signature=draft.flat.signature,
        details=wiring.model_dump(exclude_none=True),
    )
    if any(step.onnx or step.kernel for step in wiring.steps):
        fresh = partial(split.load, folder, manifest)
        manifest.signature = with_refusals(job, manifest.signature, fresh, optimized.interface)
    bundle.write(folder, manifest)
    delivery.needs = list(dict.fromkeys([*pt2.needs(job, optimized), *needs.lines()]))

    job.progress("verify", 0.8)
    loaded = runtimes.load(folder)
    delivery.verification = _check(job, optimized, loaded, folder)
    job.progress("measure", 0.85)
    if any(step.onnx for step in wiring.steps):
        calls = [job.bind(job.checker.upload_module()), job.bind(loaded, optimized.interface)]
        delivery.timing = paired(*take_turns(calls, job.device, seconds=1.5))
    else:
        delivery.timing = job.time(loaded, optimized.interface)
    return delivery


def _needs(job: Job, steps: list[split.Step]) -> bundle.Needs:
    if any(step.kernel for step in steps):
        return aoti.needs({}, torch.device(job.device))
    return bundle.Needs(
        device="cuda" if "cuda" in (job.device, *(step.device for step in steps)) else "cpu",
        packages=["onnxruntime"] if any(step.onnx for step in steps) else [],
    )


def _check(
    job: Job, optimized: Optimized, loaded: Callable[..., Any], folder: Path
) -> Verification:
    try:
        return job.checker.check(lambda: loaded, optimized.interface)
    except OutOfBounds:
        if optimized.verification.method != "regions":
            raise
    # Our graph matches the upload only region by region, so the split has to match our graph.
    checker = Checker(optimized.program, optimized.program, job.checker.bound)
    for call in job.checker.calls:
        checker.add(convert_inputs(job.upload, optimized.interface, call))
    checker.check(lambda: runtimes.load(folder))
    return optimized.verification
