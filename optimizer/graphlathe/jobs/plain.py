"""The default format: one file for stock PyTorch."""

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
    timing = job.time(optimized.module(), optimized.interface)
    needs = stock_needs(optimized.program, job.device)
    return Delivery(PLAIN, optimized.path, optimized, timing, optimized.verification, needs)


def _slower(delivery: Delivery) -> bool:
    """Where timing cannot tell, the likelier answer counts."""
    timing = delivery.timing
    return timing is not None and timing.verdict != "no gain" and timing.speedup < 1 - NOISE
