"""The workers that are alive, and what they can run."""

from collections.abc import Sequence
from datetime import timedelta
from time import monotonic
from typing import Any

from sqlalchemy import Connection, Engine, delete, select

from graphlathe.catalog.runtimes import queues
from graphlathe.resources import Worker
from graphlathe_app.store.database import Record, in_future, now, upsert
from graphlathe_app.store.tables import jobs, workers


def check_in(engine: Engine, worker: dict[str, Any], seconds: float) -> None:
    """Count as live for `seconds` more. `worker` holds the columns that describe it."""
    with engine.begin() as connection:
        time = now(connection)
        alive = {"expires_at": time + timedelta(seconds=seconds)}
        upsert(connection, workers, {**worker, **alive, "started_at": time}, worker | alive)


def leave(engine: Engine, worker_id: str) -> None:
    with engine.begin() as connection:
        connection.execute(delete(workers).where(workers.c.id == worker_id))


def live(connection: Connection) -> Sequence[Record]:
    query = select(workers).where(in_future(connection, workers.c.expires_at))
    return connection.execute(query.order_by(workers.c.name, workers.c.id)).all()


class Recent:
    """`live`, read at most ten times a second however many jobs are polled."""

    def __init__(self) -> None:
        self._workers: Sequence[Record] = []
        self._stale_at = 0.0

    def __call__(self, connection: Connection) -> Sequence[Record]:
        if monotonic() >= self._stale_at:
            self._workers, self._stale_at = live(connection), monotonic() + 0.1
        return self._workers


def listing(engine: Engine, project_id: str) -> list[Worker]:
    query = select(jobs.c.worker_id, jobs.c.id).filter_by(status="running", project_id=project_id)
    with engine.connect() as connection:
        running = {row.worker_id: row.id for row in connection.execute(query)}
        return [Worker(**row._asdict(), job_id=running.get(row.id)) for row in live(connection)]


def served_with_room(engine: Engine, besides: str) -> set[tuple[str, str]]:
    """The devices and formats that another live worker takes, and has the disk for."""
    with engine.connect() as connection:
        others = [row for row in live(connection) if row.id != besides and not row.disk_full]
    return {kind for worker in others for kind in queues(worker.devices, worker.formats)}


def missing(fleet: Sequence[Record], device: str, format: str) -> str | None:
    """What a queued job is waiting for, if no worker in `fleet` can run it."""
    if not fleet:
        return "No worker is running."
    fitting = [worker for worker in fleet if device in worker.devices]
    if not fitting:
        return f"No live worker has a {device} device."
    able = [worker for worker in fitting if (device, format) in queues([device], worker.formats)]
    if not able:
        return f"No live {device} worker can build the {format} format."
    if all(worker.disk_full for worker in able):
        return "Every worker that could run it has a full disk."
    return None
