"""The overview's totals and its time series, from one pass over the jobs."""

import math
from collections.abc import Sequence
from statistics import fmean

from sqlalchemy import Connection, func

from graphlathe_app.store import metrics
from graphlathe_app.store.database import Record
from graphlathe_app.store.metrics_models import Bucket, SeriesQuery, Summary
from graphlathe_app.store.tables import jobs

# For each mean, how many jobs it is over.
_WEIGHTS = {
    "speedup__geomean": func.count(jobs.c.speedup),
    "queue_seconds__mean": func.count(jobs.c.queue_seconds),
    "run_seconds__mean": func.count(metrics.RUN_SECONDS),
}


def series_and_totals(
    connection: Connection, project_id: str, asked: SeriesQuery
) -> tuple[list[Bucket], Summary]:
    """There must be a matching job. The totals have no latency."""
    weights = (count.label(f"{name}_weight") for name, count in _WEIGHTS.items())
    query = metrics.timeseries(project_id, asked, connection.dialect.name, *weights)
    # Asked for an order, Postgres sorts the jobs and not the few intervals.
    rows = sorted(connection.execute(query.order_by(None)), key=lambda row: row.start)
    labels = (name for name in rows[0]._fields if not name.startswith(("start", "latency_ms")))
    totals = {label: _combined(rows, label) for label in labels}
    return [Bucket(**metrics.nested(row._asdict())) for row in rows], Summary(
        **metrics.nested(totals)
    )


def _combined(rows: Sequence[Record], label: str) -> float | None:
    rows = [row for row in rows if getattr(row, label) is not None]
    if not (values := [getattr(row, label) for row in rows]):
        return None
    if label not in _WEIGHTS:
        return (
            min(values)
            if label.endswith("__min")
            else max(values)
            if label.endswith("__max")
            else sum(values)
        )
    weights = [getattr(row, f"{label}_weight") for row in rows]
    if label.endswith("__geomean"):
        return math.exp(fmean(map(math.log, values), weights))
    return fmean(values, weights)
