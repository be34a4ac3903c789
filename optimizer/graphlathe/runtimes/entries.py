"""Builds the candidates of a race, and checks each against the upload."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from graphlathe import bundle
from graphlathe.archive.writer import write
from graphlathe.errors import VerificationFailed
from graphlathe.interface import convert_inputs, flatten_call
from graphlathe.job import Delivery, Job, Optimized
from graphlathe.report import Candidate, InterfaceChange
from graphlathe.rewrite import Runtime
from graphlathe.runtimes import workshop
from graphlathe.runtimes.flatten import flatten
from graphlathe.runtimes.signature import Restored, arrange
from graphlathe.verify import Factory

log = logging.getLogger("graphlathe")
Compiled = Literal["aoti", "onnx"]
FOLDER = "race"


@dataclass
class Plan:
    """One graph to convert, with one set of settings. Without `optimized` it is the upload."""

    runtimes: Sequence[Runtime]
    optimized: Optimized | None
    label: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def format(self) -> Compiled:
        return "aoti" if "aoti" in self.runtimes else "onnx"

    @property
    def graph(self) -> Literal["uploaded", "optimized"]:
        return "optimized" if self.optimized else "uploaded"


@dataclass(eq=False)
class Entry:
    """A candidate. With `run` it can be timed; with `manifest` or `finished`, delivered."""

    candidate: Candidate
    run: Callable[..., Any] | None = None
    changes: Sequence[InterfaceChange] = ()
    plan: Plan | None = None
    folder: Path | None = None
    manifest: bundle.Manifest | None = None
    finished: Delivery | None = None
    # Gives a compiled candidate in its initial state.
    fresh: Factory | None = None
    # It was built, and failed the check.
    mismatch: bool = False


def build(job: Job, plans: Sequence[Plan], plain: Sequence[Entry] = ()) -> list[Entry]:
    """An entry for each way to run each plan. The `plain` entries get their memory measured."""
    entries, orders, pending = [], [], []
    for plan in plans:
        runs = _ways_to_run(job, plan)
        name = "-".join([plan.graph, *plan.runtimes, *plan.label.replace(",", "").split()])
        folder = job.folder / FOLDER / name
        changes = plan.optimized.interface if plan.optimized else ()
        own = [Entry(_candidate(plan, run), None, changes, plan, folder) for run in runs]
        entries += own
        try:
            order, signature, state = _order(job, plan, folder, runs)
        except Exception as error:  # Whatever this graph lacks, another candidate may not.
            log.debug("%s cannot be flattened", name, exc_info=True)
            for entry in own:
                entry.candidate.failure = workshop.reason(error)
        else:
            orders.append(order)
            pending.append((own, signature, state))
    probes = [_probe(job, entry) for entry in plain]

    outcomes = []
    for alone, group in groupby(orders + probes, lambda order: "autotune" in order.settings):
        outcomes += workshop.fulfil(list(group), job.custom_ops, alone)
    for entry, (outcome,) in zip(plain, outcomes[len(orders) :], strict=True):
        entry.candidate.peak_memory_bytes = outcome.peak_memory_bytes
    for order, (own, signature, state), found in zip(orders, pending, outcomes, strict=False):
        for entry, details, outcome in zip(own, order.runs, found, strict=True):
            candidate = entry.candidate
            candidate.build_seconds, candidate.failure = outcome.seconds, outcome.failure
            candidate.peak_memory_bytes = outcome.peak_memory_bytes
            if not outcome.failure:
                _admit(
                    job, entry, order, details, partial(Restored, signature=signature, state=state)
                )
    for entry in entries:
        if entry.candidate.failure:
            entry.candidate.failure = entry.candidate.failure.replace(f"{job.folder}/", "")
            log.info("%s is out: %s", describe(entry.candidate), entry.candidate.failure)
    return entries


def describe(candidate: Candidate) -> str:
    settings = f" ({candidate.settings})" if candidate.settings else ""
    return f"{candidate.runtime} on the {candidate.graph} graph{settings}"


def _ways_to_run(job: Job, plan: Plan) -> list[dict[str, Any]]:
    precision = job.options.precision
    common = {"device": job.device, "precision": "tf32" if precision == "tf32" else "original"}
    if plan.format == "aoti":
        runs = [
            {
                **common,
                "runtime": "aoti",
                "precision": precision if plan.optimized else common["precision"],
            }
        ]
        return runs + [{**runs[0], "cuda_graph": True}] * (job.device == "cuda")
    runs = [{**common, "runtime": runtime} for runtime in plan.runtimes]
    # OpenVINO lowers a float32 graph itself.
    if "openvino" in plan.runtimes and precision in ("bf16", "fp16"):
        runs.append({**common, "runtime": "openvino", "precision": precision})
    return runs


def _candidate(plan: Plan, details: dict[str, Any]) -> Candidate:
    precision = details["precision"].removeprefix("original")
    settings = [plan.label, precision, "CUDA graph" if details.get("cuda_graph") else ""]
    return Candidate(
        runtime=details["runtime"], graph=plan.graph, settings=", ".join(filter(None, settings))
    )


def _order(
    job: Job, plan: Plan, folder: Path, runs: list[dict[str, Any]]
) -> tuple[workshop.Order, bundle.Signature, list[torch.Tensor]]:
    flat = flatten(plan.optimized.program if plan.optimized else job.functional, job.upload)
    leaves = _workload(job, plan.optimized.interface if plan.optimized else ())
    inputs = [
        arrange(leaf, described.order) if described.kind == "tensor" else leaf
        for leaf, described in zip(leaves, flat.signature.inputs, strict=True)
        if described.kind != "constant"
    ] + flat.state
    # Compilers tune for the sizes of the sample.
    flat.program.example_inputs = (tuple(inputs), {})
    if job.options.strip_source:
        _strip_source(flat.program)
    folder.mkdir(parents=True)
    flat.save_state(folder)
    order = workshop.Order(
        format=plan.format,
        program=folder.with_name(f"{folder.name}.pt2"),
        inputs=folder.with_name(f"{folder.name}.inputs"),
        folder=folder,
        settings={**plan.settings, "precision": runs[0]["precision"]},
        runs=runs,
    )
    write(flat.program, order.program)
    torch.save(inputs, order.inputs)
    return order, flat.signature, flat.state


def _probe(job: Job, entry: Entry) -> workshop.Order:
    folder = job.folder / FOLDER / f"{entry.candidate.graph}-pt2"
    folder.mkdir(parents=True)
    torch.save(_workload(job, entry.changes), folder / "inputs")
    program = entry.finished.optimized.path if entry.finished else folder / "upload.pt2"
    if not entry.finished:
        write(job.upload, program)
    runs = [{"device": job.device}]
    return workshop.Order(
        format="pt2", program=program, inputs=folder / "inputs", folder=folder, runs=runs
    )


def _workload(job: Job, changes: Sequence[InterfaceChange]) -> list[Any]:
    return flatten_call(job.upload, convert_inputs(job.upload, changes, job.workload))[0]


def _strip_source(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)


def _admit(
    job: Job,
    entry: Entry,
    order: workshop.Order,
    details: dict[str, Any],
    restored: Callable[[Any], Restored],
) -> None:
    """Load what has survived its first run elsewhere, and check it."""
    assert order.format != "pt2"
    runtime = import_module(f"graphlathe.runtimes.{order.format}")
    try:
        fresh = partial(restored, runtime.start(order.folder, details))
        verification = job.checker.check(fresh, entry.changes)
    except Exception as error:  # Runtimes raise their own kinds.
        entry.candidate.failure = workshop.reason(error)
        entry.mismatch = isinstance(error, VerificationFailed)
        return
    entry.candidate.max_error = verification.max_error
    entry.run = run = fresh()
    entry.fresh = fresh
    entry.manifest = bundle.Manifest(
        format=order.format,
        needs=runtime.needs(details, torch.device(job.device)),
        usage=runtime.usage(details),
        signature=run.signature,
        details=details,
    )
