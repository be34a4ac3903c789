"""Finishes a bundle, then checks and times it as a user would load it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphlathe.backends.loading import load
from graphlathe.bundles.manifest import Manifest, write_manifest
from graphlathe.bundles.refusals import with_refusals
from graphlathe.checking.compare import OutOfBounds
from graphlathe.checking.verify import Checker, Factory
from graphlathe.ir.calls import convert_inputs
from graphlathe.jobs.job import Delivery, Optimization, Optimized
from graphlathe.report import Verification


def seal(
    job: Optimization, optimized: Optimized, folder: Path, manifest: Manifest, fresh: Factory | None
) -> Delivery:
    """`fresh` gives the bundle in its initial state, unless PyTorch runs all of it."""
    changes = optimized.interface
    if fresh:
        manifest.signature = with_refusals(job.checker, manifest.signature, fresh, changes)
    write_manifest(folder, manifest)
    loaded = load(folder)
    verification = _check(job, optimized, loaded, folder)
    timing = job.time(loaded, changes, own_threads=fresh is not None)
    return Delivery(
        manifest.format, folder, optimized, timing, verification, manifest.needs.lines()
    )


def _check(
    job: Optimization, optimized: Optimized, loaded: Callable[..., Any], folder: Path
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
    checker.check(lambda: load(folder))
    return optimized.verification
