"""Uploaded programs and inputs."""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection, Engine, delete, insert, or_, select

from graphlathe.resources import ACTIVE, Page, StoredFile
from graphlathe_app.errors import Conflict, NotFound
from graphlathe_app.service import Service
from graphlathe_app.store import blobs
from graphlathe_app.store.access import lock_project
from graphlathe_app.store.artifacts import checksum
from graphlathe_app.store.database import Record, now
from graphlathe_app.store.paging import page
from graphlathe_app.store.tables import files, jobs

Kind = Literal["program", "inputs"]
# The columns by which a job names its files, and the kind of each.
JOB_FILES: dict[str, Kind] = {
    "program_id": "program",
    "inputs_id": "inputs",
    "calibration_id": "inputs",
}


def describe(row: Record) -> StoredFile:
    return StoredFile.model_validate({**row._asdict(), "sha256": checksum(row.blob)})


def find(connection: Connection, project_id: str, kind: Kind, file_id: str) -> Record:
    query = select(files).filter_by(id=file_id, project_id=project_id, kind=kind)
    if row := connection.execute(query).first():
        return row
    raise NotFound(f"This project has no {kind} file with that id.")


def of_job(connection: Connection, project_id: str, job: object) -> dict[str, Record]:
    """The files that a job or a request for one names, by its column."""
    return {
        column: find(connection, project_id, kind, file_id)
        for column, kind in JOB_FILES.items()
        if (file_id := getattr(job, column))
    }


def get(engine: Engine, project_id: str, kind: Kind, file_id: str) -> Record:
    with engine.connect() as connection:
        return find(connection, project_id, kind, file_id)


def add(service: Service, project_id: str, source: Path, sha256: str, **row: Any) -> StoredFile:
    """Store a checked file. `row` holds its id, kind, name and info."""
    with (
        blobs.stored(service, project_id, source, sha256) as blob,
        service.engine.begin() as connection,
    ):
        time = now(connection)
        row |= {"project_id": project_id, "blob": blob, "size": source.stat().st_size}
        added = insert(files).values(**row, created_at=time, used_at=time).returning(files)
        return describe(connection.execute(added).one())


def listing(
    engine: Engine, project_id: str, kind: Kind, cursor: str | None = None, limit: int = 50
) -> Page[StoredFile]:
    query = select(files).filter_by(project_id=project_id, kind=kind)
    with engine.connect() as connection:
        rows, following = page(connection, query, (files.c.created_at, files.c.id), cursor, limit)
    return Page[StoredFile](items=[describe(row) for row in rows], next=following)


def remove(
    engine: Engine, project_id: str, kind: Kind, file_id: str, unused_since: datetime | None = None
) -> None:
    with engine.begin() as connection:
        lock_project(connection, project_id)
        row = find(connection, project_id, kind, file_id)
        users = select(jobs.c.id).where(
            jobs.c.status.in_(ACTIVE),
            jobs.c.project_id == project_id,
            or_(*(jobs.c[column] == file_id for column in JOB_FILES)),
        )
        if job_id := connection.scalar(users.limit(1)):
            raise Conflict(f"Job {job_id} still needs this file. Wait for it or cancel it.")
        if unused_since is None or row.used_at < unused_since:
            connection.execute(delete(files).where(files.c.id == file_id))
            blobs.release(connection, row.blob)
