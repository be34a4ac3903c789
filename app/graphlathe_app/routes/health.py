"""What the operator's probes and Prometheus read."""

import secrets
from collections.abc import Iterator
from datetime import timedelta
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field
from sqlalchemy import Engine, func, select

from graphlathe.resources import ACTIVE
from graphlathe_app import disk
from graphlathe_app.auth import Credential, CurrentService
from graphlathe_app.error_responses import documented
from graphlathe_app.errors import NotReady, Unauthorized
from graphlathe_app.store import access, broker, fleet
from graphlathe_app.store.database import now
from graphlathe_app.store.tables import jobs, projects

router = APIRouter(tags=["operations"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(Health):
    workers: int = Field(description="How many are live.")
    broker: Literal["up", "down", "unused"] = Field(description="While down, jobs start later.")


@router.get("/healthz")
async def health() -> Health:
    """The process is answering."""
    return Health()


@router.get("/readyz", responses=documented(NotReady))
def readiness(request: Request, service: CurrentService) -> Readiness:
    """The database and the artifact store are answering, and the disks have room."""
    with service.engine.connect() as connection:
        workers = len(fleet.live(connection))
    service.artifacts.check()
    for name, folder in (
        ("data", service.settings.data_dir),
        ("artifact", service.artifacts.folder),
    ):
        if folder and disk.room(folder) < 0:
            raise NotReady(f"The disk of the {name} folder is full.")
    if (celery := request.app.state.celery) is None:
        return Readiness(workers=workers, broker="unused")
    return Readiness(workers=workers, broker="up" if broker.reachable(celery) else "down")


@router.get("/metrics", include_in_schema=False)
def prometheus(request: Request, service: CurrentService, credential: Credential) -> Response:
    """These figures span projects, so they take the operator's token and no project's key."""
    token = service.settings.metrics_token
    expected = token and access.digest(token.get_secret_value())
    if not expected or not secrets.compare_digest(credential["digest"], expected):
        raise Unauthorized("Set GRAPHLATHE_METRICS_TOKEN on the API, and send it as the bearer.")
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


class QueueCollector(Collector):
    """Reads the queue from the database, so every API process reports the same."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        with self._engine.connect() as connection:
            time, workers = now(connection), fleet.live(connection)
            by_kind = select(
                jobs.c.status, jobs.c.device, func.count(), func.min(jobs.c.created_at)
            )
            by_kind = by_kind.group_by(jobs.c.status, jobs.c.device)
            recent = by_kind.where(
                jobs.c.project_id.in_(select(projects.c.id)),  # Lets the index on time serve.
                jobs.c.created_at > time - timedelta(days=1),
                jobs.c.status.not_in(ACTIVE),
            )
            rows = [
                *connection.execute(by_kind.where(jobs.c.status.in_(ACTIVE))),
                *connection.execute(recent),
            ]
        counts = GaugeMetricFamily(
            "graphlathe_jobs",
            "Queued and running jobs, and finished ones that were submitted in the last day.",
            labels=["status", "device"],
        )
        oldest = GaugeMetricFamily(
            "graphlathe_oldest_queued_seconds", "Age of the oldest queued job.", labels=["device"]
        )
        live = GaugeMetricFamily("graphlathe_workers", "Live workers.", labels=["device"])
        found = {(status, device): (count, first) for status, device, count, first in rows}
        for device in ("cpu", "cuda"):
            for status in (*ACTIVE, "succeeded", "failed", "cancelled"):
                count, first = found.get((status, device), (0, time))
                counts.add_metric([status, device], count)
                if status == "queued":
                    oldest.add_metric([device], (time - first).total_seconds())
            live.add_metric([device], sum(device in worker.devices for worker in workers))
        yield from (counts, oldest, live)
