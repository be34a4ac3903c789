"""Every change of a job's status. Each is one conditional update, so it happens at most once.

    queued -> running -> succeeded | failed        running -> queued        either -> cancelled

A running job holds a lease: a random token with a deadline. The worker's updates all name the
token, so a worker whose job was cancelled or handed to another can change nothing.
"""

import logging
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, Engine, and_, exists, func, insert, or_, select, tuple_, update

from graphlathe.display import likeness
from graphlathe.report import Report
from graphlathe.resources import ACTIVE
from graphlathe_app.errors import Conflict
from graphlathe_app.store.database import Record, new_id, now
from graphlathe_app.store.jobs import find
from graphlathe_app.store.tables import job_logs, job_passes, jobs, projects

log = logging.getLogger(__name__)
_NO_LEASE = {"lease": None, "lease_expires_at": None}


def next_job(engine: Engine, kinds: Collection[tuple[str, str]]) -> str | None:
    """The oldest job of the project with the fewest running, then the longest unserved.

    `kinds` holds the pairs of a device and a format that will do.
    """
    ours = jobs.c.project_id == projects.c.id
    running = select(func.count()).where(jobs.c.status == "running", ours).scalar_subquery()
    with engine.connect() as connection:
        fits = and_(
            jobs.c.status == "queued",
            tuple_(jobs.c.device, jobs.c.format).in_(kinds),
            or_(jobs.c.not_before.is_(None), jobs.c.not_before <= now(connection)),
        )
        oldest = select(jobs.c.id).where(fits, ours).order_by(jobs.c.created_at).limit(1)
        turns = select(oldest.scalar_subquery()).select_from(projects)
        turns = turns.where(exists().where(fits, ours))
        return connection.scalar(
            turns.order_by(
                running, projects.c.served_at.nulls_first(), projects.c.created_at
            ).limit(1)
        )


def claim(engine: Engine, job_id: str, worker_id: str, seconds: float) -> Record | None:
    """Take a lease on the job, unless another worker was quicker."""
    with engine.begin() as connection:
        time = now(connection)
        taken = update(jobs).where(jobs.c.id == job_id, jobs.c.status == "queued")
        taken = taken.values(
            status="running",
            stage="starting",
            attempts=jobs.c.attempts + 1,
            worker_id=worker_id,
            lease=new_id(),
            lease_expires_at=time + timedelta(seconds=seconds),
            started_at=time,
        )
        if job := connection.execute(taken.returning(jobs)).first():
            connection.execute(update(projects).filter_by(id=job.project_id).values(served_at=time))
        return job


def renew(engine: Engine, job: Record, seconds: float, text: str = "", **state: Any) -> bool:
    """Extend the lease, save `stage` and `progress` and add to the log. False if it is lost."""
    with engine.begin() as connection:
        until = now(connection) + timedelta(seconds=seconds)
        return _change(connection, job, text, lease_expires_at=until, **state)


def succeed(engine: Engine, job: Record, report: Report, **outputs: Any) -> bool:
    """Publish the result. `outputs` holds the columns that name its files."""
    with engine.begin() as connection:
        ending = _ending(connection, job, "succeeded") | _metrics(report) | outputs
        if outputs.get("result_blob"):
            ending["retained_since"] = ending["finished_at"]
        if not _change(connection, job, "Succeeded.\n", progress=1, **ending):
            return False
        rows = [
            step.model_dump(include={"name", "seconds", "nodes_before", "nodes_after"})
            | {"position": position, "rolled_back": step.rolled_back is not None}
            | {"rewrites": len(step.rewrites), "refusals": len(step.refusals)}
            for position, step in enumerate(report.passes)
        ]
        if rows:
            connection.execute(insert(job_passes).values(job_id=job.id), rows)
        return True


def fail(engine: Engine, job: Record, code: str, message: str) -> bool:
    with engine.begin() as connection:
        return _fail(connection, job, code, message)


def retry(
    engine: Engine, job: Record, code: str, message: str, max_attempts: int, delay: float = 0
) -> bool:
    """Queue the job again after a fault that may not be its own, unless that was its last try."""
    with engine.begin() as connection:
        return _retry(connection, job, code, message, max_attempts, delay)


def hand_back(engine: Engine, job: Record) -> bool:
    """Queue the job again for a worker that is shutting down. The attempt does not count."""
    with engine.begin() as connection:
        return _requeue(connection, job, "The worker shut down.", attempts=job.attempts - 1)


def expire_leases(engine: Engine, max_attempts: int) -> None:
    with engine.begin() as connection:
        overdue = and_(jobs.c.status == "running", jobs.c.lease_expires_at < now(connection))
        # The lock keeps a late heartbeat from renewing between this read and the update.
        lost = select(jobs).where(overdue).with_for_update(skip_locked=True, key_share=True)
        for job in connection.execute(lost).all():
            message = "The worker stopped answering."
            if _retry(connection, job, "worker_lost", message, max_attempts):
                log.warning("The job's lease ran out", extra={"job_id": job.id})


def cancel(engine: Engine, project_id: str, job_id: str) -> None:
    """Takes effect at once. A worker finds out at its next heartbeat, and ends the subprocess."""
    with engine.begin() as connection:
        find(connection, project_id, job_id)
        active = update(jobs).where(jobs.c.id == job_id, jobs.c.status.in_(ACTIVE))
        ending = {"status": "cancelled", "stage": "cancelled", "finished_at": now(connection)}
        if connection.execute(active.values(**ending, **_NO_LEASE)).rowcount:
            connection.execute(insert(job_logs).values(job_id=job_id, text="Cancelled.\n"))
        elif (status := find(connection, project_id, job_id).status) != "cancelled":
            raise Conflict(f"The job has already {status}.")


def _change(connection: Connection, job: Record, text: str, **values: Any) -> bool:
    held = update(jobs).filter_by(id=job.id, status="running", lease=job.lease)
    if not connection.execute(held.values(values)).rowcount:
        return False
    if text:
        connection.execute(insert(job_logs).values(job_id=job.id, text=storable(text)))
    return True


def _fail(connection: Connection, job: Record, code: str, message: str) -> bool:
    error = {"error_code": storable(code), "error_message": storable(message)}
    return _change(
        connection, job, f"Failed: {message}\n", **_ending(connection, job, "failed"), **error
    )


def _retry(
    connection: Connection,
    job: Record,
    code: str,
    message: str,
    max_attempts: int,
    delay: float = 0,
) -> bool:
    if job.attempts >= max_attempts:
        last = f"{message} That was attempt {job.attempts} of {max_attempts}."
        return _fail(connection, job, code, last)
    return _requeue(connection, job, message, not_before=now(connection) + timedelta(seconds=delay))


def _requeue(connection: Connection, job: Record, reason: str, **values: Any) -> bool:
    values |= {"status": "queued", "stage": "queued", "progress": 0, "started_at": None}
    return _change(connection, job, f"{reason} Queued again.\n", **values, **_NO_LEASE)


def _ending(connection: Connection, job: Record, status: str) -> dict[str, Any]:
    time = now(connection)
    return _NO_LEASE | {
        "status": status,
        "stage": status,
        "finished_at": time,
        "queue_seconds": (job.started_at - job.created_at).total_seconds(),
        "run_seconds": (time - job.started_at).total_seconds(),
    }


def _metrics(report: Report) -> dict[str, Any]:
    sizes = likeness.timed_sizes(report)
    columns: dict[str, Any] = {
        "result_format": report.format,
        "hardware": report.environment.hardware,
        "threads": report.environment.threads,
        "sizes": sizes and storable(sizes),
        "setup": likeness.setup_id(report),
        "max_error": report.verification and report.verification.max_error,
    }
    for side, figures in (("before", report.before), ("after", report.after)):
        columns |= {
            f"transposes_{side}": figures.transposes.count,
            f"transpose_bytes_{side}": figures.transposes.bytes,
            f"nodes_{side}": figures.nodes,
            f"flops_{side}": figures.flops,
            f"size_bytes_{side}": figures.size_bytes,
        }
    if timing := report.timing:
        columns |= {
            "latency_before_ms": timing.before.median_ms,
            "latency_after_ms": timing.after.median_ms,
            "speedup": timing.speedup,
            "speedup_low": timing.interval[0],
            "speedup_high": timing.interval[1],
            "verdict": timing.verdict,
        }
    return columns


def storable(text: str) -> str:
    """Postgres refuses NUL, and no database takes half of a surrogate pair."""
    return text.encode(errors="replace").decode().replace("\0", "?")
