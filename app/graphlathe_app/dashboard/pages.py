"""The dashboard's routes. Pages only read; their scripts make changes through the REST API."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Body, Depends, Request, Response
from fastapi.responses import RedirectResponse
from sqlalchemy import Connection, func, select

from graphlathe.catalog.runtimes import formats
from graphlathe.display.comparison import compare, comparison_tables
from graphlathe.options import Target
from graphlathe.resources import ACTIVE, JobRequest, Label, Status
from graphlathe_app import auth
from graphlathe_app.auth import Caller, CurrentService, Principal
from graphlathe_app.dashboard import trends
from graphlathe_app.dashboard.form import option_fields
from graphlathe_app.dashboard.rendering import PageRoute, link, render
from graphlathe_app.errors import NotFound
from graphlathe_app.service import Service
from graphlathe_app.store import fleet, metrics
from graphlathe_app.store import jobs as job_store
from graphlathe_app.store.metrics_models import (
    Bucket,
    Dimension,
    Filters,
    Grouped,
    HistoryEntry,
    Paged,
    PassEffect,
    PassesQuery,
    SeriesQuery,
    Summary,
)
from graphlathe_app.store.tables import jobs

router = APIRouter(route_class=PageRoute, include_in_schema=False)

_PERIODS = {"1": "Last 24 hours", "7": "Last 7 days", "30": "Last 30 days", "365": "Last year"}
_CHOICES = {"target": get_args(Target), "format": formats(), "status": get_args(Status)}
_ROWS = 50


@dataclass
class Selection:
    """The filter bar's state."""

    given: dict[str, str]  # As in the page's address, for links to other pages.
    filters: dict[str, Any]  # As the metrics queries take it.
    periods = _PERIODS
    choices = _CHOICES


async def _selection(request: Request) -> Selection:
    names = (*Filters.model_fields, "days")
    given = {name: text for name in names if (text := request.query_params.get(name, "").strip())}
    filters = {name: text for name, text in given.items() if name != "days"}
    if given.get("days") in _PERIODS:
        filters["since"] = (datetime.now(UTC) - timedelta(days=int(given["days"]))).isoformat()
    return Selection(given, filters)


Selected = Annotated[Selection, Depends(_selection)]


@router.get("/login")
def login_page() -> Response:
    return render("login.html")


@router.post("/login", status_code=204)
def login(request: Request, key: Annotated[str, Body(embed=True, max_length=1000)]) -> None:
    auth.sign_in(request, key)


@router.post("/logout")
def logout(request: Request) -> Response:
    auth.sign_out(request)
    return RedirectResponse("/login", 303)


def _activity(connection: Connection, project_id: str) -> dict[str, Any]:
    """What is happening now, whatever the filters say."""
    active = select(jobs).where(jobs.c.project_id == project_id, jobs.c.status.in_(ACTIVE))
    return {
        "queue": connection.execute(
            active.order_by(jobs.c.status.desc(), jobs.c.created_at).limit(6)
        ).all(),
        "queue_length": connection.scalar(active.with_only_columns(func.count())),
        "workers": fleet.live(connection),
    }


@router.get("/activity")
def activity(caller: Caller, service: CurrentService) -> Response:
    with metrics.reading(service.engine) as connection:
        return render("activity.html", **_activity(connection, caller.project_id))


@router.get("/")
def overview(request: Request, caller: Caller, service: CurrentService, at: Selected) -> Response:
    project, totals = caller.project_id, Grouped(**at.filters)
    with metrics.reading(service.engine) as connection:
        context = {"user": caller, "at": at, **_activity(connection, project)}
        if not (first := metrics.first_submitted(connection, project, totals)):
            return render("overview.html", summary=None, address=request.base_url, **context)
        interval = trends.fitting_interval((datetime.now(UTC) - first).total_seconds())
        series = SeriesQuery(**at.filters, interval=interval, limit=1000)
        query = metrics.timeseries(project, series, connection.dialect.name)
        buckets = metrics.page(connection, query, Bucket, series).items
        [summary] = metrics.page(
            connection, metrics.summary(project, totals), Summary, totals
        ).items
        newest = PassesQuery(**at.filters)
        passes = metrics.page(connection, metrics.passes(project, newest), PassEffect, newest).items
        recent = metrics.history_page(connection, project, Paged(**at.filters, limit=8)).items
    return render(
        "overview.html",
        summary=summary,
        interval=interval,
        speedups=trends.speedups(buckets),
        transposes=trends.transposes_per_job(buckets),
        passes=passes,
        latest=newest.latest,
        recent=recent,
        **context,
    )


@router.get("/jobs")
def job_list(caller: Caller, service: CurrentService, at: Selected, cursor: str = "") -> Response:
    asked = Paged(**at.filters, limit=_ROWS, cursor=cursor)
    with metrics.reading(service.engine) as connection:
        page = metrics.history_page(connection, caller.project_id, asked)
    return render("jobs.html", user=caller, at=at, page=page, cursor=cursor)


@router.get("/history")
def history(caller: Caller, service: CurrentService, at: Selected, cursor: str = "") -> Response:
    asked = Paged(**at.filters, limit=_ROWS, cursor=cursor)
    if not asked.model:
        return RedirectResponse(link("/models", at.given), 303)
    with metrics.reading(service.engine) as connection:
        page = metrics.history_page(connection, caller.project_id, asked)
    setups = trends.by_setup(page.items)
    return render("history.html", user=caller, at=at, page=page, cursor=cursor, setups=setups)


@router.get("/models")
def models(
    caller: Caller, service: CurrentService, at: Selected, by: Dimension = "model", cursor: str = ""
) -> Response:
    asked = Grouped(**at.filters, group_by=[by], limit=_ROWS, cursor=cursor)
    with metrics.reading(service.engine) as connection:
        page = metrics.page(connection, metrics.summary(caller.project_id, asked), Summary, asked)
    context = {"by": by, "dimensions": get_args(Dimension), "page": page, "cursor": cursor}
    return render("models.html", user=caller, at=at, **context)


@router.get("/new")
def upload(caller: Caller, service: CurrentService) -> Response:
    largest = int(service.settings.max_upload_size)
    return render("upload.html", user=caller, fields=option_fields(), largest=largest)


def _entry(service: Service, caller: Principal, job_id: str) -> HistoryEntry:
    with metrics.reading(service.engine) as connection:
        if found := metrics.entries(connection, caller.project_id, [job_id]):
            return found[0]
    raise NotFound(job_store.NO_SUCH_JOB)


@router.get("/jobs/{job_id}")
def job_page(caller: Caller, service: CurrentService, job_id: str) -> Response:
    job = job_store.get(service.engine, caller.project_id, job_id)
    return render(
        "job.html",
        user=caller,
        job=job,
        entry=_entry(service, caller, job.id),
        again=job.model_dump(include=set(JobRequest.model_fields)) | {"use_cache": False},
        report=metrics.report(service, caller.project_id, job.id) if job.metrics else None,
        log=job_store.log(service.engine, caller.project_id, job.id),
    )


@router.get("/compare")
def side_by_side(caller: Caller, service: CurrentService, first: Label, second: Label) -> Response:
    entries = [_entry(service, caller, job_id) for job_id in (first, second)]
    reports = [metrics.report(service, caller.project_id, entry.id) for entry in entries]
    compared = comparison_tables(compare(*reports))
    return render("compare.html", user=caller, entries=entries, reports=reports, compared=compared)
