"""A project's jobs: submitting, reading and deleting them. See also `transitions`."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from sqlalchemy import (
    Connection,
    Dialect,
    Engine,
    Text,
    TypeDecorator,
    delete,
    func,
    insert,
    select,
    type_coerce,
    update,
)

from graphlathe.display.likeness import chosen
from graphlathe.resources import ACTIVE, Job, JobRequest, Page
from graphlathe_app.errors import Conflict, NotFound, QueueFull
from graphlathe_app.service import Service
from graphlathe_app.store import access, blobs, files, fleet, tables
from graphlathe_app.store.artifacts import checksum
from graphlathe_app.store.database import Record, new_id, now
from graphlathe_app.store.paging import page
from graphlathe_app.store.tables import job_logs, job_tags, jobs


class _Lines(TypeDecorator[list[str]]):
    impl = Text
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Dialect) -> list[str]:
        return sorted(value.split("\n")) if value else []


_own_tags = job_tags.alias()
_joined_tags = select(func.aggregate_strings(_own_tags.c.tag, "\n")).where(
    _own_tags.c.job_id == jobs.c.id
)
TAGS = type_coerce(_joined_tags.scalar_subquery(), _Lines).label("tags")
COLUMNS = (jobs, TAGS)
NO_SUCH_JOB = "This project has no job with that id."


def describe(
    connection: Connection,
    rows: Sequence[Record],
    live: Callable[[Connection], Sequence[Record]] = fleet.live,
) -> list[Job]:
    """Rows of `COLUMNS`, as the API shows them."""
    workers = live(connection) if any(row.status == "queued" for row in rows) else []
    return [_describe(row, workers) for row in rows]


def _describe(row: Record, workers: Sequence[Record]) -> Job:
    fields = dict(zip(row._fields, row, strict=True))
    queued = row.status == "queued"
    result = row.result_blob and {
        "format": row.result_format,
        "size": row.result_size,
        "sha256": checksum(row.result_blob),
    }
    return Job.model_validate(
        fields
        | {
            "waiting_for": fleet.missing(workers, row.device, row.format) if queued else None,
            "error": row.error_code and {"code": row.error_code, "message": row.error_message},
            "result": result,
            "metrics": row.hardware and fields,
        }
    )


def find(connection: Connection, project_id: str, job_id: str) -> Record:
    query = select(*COLUMNS).where(jobs.c.id == job_id, jobs.c.project_id == project_id)
    if row := connection.execute(query).first():
        return row
    raise NotFound(NO_SUCH_JOB)


def get(engine: Engine, project_id: str, job_id: str) -> Job:
    with engine.connect() as connection:
        return describe(connection, [find(connection, project_id, job_id)])[0]


def succeeded(engine: Engine, project_id: str, job_id: str) -> Record:
    """The job's row, or a refusal that says why it has nothing to show."""
    with engine.connect() as connection:
        row = find(connection, project_id, job_id)
    if row.status == "failed":
        raise Conflict(f"The job failed: {row.error_message}")
    if row.status != "succeeded":
        raise Conflict(f"The job is {row.status}, so it has no result or report.")
    return row


def report_json(service: Service, project_id: str, job_id: str) -> bytes:
    row = succeeded(service.engine, project_id, job_id)
    if row.report_blob is None:
        raise NotFound("The job has no report.")
    return service.artifacts.read(row.report_blob)


def log(engine: Engine, project_id: str, job_id: str) -> str:
    with engine.connect() as connection:
        find(connection, project_id, job_id)
        query = select(job_logs.c.text).filter_by(job_id=job_id).order_by(job_logs.c.id)
        return "".join(connection.scalars(query))


def listing(
    engine: Engine,
    project_id: str,
    *,
    tag: str | None = None,
    cursor: str | None = None,
    limit: int = 50,
    **columns: str | None,
) -> Page[Job]:
    """Newest first. Each of `columns` that is not None must match."""
    query = select(*COLUMNS).where(jobs.c.project_id == project_id)
    query = query.where(*(jobs.c[name] == value for name, value in columns.items() if value))
    order = (jobs.c.created_at, jobs.c.id)
    if tag:
        query = query.join_from(job_tags, jobs)
        query = query.where(job_tags.c.project_id == project_id, job_tags.c.tag == tag)
        order = (job_tags.c.created_at, job_tags.c.job_id)
    with engine.connect() as connection:
        rows, following = page(connection, query, order, cursor, limit)
        return Page[Job](items=describe(connection, rows), next=following)


def submit(
    service: Service, project_id: str, request: JobRequest, idempotency_key: str | None = None
) -> Record:
    """Queue a job, or find the one that an earlier request with the same key queued."""
    with service.engine.begin() as connection:
        access.lock_project(connection, project_id)
        if idempotency_key:
            same_key = select(*COLUMNS).filter_by(
                project_id=project_id, idempotency_key=idempotency_key
            )
            if earlier := connection.execute(same_key).first():
                if not _asked_for(earlier, request):
                    raise Conflict("That Idempotency-Key was already used for another request.")
                return earlier
        sources = files.of_job(connection, project_id, request)
        program = sources["program_id"]
        _require_room(connection, project_id, service.settings.max_queued_jobs)

        time, options = now(connection), request.options
        target = options.target or program.info["device"]
        row = {
            **request.model_dump(mode="json", exclude={"tags"}),
            "id": new_id(),
            "project_id": project_id,
            "model_name": request.model_name or PurePosixPath(program.name or "").stem or "model",
            "target": target,
            "format": options.format,
            "precision": options.precision,
            "device": "cuda" if target == "cuda" or options.runs_partitions_on_a_gpu else "cpu",
            "idempotency_key": idempotency_key,
            "status": "queued",
            "stage": "queued",
            "created_at": time,
        }
        job = connection.execute(insert(jobs).values(row).returning(jobs)).one()
        if request.tags:
            shared = insert(job_tags).values(job_id=job.id, project_id=project_id, created_at=time)
            connection.execute(shared, [{"tag": tag} for tag in set(request.tags)])
        used = tables.files.c.id.in_([source.id for source in sources.values()])
        connection.execute(update(tables.files).where(used).values(used_at=time))
        return job


def _asked_for(job: Record, request: JobRequest) -> bool:
    """By meaning and not by text, so that it holds across a release that adds an option."""
    return (
        all(
            getattr(job, name) == getattr(request, name) for name in (*files.JOB_FILES, "use_cache")
        )
        and chosen(job.options) == chosen(request.options.model_dump(mode="json"))
        and set(job.tags) == set(request.tags)
        and request.model_name in (None, job.model_name)
    )


def _require_room(connection: Connection, project_id: str, limit: int) -> None:
    waiting = select(func.count()).where(jobs.c.status == "queued", jobs.c.project_id == project_id)
    if connection.execute(waiting).scalar_one() >= limit:
        raise QueueFull(
            f"This project is at its limit of {limit} queued jobs (GRAPHLATHE_MAX_QUEUED_JOBS)."
        )


def remove(engine: Engine, project_id: str, job_id: str) -> None:
    with engine.begin() as connection:
        row = find(connection, project_id, job_id)
        if row.status in ACTIVE:
            raise Conflict(f"The job is {row.status}. Cancel it first.")
        connection.execute(delete(jobs).where(jobs.c.id == job_id))
        blobs.release(connection, row.report_blob, row.result_blob)
