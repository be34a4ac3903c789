"""Two results side by side."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, Field

from graphlathe.display import likeness, units
from graphlathe.display.tables import Row, Table
from graphlathe.report import Report

Unit = Literal["milliseconds", "ratio", "count", "size", "flops", "error"]


class Figure(BaseModel):
    name: str
    label: str
    unit: Unit
    first: float | None
    second: float | None
    comparable: bool = Field(description="False if it depends on a condition that differs.")


class Difference(BaseModel):
    name: str
    first: Any
    second: Any


class Comparison(BaseModel):
    figures: list[Figure]
    differs_by: list[str] = Field(description="What makes the two unlike; empty if they are alike.")
    timing_differs_by: list[str] = Field(
        description="Why the latencies cannot be compared; empty when they can."
    )
    settings: list[Difference] = Field(description="Options and versions that differ.")
    rules: list[Difference] = Field(description="Rules that fired a different number of times.")


_Reader = Callable[[Report], float | None]
_TIMED: dict[str, tuple[str, Unit, _Reader]] = {
    "speedup": ("Speed-up", "ratio", lambda r: r.timing.speedup if r.timing else None),
    "latency_before_ms": (
        "Latency of the upload",
        "milliseconds",
        lambda r: r.timing.before.median_ms if r.timing else None,
    ),
    "latency_after_ms": (
        "Latency of the result",
        "milliseconds",
        lambda r: r.timing.after.median_ms if r.timing else None,
    ),
    "p90_after_ms": ("p90", "milliseconds", lambda r: r.timing.after.p90_ms if r.timing else None),
}
_COUNTED: dict[str, tuple[str, Unit, _Reader]] = {
    "transposes_after": ("Transposes", "count", lambda r: r.after.transposes.count),
    "transpose_bytes_after": ("Transposed bytes", "size", lambda r: r.after.transposes.bytes),
    "layout_copies_after": ("Layout copies", "count", lambda r: r.after.layout_copies.count),
    "nodes_after": ("Nodes", "count", lambda r: r.after.nodes),
    "flops_after": ("FLOPs", "flops", lambda r: r.after.flops),
    "size_bytes_after": ("Size", "size", lambda r: r.after.size_bytes),
    "max_error": (
        "Largest error",
        "error",
        lambda r: r.verification.max_error if r.verification else None,
    ),
}

_BY_SIZES = ("transpose_bytes_after", "flops_after")


def _settings(report: Report) -> dict[str, Any]:
    delivered = {"target": report.target, "format": report.format}
    delivered["sizes"] = likeness.timed_sizes(report) or ""
    return report.options.model_dump(mode="json") | report.environment.model_dump() | delivered


def _rules(report: Report) -> Counter[str]:
    kept = (done for done in report.passes if not done.rolled_back)
    return Counter(event.rule for done in kept for event in done.rewrites)


def _differences(first: Any, second: Any) -> list[Difference]:
    names = sorted(name for name in {*first, *second} if first[name] != second[name])
    return [Difference(name=name, first=first[name], second=second[name]) for name in names]


def compare(first: Report, second: Report) -> Comparison:
    settings = _differences(_settings(first), _settings(second))
    unlike = likeness.differences(first, second)
    conditions = [name for name in unlike if name in likeness.CONDITIONS]
    apart = [*(_TIMED if conditions else ()), *(_BY_SIZES if "sizes" in unlike else ())]
    figures = [
        Figure(
            name=name,
            label=label,
            unit=unit,
            first=read(first),
            second=read(second),
            comparable=name not in apart,
        )
        for name, (label, unit, read) in (_TIMED | _COUNTED).items()
    ]
    return Comparison(
        figures=figures,
        differs_by=unlike,
        timing_differs_by=conditions,
        settings=settings,
        rules=_differences(_rules(first), _rules(second)),
    )


def comparison_tables(comparison: Comparison) -> list[Table]:
    figures = Table(
        "Results", {"Figure": "text", "First": "number", "Second": "number", "Change": "number"}
    )
    for figure in comparison.figures:
        spell = getattr(units, figure.unit)
        change = units.change(figure.first, figure.second) if figure.comparable else units.MISSING
        figures.rows.append(Row([figure.label, spell(figure.first), spell(figure.second), change]))
    if unlike := comparison.differs_by:
        figures.caption = f"These results are not alike: they differ in {' and '.join(unlike)}."
        figures.caption += " Timings are not compared." * bool(comparison.timing_differs_by)
    settings = Table("Settings that differ", {"Setting": "code", "First": "code", "Second": "code"})
    rules = Table("Rewrites that differ", {"Rule": "code", "First": "number", "Second": "number"})
    for table, items in ((settings, comparison.settings), (rules, comparison.rules)):
        table.rows = [
            Row([item.name, *map(units.setting, (item.first, item.second))]) for item in items
        ]
    return [figures, settings, rules]
