"""Builds the candidates of a race, and checks each against the upload."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from graphlathe.archive.writer import write
from graphlathe.backends.conforming import Fitting, conform
from graphlathe.backends.eager.load import MODEL
from graphlathe.backends.protocol import backend_of
from graphlathe.bundles.calling import Restored
from graphlathe.bundles.flatten import Flat, flatten
from graphlathe.bundles.manifest import Details, Manifest
from graphlathe.catalog.runtimes import TORCH, Runtime
from graphlathe.checking.compare import OutOfBounds
from graphlathe.checking.verify import Factory
from graphlathe.errors import Unsupported, VerificationFailed
from graphlathe.ir.nodes import strip_source
from graphlathe.ir.sites import is_quantized
from graphlathe.jobs import workshop
from graphlathe.jobs.job import Delivery, Optimization, Optimized
from graphlathe.report import Breakdown, Candidate, InterfaceChange
from graphlathe.support.wording import root_cause

log = logging.getLogger("graphlathe")
FOLDER = "race"


@dataclass
class Recipe:
    """One graph to convert for a runtime. Without `optimized` it is the upload."""

    runtime: Runtime
    optimized: Optimized | None
    label: str = ""
    settings: Details = field(default_factory=dict)
    fitting: Fitting = field(default_factory=Fitting)
    # Why it is only there to compare with.
    doubt: str | None = None
    # Whether the runtime is to ignore a request for lower precision.
    exact: bool = False

    @property
    def graph(self) -> Literal["uploaded", "optimized"]:
        return "optimized" if self.optimized else "uploaded"

    @property
    def changes(self) -> Sequence[InterfaceChange]:
        return self.optimized.interface if self.optimized else ()


@dataclass(eq=False)
class Entry:
    """A candidate. With `run` it can be timed; with `manifest` or `finished`, delivered."""

    candidate: Candidate
    run: Callable[..., Any] | None = None
    changes: Sequence[InterfaceChange] = ()
    recipe: Recipe | None = None
    folder: Path | None = None
    manifest: Manifest | None = None
    finished: Delivery | None = None
    # Gives a compiled candidate in its initial state.
    fresh: Factory | None = None
    # The same, loaded again from its files.
    reload: Callable[[], Restored] | None = None
    # It was built, and failed the check.
    mismatch: bool = False

    @cached_property
    def breakdown(self) -> Breakdown | None:
        if not (self.recipe and self.folder) or self.candidate.failure:
            return None
        inputs = torch.load(inputs_of(self.folder), weights_only=True)
        return backend_of(self.recipe.runtime).breakdown(self.folder, inputs)

    @property
    def optimized(self) -> Optimized | None:
        made = self.finished or self.recipe
        return made.optimized if made else None


def build(
    job: Optimization, recipes: Sequence[Recipe], plain: Sequence[Entry] = (), checked: bool = True
) -> list[Entry]:
    """An entry for each way to run each recipe. The `plain` entries get their memory measured.

    Those that are not `checked` cannot be delivered.
    """
    entries, orders, pending = [], [], []
    for recipe in recipes:
        runs, words = _ways_to_run(job, recipe), recipe.label.replace(",", "").split()
        folder = job.folder / FOLDER / "-".join([recipe.graph, recipe.runtime.name, *words])
        own = [Entry(_candidate(recipe, run), None, recipe.changes, recipe, folder) for run in runs]
        entries += own
        try:
            order, flat = _conversion(job, recipe, folder, runs)
        except Exception as error:  # Whatever this graph lacks, another candidate may not.
            log.debug("%s cannot be flattened", folder.name, exc_info=True)
            for entry in own:
                entry.candidate.failure = root_cause(error)
        else:
            orders.append(order)
            pending.append((own, runs, flat))
    probes = [_probe(job, entry) for entry in plain]

    outcomes = workshop.fulfil(orders + probes, job.custom_ops)
    for entry, (outcome,) in zip(plain, outcomes[len(orders) :], strict=True):
        entry.candidate.peak_memory_bytes = outcome.peak_memory_bytes
    for (own, runs, flat), found in zip(pending, outcomes, strict=False):
        for entry, details, outcome in zip(own, runs, found, strict=True):
            candidate = entry.candidate
            candidate.build_seconds, candidate.failure = outcome.seconds, outcome.failure
            candidate.peak_memory_bytes = outcome.peak_memory_bytes
            if checked and not outcome.failure:
                _admit(job, entry, details, flat)
    for entry in entries:
        if entry.candidate.failure:
            entry.candidate.failure = entry.candidate.failure.replace(f"{job.folder}/", "")
            log.info("%s is out: %s", describe(entry.candidate), entry.candidate.failure)
    return entries


def on_other_runtimes(job: Optimization, built: Entry) -> list[Entry]:
    """The same files on each other runtime of their format that is shown to run them right."""
    assert built.recipe and built.folder and built.manifest
    own, found = built.recipe, []
    for runtime in job.entrants() if built.manifest.details["precision"] == "original" else ():
        if runtime is own.runtime or runtime.format != own.runtime.format:
            continue
        recipe = replace(own, runtime=runtime)
        try:
            runtime.require(job.device)
            _flat(job, recipe)
        except Unsupported:
            continue
        if not own.fitting.covers(recipe.fitting):
            continue
        folder = built.folder.with_name(f"{built.folder.name}-on-{runtime.name}")
        folder.symlink_to(built.folder)
        details = {**built.manifest.details, "runtime": runtime.name}
        order = workshop.Conversion(
            backend=runtime.backend,
            program=None,
            inputs=inputs_of(built.folder),
            folder=folder,
            runs=[details],
        )
        entry = Entry(_candidate(recipe, details), None, recipe.changes, recipe, folder)
        if not workshop.fulfil([order], job.custom_ops)[0][0].failure:
            _admit(job, entry, details, _flat(job, own))
        found += [entry] if entry.run else []
    return found


def inputs_of(folder: Path) -> Path:
    """The workload as the flat inputs of what is built in `folder`."""
    return folder.with_name(f"{folder.name}.inputs")


def describe(candidate: Candidate) -> str:
    settings = f" ({candidate.settings})" if candidate.settings else ""
    return f"{candidate.runtime} on the {candidate.graph} graph{settings}"


def _ways_to_run(job: Optimization, recipe: Recipe) -> list[dict[str, Any]]:
    backend, asked = (
        backend_of(recipe.runtime),
        "original" if recipe.exact else job.options.precision,
    )
    precision = recipe.optimized.precision if recipe.optimized else "original"
    precision = asked if asked == "tf32" else precision
    common: dict[str, Any] = {
        "device": job.device,
        "precision": precision,
        "runtime": recipe.runtime.name,
    }
    program = recipe.optimized.program if recipe.optimized else job.functional
    common |= {"integers": True} if is_quantized(program.graph_module) else {}
    return [{**common, **way} for way in backend.ways_to_run(job.device, asked)]


def _candidate(recipe: Recipe, details: Details) -> Candidate:
    settings = [recipe.label, details["precision"].removeprefix("original"), details.get("label")]
    return Candidate(
        runtime=details["runtime"], graph=recipe.graph, settings=", ".join(filter(None, settings))
    )


def _flat(job: Optimization, recipe: Recipe) -> Flat:
    program = recipe.optimized.program if recipe.optimized else job.functional
    flat, table = flatten(program, job.upload), backend_of(recipe.runtime).operators()
    if recipe.optimized or not recipe.runtime.converts:
        recipe.fitting = conform(flat, table) if table else Fitting()
        return flat
    # A converter's own result is for the upload exactly as it is.
    assert table
    try:
        recipe.fitting = conform(flat, table)
        if recipe.fitting.changes:
            recipe.doubt = "it would differ from PyTorch on some inputs"
    except Unsupported as reason:
        recipe.doubt = str(reason)
    return flatten(program, job.upload) if recipe.doubt else flat


def _conversion(
    job: Optimization, recipe: Recipe, folder: Path, runs: list[dict[str, Any]]
) -> tuple[workshop.Conversion, Flat]:
    flat = _flat(job, recipe)
    inputs = flat.inputs(job.leaves(recipe.changes))
    # Compilers tune for the sizes of the sample.
    flat.program.example_inputs = (tuple(inputs), {})
    if job.options.strip_source:
        strip_source(flat.program.graph_module)
    folder.mkdir(parents=True)
    flat.save_state(folder)
    program = folder.with_name(f"{folder.name}.pt2")
    order = workshop.Conversion(
        backend=recipe.runtime.backend,
        program=program,
        inputs=inputs_of(folder),
        folder=folder,
        settings={
            **recipe.settings,
            "precision": runs[0]["precision"],
            "integers": runs[0].get("integers", False),
            "writes": flat.signature.writes(),
        },
        runs=runs,
    )
    write(flat.program, program)
    torch.save(inputs, order.inputs)
    return order, flat


def _probe(job: Optimization, entry: Entry) -> workshop.Conversion:
    folder = job.folder / FOLDER / f"{entry.candidate.graph}-{TORCH.name}"
    folder.mkdir(parents=True)
    torch.save(job.leaves(entry.changes), folder / "inputs")
    if entry.finished:
        (folder / MODEL).symlink_to(entry.finished.optimized.path)
    else:
        write(job.upload, folder / MODEL)
    runs = [{"device": job.device}]
    return workshop.Conversion(
        backend=TORCH.backend, program=None, inputs=folder / "inputs", folder=folder, runs=runs
    )


def _admit(job: Optimization, entry: Entry, details: Details, flat: Flat) -> None:
    """Load what has survived its first run elsewhere, and check it."""
    assert entry.recipe and entry.folder
    runtime, folder = entry.recipe.runtime, entry.folder
    backend = backend_of(runtime)

    def reload() -> Restored:
        return Restored(backend.start(folder, details), flat.signature, flat.state)

    try:
        fresh = reload().anew
        verification = job.checker.check(fresh, entry.changes, precision=details["precision"])
    except Exception as error:  # Runtimes raise their own kinds.
        entry.candidate.failure = root_cause(error)
        entry.mismatch = isinstance(error, VerificationFailed)
        entry.reload = reload if isinstance(error, OutOfBounds) else None
        return
    entry.candidate.max_error = verification.max_error
    entry.run, entry.fresh, entry.reload = fresh(), fresh, reload
    entry.manifest = Manifest(
        format=runtime.format,
        needs=backend.needs(details, torch.device(job.device)),
        usage=backend.usage(details),
        signature=flat.signature,
        details={key: value for key, value in details.items() if key != "label"},
    )
