"""Submitting jobs, following them and fetching what they made."""

import logging
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse
from sqlalchemy import and_, bindparam
from sqlalchemy.exc import OperationalError
from starlette.concurrency import run_in_threadpool

from graphlathe.report import Report
from graphlathe.resources import Job, JobRequest, Label, Page, Status, Worker, result_name
from graphlathe_app import downloads
from graphlathe_app.auth import KEY_QUERY, Caller, Credential, CurrentService, admit
from graphlathe_app.error_responses import documented
from graphlathe_app.errors import Conflict, Expired, NotFound, TooLarge
from graphlathe_app.routes.parameters import Cursor, Limit
from graphlathe_app.store import fleet, jobs, tables, transitions

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["jobs"])

# Polling is most of the traffic, so one statement checks the key and reads the job.
_POLL = KEY_QUERY.add_columns(*jobs.COLUMNS).outerjoin_from(
    tables.projects,
    tables.jobs,
    and_(tables.jobs.c.id == bindparam("job"), tables.jobs.c.project_id == tables.projects.c.id),
)


@router.get("/jobs/{job_id}", response_model=Job)
async def get_job(
    job_id: str,
    request: Request,
    credential: Credential,
    wait: Annotated[
        float, Query(ge=0, le=3600, description="Seconds to wait for the job to finish.")
    ] = 0,
) -> Response:
    def read() -> Job:
        try:
            return read_once()
        except OperationalError:  # After a restart of the database, pooled connections are dead.
            return read_once()

    def read_once() -> Job:
        with request.app.state.reader.connect() as connection:
            row = connection.execute(_POLL, {**credential, "job": job_id}).first()
            admit(request, row)
            if row.id is None:
                raise NotFound(jobs.NO_SUCH_JOB)
            return jobs.describe(connection, [row], request.app.state.fleet)[0]

    job = await run_in_threadpool(read)
    if wait and not job.finished:
        await request.app.state.waiters.until_finished(job_id, wait, request)
        job = await run_in_threadpool(read)
    return Response(job.model_dump_json(), media_type="application/json")


@router.post("/jobs", status_code=202, responses=documented(Conflict, TooLarge))
def submit_job(
    body: JobRequest,
    request: Request,
    caller: Caller,
    service: CurrentService,
    afterwards: BackgroundTasks,
    idempotency_key: Annotated[
        Label | None, Header(description="Sending the request again then gives the same job.")
    ] = None,
) -> Job:
    job = jobs.submit(service, caller.project_id, body, idempotency_key)
    log.info("Queued", extra={"job_id": job.id, "project": caller.project_name})
    afterwards.add_task(request.app.state.announce, job)
    return jobs.get(service.engine, caller.project_id, job.id)


@router.get("/jobs")
def list_jobs(
    caller: Caller,
    service: CurrentService,
    status: Status | None = None,
    model_name: Label | None = None,
    tag: Label | None = None,
    program_id: Label | None = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[Job]:
    return jobs.listing(
        service.engine,
        caller.project_id,
        status=status,
        model_name=model_name,
        tag=tag,
        program_id=program_id,
        cursor=cursor,
        limit=limit,
    )


@router.get(
    "/jobs/{job_id}/result",
    response_class=Response,
    responses=downloads.RESPONSES | documented(Conflict, Expired),
)
def get_result(job_id: str, request: Request, caller: Caller, service: CurrentService) -> Response:
    """The optimized file or, for a format that is a bundle, its zip."""
    job = jobs.succeeded(service.engine, caller.project_id, job_id)
    if job.options.get("dry_run"):
        raise Conflict("A dry run has a report, but no result.")
    if job.result_blob is None:
        raise Expired("The result is past the retention period. Run the job again.")
    name = result_name(job.model_name, job.result_format)
    return downloads.send(request, service.artifacts, job.result_blob, job.result_size, name)


@router.get("/jobs/{job_id}/report", response_model=Report, responses=documented(Conflict))
def get_report(job_id: str, caller: Caller, service: CurrentService) -> Response:
    report = jobs.report_json(service, caller.project_id, job_id)
    return Response(report, media_type="application/json")


@router.get(
    "/jobs/{job_id}/log",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
def get_log(job_id: str, caller: Caller, service: CurrentService) -> Response:
    """What the job has logged so far, over all its attempts."""
    return PlainTextResponse(jobs.log(service.engine, caller.project_id, job_id))


@router.post("/jobs/{job_id}/cancel", responses=documented(Conflict))
def cancel_job(job_id: str, caller: Caller, service: CurrentService) -> Job:
    transitions.cancel(service.engine, caller.project_id, job_id)
    log.info("Cancelled", extra={"job_id": job_id})
    return jobs.get(service.engine, caller.project_id, job_id)


@router.delete("/jobs/{job_id}", status_code=204, responses=documented(Conflict))
def delete_job(job_id: str, caller: Caller, service: CurrentService) -> None:
    """Remove a finished job, with its result, report, log and metrics."""
    jobs.remove(service.engine, caller.project_id, job_id)
    log.info("Deleted", extra={"job_id": job_id})


@router.get("/workers", tags=["workers"])
def list_workers(caller: Caller, service: CurrentService) -> list[Worker]:
    """The live workers and their devices."""
    return fleet.listing(service.engine, caller.project_id)
