"""Recovers lost jobs and frees storage. Every process runs it, and any number may at once."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import delete, select, update
from sqlalchemy.exc import OperationalError

from graphlathe_app.errors import Conflict, NotFound, Refusal
from graphlathe_app.service import Service
from graphlathe_app.store import blobs, files, tables, transitions
from graphlathe_app.store.database import now
from graphlathe_app.store.tables import jobs, workers

log = logging.getLogger(__name__)


def sweep(service: Service) -> None:
    transitions.expire_leases(service.engine, service.settings.max_attempts)
    with service.engine.begin() as connection:
        connection.execute(delete(workers).where(workers.c.expires_at < now(connection)))
    if days := service.settings.retention_days:
        _apply_retention(service, timedelta(days=days))
    blobs.collect(service)


def _apply_retention(service: Service, period: timedelta) -> None:
    """Drop old results and uploads. Jobs keep their metrics, report and log."""
    with service.engine.begin() as connection:
        cutoff = now(connection) - period
        old = select(jobs.c.id, jobs.c.result_blob).where(jobs.c.retained_since < cutoff)
        for job in connection.execute(old.order_by(jobs.c.retained_since).limit(1000)).all():
            emptied = update(jobs).values(result_blob=None, retained_since=None)
            connection.execute(emptied.where(jobs.c.id == job.id))
            blobs.release(connection, job.result_blob)
        columns = tables.files.c
        stale = select(columns.project_id, columns.kind, columns.id).where(columns.used_at < cutoff)
        unused = connection.execute(stale).all()
    for file in unused:
        with suppress(Conflict, NotFound):
            files.remove(service.engine, file.project_id, file.kind, file.id, cutoff)


def repeat(chore: Callable[[], object], seconds: float, stop: threading.Event) -> threading.Thread:
    """Do `chore` every so often on a thread, through any failure, until `stop` is set."""

    def loop() -> None:
        while not stop.wait(seconds):
            try:
                chore()
            except (OperationalError, Refusal) as error:
                log.warning("Will try again: %s", getattr(error, "orig", error))
            except Exception:
                log.exception("A periodic task failed")

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread
