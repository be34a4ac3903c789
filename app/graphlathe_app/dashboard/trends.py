"""The dashboard's charts over time."""

from collections.abc import Sequence
from datetime import datetime

from markupsafe import Markup

from graphlathe.display import units
from graphlathe.display.charts import Point, over_time
from graphlathe_app.store.metrics import INTERVAL_SECONDS
from graphlathe_app.store.metrics_models import Bucket, HistoryEntry, Interval


def fitting_interval(span_seconds: float) -> Interval:
    """The shortest interval that still gives a readable number of points."""
    fitting = (name for name, step in INTERVAL_SECONDS.items() if span_seconds / step <= 150)
    return next(fitting, "week")


def _point(time: datetime, value: float, text: str, link: str | None = None) -> Point:
    return Point(time, value, f"{time:%b %d %H:%M} UTC: {text}", link)


def speedups(buckets: Sequence[Bucket]) -> Markup:
    line = [
        _point(b.start, mean, f"{units.ratio(mean)} over {units.plural(b.jobs.succeeded, 'job')}")
        for b in buckets
        if (mean := b.speedup.geomean)
    ]
    return over_time("Speed-up over time", [line], lambda value: f"{value:g}{units.TIMES}")


def transposes_per_job(buckets: Sequence[Bucket]) -> Markup:
    lines: dict[str, list[Point]] = {"before": [], "after": []}
    for side, line in lines.items():
        for bucket in buckets:
            if done := bucket.jobs.succeeded:
                mean = getattr(bucket.transposes, side) / done
                line.append(_point(bucket.start, mean, f"{units.count(mean)} {side}"))
    return over_time("Transposes per job over time", list(lines.values()), "{:g}".format)


def _before_and_after(entries: Sequence[HistoryEntry], column: str, unit: str, root: str) -> Markup:
    spell = getattr(units, unit)
    lines = [
        [
            _point(entry.created_at, value, f"{spell(value)} {side}", f"{root}/jobs/{entry.id}")
            for entry in entries
            if (value := getattr(entry, column.format(side))) is not None
        ]
        for side in ("before", "after")
    ]
    return over_time("Each job, before and after", lines, spell)


def by_setup(
    entries: Sequence[HistoryEntry], root: str
) -> list[tuple[HistoryEntry, Markup, Markup]]:
    """The newest job, and charts of latency and transposes, for each set of like results."""
    setups: dict[str, list[HistoryEntry]] = {}
    for entry in entries:
        if entry.latency_after_ms is not None:
            setups.setdefault(entry.setup or entry.id, []).append(entry)
    return [
        (
            alike[0],
            _before_and_after(alike, "latency_{}_ms", "milliseconds", root),
            _before_and_after(alike, "transposes_{}", "count", root),
        )
        for alike in setups.values()
    ]
