"""The dashboard's routes. Pages only read; their scripts make changes through the REST API."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, get_args

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import PlainTextResponse

from graphlathe.display.comparison import compare, comparison_tables
from graphlathe.resources import JobRequest, Label
from graphlathe_app import auth
from graphlathe_app.auth import Caller, CurrentService, Principal
from graphlathe_app.dashboard import form, trends
from graphlathe_app.dashboard.rendering import PageRoute, redirect, render
from graphlathe_app.dashboard.selection import Selected
from graphlathe_app.errors import NotFound
from graphlathe_app.service import Service
from graphlathe_app.store import activity, files, metrics
from graphlathe_app.store import jobs as job_store
from graphlathe_app.store.database import Record
from graphlathe_app.store.metrics_models import (
    Dimension,
    Grouped,
    HistoryEntry,
    Paged,
    PassEffect,
    PassesQuery,
    SeriesQuery,
    Summary,
)
from graphlathe_app.store.overview import series_and_totals

router = APIRouter(route_class=PageRoute, include_in_schema=False)

_ROWS = 50


@router.get("/login")
def login_page(request: Request) -> Response:
    return render(request, "login.html")


@router.post("/login", status_code=204)
def login(
    request: Request, response: Response, key: Annotated[str, Body(embed=True, max_length=1000)]
) -> None:
    auth.sign_in(request, response, key)


@router.post("/logout")
def logout(request: Request) -> Response:
    response = redirect(request, "/login")
    auth.sign_out(request, response)
    return response


@router.get("/state")
def state(caller: Caller, service: CurrentService) -> Response:
    with service.engine.connect() as connection:
        found = activity.state(connection, caller.project_id)
    return PlainTextResponse(found, headers={"Cache-Control": "no-store"})


@router.get("/activity")
def queue_and_workers(request: Request, caller: Caller, service: CurrentService) -> Response:
    with metrics.reading(service.engine) as connection:
        return render(request, "activity.html", **activity.present(connection, caller.project_id))


@router.get("/")
def overview(request: Request, caller: Caller, service: CurrentService, at: Selected) -> Response:
    project, totals = caller.project_id, Grouped(**at.filters)
    with metrics.reading(service.engine) as connection:
        context = {"user": caller, "at": at, **activity.present(connection, project)}
        if not (first := metrics.first_submitted(connection, project, totals)):
            address = f"{request.url.scheme}://{request.url.netloc}{request.app.root_path}"
            return render(request, "overview.html", summary=None, address=address, **context)
        interval = trends.fitting_interval((datetime.now(UTC) - first).total_seconds())
        series = SeriesQuery(**at.filters, interval=interval)
        buckets, summary = series_and_totals(connection, project, series)
        newest = PassesQuery(**at.filters)
        passes = metrics.page(connection, metrics.passes(project, newest), PassEffect, newest).items
        recent = metrics.history_page(connection, project, Paged(**at.filters, limit=8)).items
    return render(
        request,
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
def job_list(
    request: Request, caller: Caller, service: CurrentService, at: Selected, cursor: str = ""
) -> Response:
    asked = Paged(**at.filters, limit=_ROWS, cursor=cursor)
    with metrics.reading(service.engine) as connection:
        page = metrics.history_page(connection, caller.project_id, asked)
    return render(request, "jobs.html", user=caller, at=at, page=page, cursor=cursor)


@router.get("/history")
def history(
    request: Request, caller: Caller, service: CurrentService, at: Selected, cursor: str = ""
) -> Response:
    asked = Paged(**at.filters, limit=_ROWS, cursor=cursor)
    if not asked.model:
        return redirect(request, "/models", at.given)
    with metrics.reading(service.engine) as connection:
        page = metrics.history_page(connection, caller.project_id, asked)
        options = metrics.options_of(connection, caller.project_id, [job.id for job in page.items])
    context = {"setups": trends.by_setup(page.items, request.app.root_path), "options": options}
    return render(request, "history.html", user=caller, at=at, page=page, cursor=cursor, **context)


@router.get("/models")
def models(
    request: Request,
    caller: Caller,
    service: CurrentService,
    at: Selected,
    by: Dimension = "model",
    cursor: str = "",
) -> Response:
    asked = Grouped(**at.filters, group_by=[by], limit=_ROWS, cursor=cursor)
    with metrics.reading(service.engine) as connection:
        page = metrics.page(connection, metrics.summary(caller.project_id, asked), Summary, asked)
    dimensions = [name for name in get_args(Dimension) if name != "setup"]
    context = {"by": by, "dimensions": dimensions, "page": page, "cursor": cursor}
    return render(request, "models.html", user=caller, at=at, **context)


@router.get("/new")
def upload(
    request: Request, caller: Caller, service: CurrentService, like: Label | None = None
) -> Response:
    """With `like`, the form starts from that job's request, and from those files that are left."""
    job = job_store.get(service.engine, caller.project_id, like) if like else None
    kept: dict[str, Record | None] = {}
    for column, kind in files.JOB_FILES.items():
        if file_id := getattr(job, column, None):
            kept[column] = None
            with suppress(NotFound):
                kept[column] = files.get(service.engine, caller.project_id, kind, file_id)
    return render(
        request,
        "upload.html",
        user=caller,
        fields=form.option_fields(),
        typed=form.typed,
        largest=int(service.settings.max_upload_size),
        job=job,
        kept=kept,
    )


def _entry(
    service: Service, caller: Principal, job_id: str, tag: str | None = None
) -> HistoryEntry:
    with metrics.reading(service.engine) as connection:
        if found := metrics.entries(connection, caller.project_id, [job_id], tag):
            return found[0]
    raise NotFound(job_store.NO_SUCH_JOB)


@router.get("/jobs/{job_id}")
def job_page(
    request: Request, caller: Caller, service: CurrentService, job_id: str, tag: str | None = None
) -> Response:
    """`tag` is the filter of the list that led here, so that both show one previous result."""
    job = job_store.get(service.engine, caller.project_id, job_id)
    tag = tag if tag in job.tags else None
    return render(
        request,
        "job.html",
        user=caller,
        job=job,
        entry=_entry(service, caller, job.id, tag),
        tag=tag,
        again=job.model_dump(include=set(JobRequest.model_fields)) | {"use_cache": False},
        report=metrics.report(service, caller.project_id, job.id) if job.metrics else None,
        log=job_store.log(service.engine, caller.project_id, job.id),
    )


@router.get("/compare")
def side_by_side(
    request: Request, caller: Caller, service: CurrentService, first: Label, second: Label
) -> Response:
    entries = [_entry(service, caller, job_id) for job_id in (first, second)]
    reports = [metrics.report(service, caller.project_id, entry.id) for entry in entries]
    compared = comparison_tables(compare(*reports))
    context = {"entries": entries, "reports": reports, "compared": compared}
    return render(request, "compare.html", user=caller, **context)
