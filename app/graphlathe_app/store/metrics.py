"""Aggregates over a project's jobs, in SQL that Postgres and SQLite both run.

A label such as `jobs__total` becomes `{"jobs": {"total": ...}}` in JSON and `jobs_total` in CSV.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain
from typing import Any, get_args

from pydantic import BaseModel
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Double,
    Engine,
    Select,
    TypeDecorator,
    case,
    cast,
    exists,
    func,
    literal_column,
    select,
    tuple_,
    type_coerce,
)

from graphlathe.report import Report
from graphlathe.resources import Page, Status
from graphlathe_app.errors import InvalidRequest
from graphlathe_app.service import Service
from graphlathe_app.store import paging
from graphlathe_app.store.jobs import TAGS, report_json
from graphlathe_app.store.metrics_models import (
    Filters,
    Grouped,
    HistoryEntry,
    Interval,
    Paged,
    PassesQuery,
    Previous,
    SeriesQuery,
)
from graphlathe_app.store.tables import job_passes, job_tags, jobs

Query = Select[*tuple[Any, ...]]

INTERVAL_SECONDS: dict[Interval, int] = {
    "minute": 60,
    "hour": 3600,
    "day": 86400,
    "week": 7 * 86400,
}
_FIRST_MONDAY = 4 * 86400

_POSTGRES_SETTINGS = {
    "work_mem": "64MB",  # Joins and sorts of 100,000 jobs stay in memory.
    "random_page_cost": "1.1",  # The newest jobs' passes are read by index, not by a full scan.
    "jit": "off",  # Compiling these queries costs more than it saves.
}

# Answering from the result cache says nothing of how long a job runs.
RUN_SECONDS = case((jobs.c.cached_from.is_(None), jobs.c.run_seconds))
_group_tags = job_tags.alias("group_tags")
_COLUMNS = {
    "model": jobs.c.model_name,
    "target": jobs.c.target,
    "format": jobs.c.format,
    **{
        name: jobs.c[name]
        for name in ("precision", "hardware", "threads", "sizes", "setup", "status")
    },
}


class _EpochSeconds(TypeDecorator[datetime]):
    impl = BigInteger
    cache_ok = True

    def process_result_value(self, value: Any, dialect: Any) -> datetime:
        return datetime.fromtimestamp(value, UTC)


@contextmanager
def reading(engine: Engine) -> Iterator[Connection]:
    with engine.connect() as connection:
        if connection.dialect.name == "postgresql":
            for name, value in _POSTGRES_SETTINGS.items():
                connection.exec_driver_sql(f"SET LOCAL {name} = '{value}'")
        yield connection


def _order(filters: Filters) -> tuple[Column[Any], Column[Any]]:
    """The time and id to sort by, from the table whose index holds the matching jobs in order."""
    if filters.tag:
        return job_tags.c.created_at, job_tags.c.job_id
    return jobs.c.created_at, jobs.c.id


def _matching(project_id: str, filters: Filters, *columns: Any) -> Query:
    query = select(*columns).select_from(jobs).where(jobs.c.project_id == project_id)
    if filters.tag:
        query = query.join(job_tags, job_tags.c.job_id == jobs.c.id)
        query = query.where(job_tags.c.project_id == project_id, job_tags.c.tag == filters.tag)
    for name, column in _COLUMNS.items():
        if (wanted := getattr(filters, name)) is not None:
            query = query.where(column == wanted)
    created_at, _ = _order(filters)
    if filters.since:
        query = query.where(created_at >= filters.since)
    if filters.until:
        query = query.where(created_at < filters.until)
    return query


def _grouped(query: Query, asked: Grouped, *more_keys: ColumnElement[Any]) -> Query:
    """`query` with its keys in front, grouped and sorted by them."""
    columns = _COLUMNS | {"tag": _group_tags.c.tag}
    keys = [*(columns[name].label(f"group__{name}") for name in asked.group_by), *more_keys]
    if "tag" in asked.group_by:
        query = query.outerjoin(_group_tags, _group_tags.c.job_id == jobs.c.id)
    query = query.with_only_columns(*keys, *query.selected_columns).group_by(*keys)
    return query.order_by(*(key.nulls_last() for key in keys))


def _geomean(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return func.exp(func.avg(func.ln(func.nullif(column, 0))), type_=Double)


def _total(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return cast(func.coalesce(func.sum(column), 0), BigInteger)


def _aggregates(asked: Grouped) -> list[ColumnElement[Any]]:
    job = jobs.c
    found: dict[str, ColumnElement[Any]] = {
        "jobs__total": func.count(),
        **{f"jobs__{name}": func.count().filter(job.status == name) for name in get_args(Status)},
        "speedup__geomean": _geomean(job.speedup),
        "speedup__min": func.min(job.speedup),
        "speedup__max": func.max(job.speedup),
        "transposes__before": _total(job.transposes_before),
        "transposes__after": _total(job.transposes_after),
        "transposes__bytes_before": _total(job.transpose_bytes_before),
        "transposes__bytes_after": _total(job.transpose_bytes_after),
    }
    for name, seconds in (("queue_seconds", job.queue_seconds), ("run_seconds", RUN_SECONDS)):
        found |= {f"{name}__mean": func.avg(seconds), f"{name}__max": func.max(seconds)}
    if asked.hardware or asked.setup or {"hardware", "setup"} & {*asked.group_by}:
        # A timed job whose setup is not known is like no other.
        setup = case((job.latency_after_ms.is_not(None), func.coalesce(job.setup, job.id)))
        alike = func.min(setup) == func.max(setup)
        for side in ("before", "after"):
            found[f"latency_ms__{side}"] = case((alike, _geomean(job[f"latency_{side}_ms"])))
    found["cached"] = func.count(job.cached_from)
    return [value.label(name) for name, value in found.items()]


def summary(project_id: str, asked: Grouped) -> Query:
    return _grouped(_matching(project_id, asked, *_aggregates(asked)), asked)


def timeseries(project_id: str, asked: SeriesQuery, dialect: str, *more: Any) -> Query:
    epoch: ColumnElement[Any]
    if dialect == "sqlite":
        epoch = cast(func.strftime(literal_column("'%s'"), jobs.c.created_at), Double)
    else:
        epoch = func.date_part(literal_column("'epoch'"), jobs.c.created_at, type_=Double)
    step = literal_column(str(INTERVAL_SECONDS[asked.interval]), Double)
    origin = literal_column(str(_FIRST_MONDAY), Double)
    start = func.floor((epoch - origin) / step, type_=Double) * step + origin
    key = type_coerce(start, _EpochSeconds).label("start")
    query = _grouped(_matching(project_id, asked, *_aggregates(asked), *more), asked, key)
    # Postgres cannot tell how few the intervals are, and would sort the jobs instead of them.
    buckets = query.order_by(None).offset(0).subquery()
    keys = list(buckets.c)[: len(asked.group_by) + 1]
    return select(buckets).order_by(*(key.nulls_last() for key in keys))


def passes(project_id: str, asked: PassesQuery) -> Query:
    newest = (
        _matching(project_id, asked, jobs.c.id)
        .where(jobs.c.status == "succeeded")
        .order_by(*(column.desc() for column in _order(asked)))
        .limit(asked.latest)
        .subquery()
    )
    run = job_passes.c
    kept = ~run.rolled_back
    changed = (run.rewrites > 0) | (run.nodes_before != run.nodes_after)
    query = select(
        func.count(run.job_id.distinct()).label("jobs"),
        func.count(run.job_id.distinct()).filter(kept, changed).label("jobs_changed"),
        _total(case((kept, run.rewrites))).label("rewrites"),
        _total(run.refusals).label("refusals"),
        _total(case((kept, run.nodes_before - run.nodes_after))).label("nodes_removed"),
        func.count().filter(run.rolled_back).label("rollbacks"),
        func.sum(run.seconds).label("seconds"),
    ).select_from(newest.join(job_passes, run.job_id == newest.c.id))
    if asked.group_by:
        query = query.join(jobs, jobs.c.id == newest.c.id)
    return _grouped(query, asked, run.name.label("name"))


def _previous_id(tag: str | None) -> ColumnElement[Any]:
    """For each job, the model's last like result before it."""
    earlier, tagged = jobs.alias("earlier"), job_tags.alias("earlier_tags")
    query = (
        select(earlier.c.id)
        .where(*(earlier.c[name] == jobs.c[name] for name in ("project_id", "model_name", "setup")))
        .where(tuple_(earlier.c.created_at, earlier.c.id) < tuple_(jobs.c.created_at, jobs.c.id))
        .order_by(earlier.c.created_at.desc(), earlier.c.id.desc())
    )
    if tag:
        query = query.where(exists().where(tagged.c.job_id == earlier.c.id, tagged.c.tag == tag))
    return query.limit(1).correlate(jobs).scalar_subquery()


def history(project_id: str, filters: Filters) -> Query:
    previous = jobs.alias("previous")
    composed: dict[str, list[ColumnElement[Any]]] = {
        "model": [jobs.c.model_name.label("model")],
        "tags": [TAGS],
        "previous": [previous.c[name].label(f"previous__{name}") for name in Previous.model_fields],
    }
    columns = (composed.get(name) or [jobs.c[name]] for name in HistoryEntry.model_fields)
    query = _matching(project_id, filters, *chain.from_iterable(columns))
    query = query.outerjoin(previous, previous.c.id == _previous_id(filters.tag))
    return query.order_by(jobs.c.created_at.desc(), jobs.c.id.desc())


def nested(row: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for label, value in row.items():
        outer, _, inner = label.rpartition("__")
        (found.setdefault(outer, {}) if outer else found)[inner] = value
    return found


def _bad_cursor() -> InvalidRequest:
    return InvalidRequest("cursor: give the `next` of an earlier page of the same query")


def page[Item: BaseModel](
    connection: Connection, query: Query, kind: type[Item], asked: Paged
) -> Page[Item]:
    """One page of an aggregate. Its cursor counts the groups already given."""
    if not re.fullmatch("[0-9]{1,9}", cursor := asked.cursor or "0"):
        raise _bad_cursor()
    rows = connection.execute(query.offset(int(cursor)).limit(asked.limit + 1)).all()
    following = str(int(cursor) + asked.limit) if len(rows) > asked.limit else None
    return Page(
        items=[kind(**nested(row._asdict())) for row in rows[: asked.limit]], next=following
    )


def entries(
    connection: Connection, project_id: str, ids: list[str], tag: str | None = None
) -> list[HistoryEntry]:
    rows = connection.execute(history(project_id, Filters(tag=tag)).where(jobs.c.id.in_(ids)))
    return [HistoryEntry(**nested(row._asdict())) for row in rows]


def history_page(connection: Connection, project_id: str, asked: Paged) -> Page[HistoryEntry]:
    if asked.cursor and not re.fullmatch(paging.CURSOR_PATTERN, asked.cursor):
        raise _bad_cursor()
    places = _matching(project_id, asked, jobs.c.id, jobs.c.created_at)
    rows, following = paging.page(connection, places, _order(asked), asked.cursor, asked.limit)
    items = entries(connection, project_id, [row.id for row in rows], asked.tag)
    return Page(items=items, next=following)


def report(service: Service, project_id: str, job_id: str) -> Report:
    return Report.model_validate_json(report_json(service, project_id, job_id))


def options_of(connection: Connection, project_id: str, ids: list[str]) -> dict[str, Any]:
    query = _matching(project_id, Filters(), jobs.c.id, jobs.c.options).where(jobs.c.id.in_(ids))
    return {row.id: row.options for row in connection.execute(query)}


def first_submitted(connection: Connection, project_id: str, filters: Filters) -> datetime | None:
    created_at, _ = _order(filters)
    oldest = _matching(project_id, filters, created_at).order_by(created_at).limit(1)
    return connection.scalar(oldest)


def known(connection: Connection, project_id: str, name: str, most: int = 500) -> list[str]:
    """The project's models, tags or hardware, in order. Each costs one step in an index."""
    column = job_tags.c.tag if name == "tag" else _COLUMNS[name]
    least = select(column).where(column.table.c.project_id == project_id).order_by(column).limit(1)
    first = least.where(column.is_not(None)).scalar_subquery()
    found = select(first.label("value")).cte(recursive=True)
    following = least.where(column > found.c.value).correlate(found).scalar_subquery()
    found = found.union_all(select(following).where(found.c.value.is_not(None)))
    return list(filter(None, connection.scalars(select(found.c.value).limit(most))))
