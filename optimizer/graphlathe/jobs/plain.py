"""The default format: one file for stock PyTorch."""

import math

from graphlathe.backends.eager.build import stock_needs
from graphlathe.catalog.rules import Kernels, Layout
from graphlathe.catalog.runtimes import PLAIN
from graphlathe.errors import VerificationFailed
from graphlathe.jobs.job import Delivery, Optimization, Optimized
from graphlathe.jobs.optimized import optimize_graph, unchanged
from graphlathe.options import Options
from graphlathe.timing.measure import NOISE, interleave, is_unclear, paired


def deliver_plain(job: Optimization) -> Delivery:
    options = job.options
    requested = (
        job.target == "edge" or options.requests_a_rewrite or options.precision != "original"
    )
    try:
        delivery = _timed(job, optimize_graph(job))
    except VerificationFailed as failure:
        if requested:
            raise
        return _timed(job, unchanged(job, f"no rewritten form passed the check ({failure})"))
    if requested:
        return delivery
    if grown := delivery.optimized.grown_by(job.upload):
        delivery = _unless_as_fast(job, delivery, options.without(*grown))
    if not _slower(delivery):
        return delivery
    cautious = options.without(Layout.step(), Kernels.step())
    delivery = _timed(job, optimize_graph(job, options=cautious, timed=False))
    delivery.notes.append("Layout and kernel choices were left out: with them it ran slower.")
    return (
        _timed(job, unchanged(job, "rewriting made it slower")) if _slower(delivery) else delivery
    )


def _unless_as_fast(job: Optimization, grown: Delivery, leaner: Options) -> Delivery:
    """A result that has grown must be clearly faster for it."""
    lean = optimize_graph(job.quiet(), options=leaner)
    calls = [job.bind(each.module()) for each in (lean, grown.optimized)]
    gain = paired(*interleave(calls, job.device, warmup=1, is_open=is_unclear))
    if gain.verdict != "faster":
        return _timed(job, lean)
    grown.notes.append(f"It is {gain.speedup:.2f}x as fast as without that growth.")
    return grown


def _timed(job: Optimization, optimized: Optimized) -> Delivery:
    job.progress("measure", 0.8)
    needs = stock_needs(optimized.program, job.device)
    delivery = Delivery(PLAIN, optimized.path, optimized, None, optimized.verification, needs)
    return delivery.timed(job, optimized.module())


def _slower(delivery: Delivery) -> bool:
    """On the mix, or at a size outside it. Where timing cannot tell, the likelier answer counts."""
    assert delivery.timing
    mix = [(x.share, x.timing) for x in delivery.workloads if x.share] or [(1, delivery.timing)]
    before = [share * timing.before.median_ms for share, timing in mix]
    slowdowns = [1 if timing.verdict == "no gain" else 1 / timing.speedup for _, timing in mix]
    slower = sum(before) < (1 - NOISE) * math.sumprod(before, slowdowns)
    return slower or bool(delivery.slower_elsewhere)
