"""Keeps each stored object for exactly as long as something refers to it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from sqlalchemy import Connection, delete, exists, insert, or_, select, update
from sqlalchemy.exc import IntegrityError, OperationalError

from graphlathe_app.service import Service
from graphlathe_app.store import access, quota
from graphlathe_app.store.database import allow_waiting, new_id, now, upsert
from graphlathe_app.store.tables import blob_pins, blobs, files, jobs

_REFERENCES = (blob_pins.c.blob, files.c.blob, jobs.c.report_blob, jobs.c.result_blob)


@contextmanager
def stored(service: Service, project_id: str, source: Path, sha256: str) -> Iterator[str]:
    """Store a file and yield its key. It stays only if the block makes a row refer to it.

    Projects share no objects, so none can learn from timing what another has stored.
    """
    key, pin, size = f"{project_id}/{sha256}", new_id(), source.stat().st_size
    with service.engine.begin() as connection:
        if not connection.scalar(select(exists().where(blobs.c.key == key))):
            access.lock_project(connection, project_id)
            used, allowed = quota.standing(connection, service.settings, project_id)
            quota.require(used + size, allowed)
        row = {"key": key, "project_id": project_id, "size": size, "released": False}
        upsert(connection, blobs, row, {"size": size, "released": False})
        connection.execute(insert(blob_pins).values(id=pin, blob=key, created_at=now(connection)))
    try:
        service.artifacts.put(key, source)
        yield key
    finally:
        # If the database is away, `collect` drops the pin in time.
        with suppress(OperationalError), service.engine.begin() as connection:
            connection.execute(delete(blob_pins).where(blob_pins.c.id == pin))
            release(connection, key)


def release(connection: Connection, *keys: str | None) -> None:
    """Call this in the transaction that drops a reference."""
    connection.execute(update(blobs).where(blobs.c.key.in_(keys)).values(released=True))


def collect(service: Service) -> None:
    """Delete released objects that nothing refers to."""
    with service.engine.begin() as connection:
        abandoned = blob_pins.c.created_at < now(connection) - timedelta(days=1)
        dropped = connection.scalars(delete(blob_pins).where(abandoned).returning(blob_pins.c.blob))
        release(connection, *dropped)
        candidates = connection.scalars(select(blobs.c.key).where(blobs.c.released).limit(1000))
        keys = candidates.all()
    for key in keys:
        # The row stays locked until the object is gone, so a writer of the same content waits.
        # A reference that arrives in between is caught by its foreign key.
        with suppress(IntegrityError), service.engine.begin() as connection:
            allow_waiting(connection, idle=600)
            unclaimed = select(blobs.c.key).filter_by(key=key).with_for_update(skip_locked=True)
            if not connection.scalar(unclaimed):
                continue
            connection.execute(update(blobs).where(blobs.c.key == key).values(released=False))
            used = or_(*(exists().where(column == key) for column in _REFERENCES))
            if connection.execute(delete(blobs).where(blobs.c.key == key, ~used)).rowcount:
                service.artifacts.delete(key)
