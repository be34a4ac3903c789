"""Finishes a bundle, then checks and times it as a user would load it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graphlathe.backends.loading import load
from graphlathe.bundles.loaded import Bundle
from graphlathe.bundles.manifest import Manifest, write_manifest
from graphlathe.bundles.refusals import with_refusals
from graphlathe.bundles.single_file import join
from graphlathe.checking.compare import OutOfBounds
from graphlathe.checking.verify import Checker, Factory
from graphlathe.ir.calls import convert_inputs
from graphlathe.jobs.job import Delivery, Optimization, Optimized
from graphlathe.limits import ROOMY
from graphlathe.report import Verification


def seal(
    job: Optimization,
    optimized: Optimized,
    folder: Path,
    manifest: Manifest,
    fresh: Factory | None,
    exact_at_infinity: bool = True,
    others: Sequence[Factory] = (),
    single_file: Path | None = None,
    baseline: Callable[..., Any] | None = None,
) -> Delivery:
    """`fresh` gives the bundle in its initial state, unless PyTorch runs all of it.

    It is `exact_at_infinity` unless an operator in it is known to mistreat NaN or infinities.
    `others` give it on the further runtimes that a caller may choose. It is delivered as
    a `single_file` if one is named, and timed against `baseline` in place of the upload.
    """
    changes, precision = optimized.interface, manifest.details.get("precision", optimized.precision)

    def agrees(number: float, index: int) -> bool:
        tries = partial(job.checker.agrees_on, number, index, changes=changes, precision=precision)
        return exact_at_infinity and all(tries(each) for each in (fresh, *others) if each)

    if fresh:
        manifest.signature = with_refusals(job.checker, manifest.signature, agrees)
    write_manifest(folder, manifest)
    path = join(folder, single_file) if single_file else folder
    loaded = load(path, limits=ROOMY)
    assert isinstance(loaded, Bundle)
    verification = _check(job, optimized, loaded.on_tensors.anew, precision)
    delivery = Delivery(
        manifest.format, path, optimized, None, verification, manifest.needs.lines()
    )
    return delivery.timed(job, loaded.on_tensors.anew(), fresh is not None, baseline)


def _check(job: Optimization, optimized: Optimized, fresh: Factory, precision: str) -> Verification:
    try:
        return job.checker.check(fresh, optimized.interface, precision=precision)
    except OutOfBounds:
        if optimized.verification.method != "regions":
            raise
    # Our graph matches the upload only region by region, so the split has to match our graph.
    checker = Checker(optimized.program, optimized.program, job.checker.tolerance)
    for case in job.checker.cases:
        checker.add(convert_inputs(job.upload, optimized.interface, case.call), case.awkward)
    checker.check(fresh, precision=precision)
    return optimized.verification
