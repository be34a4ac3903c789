"""The default format: one file for stock PyTorch."""

from graphlathe.backends.eager.build import stock_needs
from graphlathe.catalog.rules import Kernels, Layout
from graphlathe.catalog.runtimes import PLAIN
from graphlathe.errors import VerificationFailed
from graphlathe.jobs.job import Delivery, Optimization, Optimized
from graphlathe.jobs.optimized import optimize_graph, unchanged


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
    if requested or not _slower(delivery):
        return delivery
    cautious = options.without(Layout.step(), Kernels.step())
    delivery = _timed(job, optimize_graph(job, options=cautious, timed=False))
    delivery.notes.append("Layout and kernel choices were left out: with them it ran slower.")
    return (
        _timed(job, unchanged(job, "rewriting made it slower")) if _slower(delivery) else delivery
    )


def _timed(job: Optimization, optimized: Optimized) -> Delivery:
    job.progress("measure", 0.8)
    timing = job.time(optimized.module(), optimized.interface)
    needs = stock_needs(optimized.program, job.device)
    return Delivery(PLAIN, optimized.path, optimized, timing, optimized.verification, needs)


def _slower(delivery: Delivery) -> bool:
    return delivery.timing is not None and delivery.timing.verdict == "slower"
