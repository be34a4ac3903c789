"""Runs the pipeline and proves its result, leaving out any pass that breaks it."""

import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from graphlathe.archive.reader import read
from graphlathe.archive.writer import write
from graphlathe.backends.protocol import backend_of
from graphlathe.catalog.runtimes import SPLIT, TORCH, Runtime
from graphlathe.checking.running import fresh_module
from graphlathe.errors import GraphlatheError, InvalidOptions, VerificationFailed
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import strip_source
from graphlathe.ir.program import Keep, Program
from graphlathe.jobs.job import Optimization, Optimized
from graphlathe.options import Options
from graphlathe.passes.pipeline import finish_region, pipeline
from graphlathe.report import InterfaceChange, PassReport, Verification
from graphlathe.rewriting.context import Context
from graphlathe.support.collector import collector_paused
from graphlathe.support.wording import root_cause

log = logging.getLogger("graphlathe")


class _PassFailed(Exception):
    def __init__(self, name: str, reason: str):
        self.name, self.reason = name, reason


def optimize_graph(
    job: Optimization,
    runtime: Runtime = TORCH,
    *,
    options: Options | None = None,
    keep: Keep | None = None,
    timed: bool = True,
) -> Optimized:
    """Our graph for `runtime`; plain ATen unless that is PyTorch.

    `options` stand in for the job's. Nodes of `job.functional` that `keep` names stay exactly as
    they are. Rewrites that do not always pay are timed where the runtime allows it and `timed` is
    on, and otherwise follow the cost model.
    """
    options = options or job.options
    traits = backend_of(runtime).traits(job.target)
    traits = replace(traits, on_gpu=job.target == "cuda")
    if options.format == SPLIT:  # Partitions run as they are saved.
        traits = replace(traits, shared=True, lowers_precision=False)
    if job.target == "edge" and not runtime.converts:
        wanted = backend_of(options.made_for).traits(job.target)
        traits = replace(traits, passes=wanted.passes + traits.passes, converter=wanted.converter)
    left_out: dict[str, str] = {}

    def build(stepwise: bool) -> tuple[Program, Context, list[PassReport]]:
        context = Context(options, traits, finish=finish_region)
        # Each collection would walk every node, which makes large graphs quadratic.
        with collector_paused():
            program, reports = _run_passes(job, context, keep, left_out, stepwise, timed)
        return program, context, reports

    while True:
        try:
            try:
                return _prove(job, *build(stepwise=False))
            except VerificationFailed as failure:
                log.warning("the check failed (%s); looking for the pass at fault", failure)
                build(stepwise=True)
                raise
        except _PassFailed as failure:
            log.warning("leaving out the pass %s: %s", failure.name, failure.reason)
            left_out[failure.name] = failure.reason


def unchanged(job: Optimization, why: str) -> Optimized:
    """The upload itself as the result."""
    graph = Program.open(job.functional, job.sizes).graph
    path = _new_path(job)
    if job.options.strip_source:
        strip_source(job.upload.graph_module)
    write(job.upload, path)
    result = _reload(job, path, graph, [], [], "original")
    result.notes.append(f"The upload is returned unchanged, because {why}.")
    return result


def _run_passes(
    job: Optimization,
    context: Context,
    keep: Keep | None,
    left_out: dict[str, str],
    stepwise: bool,
    timed: bool,
) -> tuple[Program, list[PassReport]]:
    program = Program.open(job.functional, job.sizes, keep)
    context.interface = program.interface
    context.check = lambda graph: _check_in_memory(
        job, replace(program, graph=graph), context.options.precision
    )
    if stepwise:
        _check_in_memory(job, program, context.precision)
    reports, steps = [], pipeline(context.traits)
    for index, step in enumerate(steps):
        if not context.allows(step.name) or not step.applies(context):
            continue
        job.progress(step.name, 0.2 + 0.45 * index / len(steps))
        report = context.report = PassReport(name=step.name, rolled_back=left_out.get(step.name))
        reports.append(report)
        report.nodes_before = report.nodes_after = program.graph.operator_count()
        if report.rolled_back:
            if step.required:
                raise VerificationFailed(f"the {step.name} pass failed: {report.rolled_back}")
            continue
        can_time = context.traits.bench and (context.traits.eager or step.local)
        context.tuner = job.tuner if timed and can_time else None
        start = time.perf_counter()
        try:
            for graph in [program.graph] if step.required else list(program.graph.with_bodies()):
                step.run(graph, context)
                graph.fx.lint()
            if stepwise:
                _check_in_memory(job, program, context.precision)
        except (InvalidOptions, MemoryError):
            raise
        except Exception as error:
            log.debug("the pass %s failed", step.name, exc_info=True)
            raise _PassFailed(step.name, root_cause(error)) from error
        report.seconds = time.perf_counter() - start
        report.nodes_after = program.graph.operator_count()
        log.info("%s: %d rewrites in %.2f s", step.name, len(report.rewrites), report.seconds)
    return program, reports


def _check_in_memory(job: Optimization, program: Program, precision: str) -> Verification:
    exported = _export(program, program.lowered(), stripped=False)
    return job.checker.check(_factory(job, exported), program.interface, exported, precision)


def _prove(
    job: Optimization, program: Program, context: Context, passes: list[PassReport]
) -> Optimized:
    job.progress("verify", 0.65)
    graph, path = program.lowered(), _new_path(job)
    _export(program, graph.copy(), job.options.strip_source, path)
    for part in (*graph.with_bodies(), *program.graph.with_bodies()):
        part.forget_weights()
    done = _reload(job, path, graph, passes, program.interface, context.precision)
    return replace(done, guesses=context.guesses, growth=context.growth)


def _export(
    program: Program, graph: Graph, stripped: bool, path: Path | None = None
) -> ExportedProgram:
    try:
        exported = program.export(graph, stripped)
        if path:
            write(exported, path)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        log.debug("saving failed", exc_info=True)
        raise VerificationFailed(f"the result cannot be saved: {root_cause(error)}") from error
    return exported


def _reload(
    job: Optimization,
    path: Path,
    graph: Graph,
    passes: list[PassReport],
    changes: list[InterfaceChange],
    precision: str,
) -> Optimized:
    try:
        loaded = read(path, limits=job.limits, custom_ops=job.custom_ops).program
    except GraphlatheError as error:
        raise VerificationFailed(f"the saved result does not load: {error}") from error
    factory = _factory(job, loaded)
    verification = job.checker.check(factory, changes, loaded, precision)
    return Optimized(
        loaded, path, factory, graph, passes, verification, changes, precision=precision
    )


def _factory(job: Optimization, program: ExportedProgram) -> Callable[[], Callable[..., Any]]:
    make = partial(fresh_module, program, job.checker.state)
    return make if job.checker.state else cache(make)


def _new_path(job: Optimization) -> Path:
    return Path(tempfile.mkdtemp(dir=job.folder)) / "model.pt2"
