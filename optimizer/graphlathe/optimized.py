"""Runs the pipeline and proves its result, leaving out any pass that breaks it."""

import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from graphlathe.archive.reader import read
from graphlathe.archive.writer import write
from graphlathe.errors import GraphlatheError, InvalidOptions, VerificationFailed
from graphlathe.graph import Graph
from graphlathe.job import Job, Optimized
from graphlathe.measure import collector_paused
from graphlathe.options import Options
from graphlathe.pipeline import PIPELINE, finish_region
from graphlathe.program import Keep, Program
from graphlathe.report import InterfaceChange, PassReport, Verification
from graphlathe.rewrite import Context, Runtime
from graphlathe.running import fresh_module
from graphlathe.runtimes.regions import OnOpenVINO
from graphlathe.tuning import Bench

log = logging.getLogger("graphlathe")


class _PassFailed(Exception):
    def __init__(self, name: str, reason: str):
        self.name, self.reason = name, reason


def optimize_graph(
    job: Job,
    runtime: Runtime = "torch",
    *,
    options: Options | None = None,
    keep: Keep | None = None,
    timed: bool = True,
) -> Optimized:
    """Our graph for `runtime`; plain ATen unless that is "torch".

    `options` stand in for the job's. Nodes of `job.functional` that `keep` names stay exactly as
    they are. Rewrites that do not always pay are timed where the runtime allows it and `timed` is
    on, and otherwise follow the cost model.
    """
    options = options or job.options
    left_out: dict[str, str] = {}

    guesses: Counter[tuple[str, bool]] = Counter()

    def build(stepwise: bool) -> tuple[Program, list[PassReport]]:
        guesses.clear()
        context = Context(options, job.target, runtime, finish=finish_region, guesses=guesses)
        context.bench = OnOpenVINO if context.on_openvino else Bench
        # Each collection would walk every node, which makes large graphs quadratic.
        with collector_paused():
            return _run_passes(job, context, keep, left_out, stepwise, timed)

    while True:
        try:
            try:
                return replace(_prove(job, *build(stepwise=False)), guesses=guesses)
            except VerificationFailed as failure:
                log.warning("the check failed (%s); looking for the pass at fault", failure)
                build(stepwise=True)
                raise
        except _PassFailed as failure:
            log.warning("leaving out the pass %s: %s", failure.name, failure.reason)
            left_out[failure.name] = failure.reason


def unchanged(job: Job, why: str) -> Optimized:
    """The upload itself as the result."""
    graph = Program.open(job.functional, job.sizes).graph
    path = _new_path(job)
    write(job.upload, path)
    result = _reload(job, path, graph, [], [])
    result.notes.append(f"The upload is returned unchanged, because {why}.")
    return result


def _run_passes(
    job: Job,
    context: Context,
    keep: Keep | None,
    left_out: dict[str, str],
    stepwise: bool,
    timed: bool,
) -> tuple[Program, list[PassReport]]:
    program = Program.open(job.functional, job.sizes, keep)
    context.interface = program.interface
    context.check = lambda graph: _check_in_memory(job, replace(program, graph=graph))
    if stepwise:
        _check_in_memory(job, program)
    reports = []
    for index, step in enumerate(PIPELINE):
        if not context.allows(step.name) or not step.applies(context):
            continue
        job.progress(step.name, 0.2 + 0.45 * index / len(PIPELINE))
        report = context.report = PassReport(name=step.name, rolled_back=left_out.get(step.name))
        reports.append(report)
        report.nodes_before = report.nodes_after = program.graph.operator_count()
        if report.rolled_back:
            if step.required:
                raise VerificationFailed(f"the {step.name} pass failed: {report.rolled_back}")
            continue
        can_time = context.eager or (context.on_openvino and step.local)
        context.tuner = job.tuner if timed and can_time else None
        start = time.perf_counter()
        try:
            for graph in [program.graph] if step.required else list(program.graph.with_bodies()):
                step.run(graph, context)
                graph.fx.lint()
            if stepwise:
                _check_in_memory(job, program)
        except (InvalidOptions, MemoryError):
            raise
        except Exception as error:
            log.debug("the pass %s failed", step.name, exc_info=True)
            raise _PassFailed(step.name, _reason(error)) from error
        report.seconds = time.perf_counter() - start
        report.nodes_after = program.graph.operator_count()
        log.info("%s: %d rewrites in %.2f s", step.name, len(report.rewrites), report.seconds)
    return program, reports


def _check_in_memory(job: Job, program: Program) -> Verification:
    exported = _export(program, program.lowered(), strip_source=False)
    return job.checker.check(_factory(job, exported), program.interface, exported)


def _prove(job: Job, program: Program, passes: list[PassReport]) -> Optimized:
    job.progress("verify", 0.65)
    graph, path = program.lowered(), _new_path(job)
    _export(program, graph.copy(), job.options.strip_source, path)
    for part in (*graph.with_bodies(), *program.graph.with_bodies()):
        part.forget_weights()
    return _reload(job, path, graph, passes, program.interface)


def _export(
    program: Program, graph: Graph, strip_source: bool, path: Path | None = None
) -> ExportedProgram:
    try:
        exported = program.export(graph, strip_source)
        if path:
            write(exported, path)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        log.debug("saving failed", exc_info=True)
        raise VerificationFailed(f"the result cannot be saved: {_reason(error)}") from error
    return exported


def _reload(
    job: Job, path: Path, graph: Graph, passes: list[PassReport], changes: list[InterfaceChange]
) -> Optimized:
    try:
        loaded = read(path, limits=job.limits, custom_ops=job.custom_ops).program
    except GraphlatheError as error:
        raise VerificationFailed(f"the saved result does not load: {error}") from error
    factory = _factory(job, loaded)
    verification = job.checker.check(factory, changes, loaded)
    return Optimized(loaded, path, factory, graph, passes, verification, changes)


def _factory(job: Job, program: ExportedProgram) -> Callable[[], Callable[..., Any]]:
    make = partial(fresh_module, program, job.checker.state)
    return make if job.checker.state else cache(make)


def _new_path(job: Job) -> Path:
    return Path(tempfile.mkdtemp(dir=job.folder)) / "model.pt2"


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, GraphlatheError) else f"{type(error).__name__}: {error}"
