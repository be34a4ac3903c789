"""A report as tables of text, so that the terminal and the pages say the same thing."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from graphlathe.display import units
from graphlathe.report import Candidate, Event, PassReport, Report

Kind = Literal["text", "code", "id", "number"]


@dataclass
class Row:
    cells: list[str]
    bar: float | None = None  # A length to draw beside the cells, in any unit.
    emphasized: bool = False
    node: str | None = None  # What it is about, in the result's graph.


@dataclass
class Table:
    title: str
    columns: dict[str, Kind]
    rows: list[Row] = field(default_factory=list)
    caption: str = ""


@dataclass
class Measure:
    """One figure of the upload and of the result. Less is better."""

    name: str
    before: float
    after: float
    spell: Callable[[float | None], str]
    detail: tuple[str, str] = ("", "")
    meaning: str = ""
    doubt: str = ""  # Why the difference says nothing.

    @property
    def change(self) -> str:
        return self.doubt or units.change(self.before, self.after)

    @property
    def tone(self) -> str:
        if self.doubt or abs(self.after - self.before) <= 0.01 * self.before:
            return "neutral"
        return "good" if self.after < self.before else "bad"


def measures(report: Report) -> list[Measure]:
    before, after, found = report.before, report.after, []
    if timing := report.timing:
        first, second = (units.milliseconds(side.p90_ms) for side in (timing.before, timing.after))
        found.append(
            Measure(
                "Latency",
                timing.before.median_ms,
                timing.after.median_ms,
                units.milliseconds,
                (f"p90 {first}", f"p90 {second}"),
                "The median of interleaved calls.",
                doubt={"no gain": "noise", "unclear": "unclear"}.get(timing.verdict, ""),
            )
        )
    files = report.converted
    counted = "Counted in the file." if files else "What a channels-last backend needs."
    for name, old, new, meaning in (
        ("Transposes", before.transposes, after.transposes, counted),
        ("Layout copies", before.layout_copies, after.layout_copies, "What PyTorch executes."),
    )[: 1 if files else 2]:
        detail = (units.size(old.bytes), units.size(new.bytes))
        found.append(Measure(name, old.count, new.count, units.count, detail, meaning))
    if files and (own := files.before):
        outside = (f"{len(own.outside)} operators outside", f"{len(files.after.outside)} outside")
        counts = own.delegates, files.after.delegates
        found.append(
            Measure("Delegates", *counts, units.count, outside, "Parts that XNNPACK runs.")
        )
    return [
        *found,
        Measure("Nodes", before.nodes, after.nodes, units.count),
        Measure("FLOPs", before.flops, after.flops, units.flops),
        Measure("Size", before.size_bytes, after.size_bytes, units.size),
    ]


def rule_counts(events: list[Event]) -> str:
    counts = Counter(event.rule for event in events).most_common()
    return ", ".join(f"{rule} {units.TIMES}{number}" for rule, number in counts)


def steps(report: Report) -> list[PassReport]:
    """The passes, between the steps that lead from the upload's nodes and to the result's."""
    if not (done := report.passes):
        return []
    ends = (
        ("(unpacking the upload)", report.before.nodes, done[0].nodes_before),
        ("(packing the result)", done[-1].nodes_after, report.after.nodes),
    )
    first, last = (
        [PassReport(name=name, nodes_before=before, nodes_after=after)] * (before != after)
        for name, before, after in ends
    )
    return [*first, *done, *last]


def changes(done: PassReport) -> bool:
    return bool(done.rewrites) or done.nodes_before != done.nodes_after


def passes(report: Report) -> Table:
    table = Table("Passes", {"Pass": "code", "Nodes": "number", "Time": "number", "Rules": "text"})
    for done in steps(report):
        if changes(done) or done.rolled_back:
            nodes = f"{done.nodes_before:,} → {done.nodes_after:,}"
            effect = rule_counts(done.rewrites)
            effect = f"left out: {done.rolled_back}" if done.rolled_back else effect
            table.rows.append(Row([done.name, nodes, units.seconds(done.seconds or None), effect]))
    return table


def _file_and_line(source: str | None) -> str:
    """The JSON report has the whole path."""
    return "/".join((source or "").replace("\\", "/").split("/")[-2:])


def transposes(report: Report) -> Table:
    columns: dict[str, Kind] = {
        "Module": "code",
        "Cause": "text",
        "Source": "code",
        "Bytes": "number",
    }
    drawn = {node.name for node in report.graphs.after}
    rows = [
        Row(
            [
                units.module(left.module),
                left.forced_by,
                _file_and_line(left.source),
                units.size(left.bytes),
            ],
            bar=left.bytes,
            node=left.node if left.node in drawn else None,
        )
        for left in sorted(report.transposes, key=lambda left: -left.bytes)
    ]
    caption = "Largest first, each with the operator that forced it."
    return Table("Remaining transposes", columns, rows, caption)


def outside_delegates(report: Report) -> Table:
    found = report.converted.after.outside if report.converted else []
    counts = Counter((each.module, each.operator) for each in found)
    rows = [
        Row([units.module(module), name, units.count(n)]) for (module, name), n in counts.items()
    ]
    columns: dict[str, Kind] = {"Module": "code", "Operator": "code", "Calls": "number"}
    return Table("Outside the delegates", columns, rows, "The runtime's own kernels run these.")


def accuracy(report: Report) -> Table:
    table = Table(
        "Int8 against float32", {"Measure": "text", "Found": "number", "Budget": "number"}
    )
    if found := report.quantization:
        names = {
            "error": "Relative error",
            "cosine": "Cosine similarity",
            "agreement": "Top-1 agreement",
        }
        unlimited = {"error": 1, "cosine": -1, "agreement": 0}
        for key, name in names.items():
            got, limit = getattr(found.accuracy, key), getattr(found.budget, key)
            table.rows.append(Row([name, f"{got:.4g}", f"{limit:g}" * (limit != unlimited[key])]))
        if found.over_float32:
            table.rows.append(Row(["Speed over float32", units.ratio(found.over_float32), ""]))
        table.caption = (
            f"On {units.plural(found.measured_on, 'call')} that calibration did not see. "
            f"{sum(x.quantized for x in found.layers)} of {len(found.layers)} layers are in int8."
        )
    return table


def worst_layers(report: Report) -> Table:
    rows = [
        Row(
            [units.module(x.module), "int8" if x.quantized else "float32", f"{x.error:.2g}"],
            x.error,
        )
        for x in (report.quantization.layers[:10] if report.quantization else ())
    ]
    columns: dict[str, Kind] = {"Module": "code", "Runs in": "text", "Error": "number"}
    return Table("Most sensitive layers", columns, rows, "The error of each in int8, alone.")


def _candidate_row(entry: Candidate) -> Row:
    median = entry.latency.median_ms if entry.latency else None
    outcome = "delivered" if entry.delivered else entry.failure or ""
    cells = [
        entry.runtime,
        entry.graph,
        "; ".join(filter(None, [outcome, entry.settings])),
        units.error(entry.max_error),
        units.size(entry.peak_memory_bytes),
        units.seconds(entry.build_seconds),
        units.milliseconds(median),
    ]
    return Row(cells, bar=median, emphasized=entry.delivered)


def candidates(report: Report) -> Table:
    columns: dict[str, Kind] = {"Runtime": "code", "Graph": "text", "Notes": "text"}
    columns |= dict.fromkeys(["Error", "Memory", "Build", "Latency"], "number")
    rows = sorted(map(_candidate_row, report.candidates), key=lambda row: row.bar or float("inf"))
    caption = "Fastest first. The gap between a runtime's two graphs is what the rewrites gave."
    return Table("The race", columns, rows, caption)


def workloads(report: Report) -> Table:
    columns: dict[str, Kind] = {"Input sizes": "code"}
    columns |= dict.fromkeys(["Share of calls", "Upload", "Result", "Speed-up"], "number")
    rows = [
        Row(
            [
                each.sizes,
                f"{each.share:.0%}" if each.share else "tried",
                units.milliseconds(each.timing.before.median_ms),
                units.milliseconds(each.timing.after.median_ms),
                f"{each.timing.speedup:.2f}{units.TIMES}",
            ]
        )
        for each in report.workloads
    ]
    return Table("Sizes", columns, rows, "The first is what the other figures are for.")


def interface(report: Report) -> Table:
    columns: dict[str, Kind] = {"Tensor": "code", "Now": "text", "Shape": "code", "Recipe": "code"}
    rows = []
    for item in report.interface:
        steps = {"pad": item.padding, "block": item.block, "permute": item.permutation}
        recipe = ", ".join(f"{step} {value}" for step, value in steps.items() if value)
        rows.append(Row([item.tensor, item.kind, units.TIMES.join(map(str, item.shape)), recipe]))
    return Table(
        "Changed interface", columns, rows, "Callers must pass and read these differently."
    )


def remarks(report: Report) -> list[str]:
    """What the user should know before relying on the result."""
    found = list(report.notes)
    if report.missing_handlers:
        found.append(f"No layout handler for {', '.join(report.missing_handlers)}.")
    return found
