"""Builds the API."""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from prometheus_client import CollectorRegistry, ProcessCollector

from graphlathe import __version__
from graphlathe_app import dashboard, error_responses, errors, uploads
from graphlathe_app.auth import RateLimit
from graphlathe_app.middleware import Frame
from graphlathe_app.routes import files, health, jobs, metrics
from graphlathe_app.service import Service
from graphlathe_app.store import access, broker, fleet, sweeper
from graphlathe_app.store.database import Record, connect
from graphlathe_app.waiting import Waiters

DESCRIPTION = """
Upload a `torch.export` program; get back one that computes the same thing faster.

1. `POST /v1/programs` with the .pt2 file.
2. `POST /v1/jobs` with the program's id and any options.
3. `GET /v1/jobs/{id}?wait=60` until the job has finished.
4. `GET /v1/jobs/{id}/result` and `/report`.

Send `Authorization: Bearer KEY`. Every error is `{"error": {"code", "message"}}`.
"""
_REFUSALS = error_responses.documented(
    errors.Unauthorized,
    errors.Forbidden,
    errors.NotFound,
    errors.InvalidRequest,
    errors.RateLimited,
    errors.Unavailable,
)


def create_app(service: Service, wake_worker: Callable[[], None] | None = None) -> FastAPI:
    """The API over a database that is up to date. `wake_worker` stands in for a broker."""
    settings = service.settings
    app = FastAPIOffline(
        title="Graphlathe",
        version=__version__,
        description=DESCRIPTION,
        redoc_url=None,
        root_path=settings.root_path,
        lifespan=_housekeeping,
        generate_unique_id_function=lambda route: route.name,
    )
    celery = broker.connect(settings.broker_url.get_secret_value()) if settings.broker_url else None

    def announce(job: Record) -> None:
        if celery:
            broker.announce(celery, job.id, job.device, job.format)
        elif wake_worker:
            wake_worker()

    app.state.service = service
    app.state.service_id = access.service_id(service.engine)
    app.state.reader = connect(service.engine.url, polling=True)
    app.state.fleet = fleet.Recent()
    app.state.celery = celery
    app.state.announce = announce
    app.state.rate_limit = RateLimit(settings.requests_per_second)
    app.state.waiters = Waiters(service.engine)
    app.state.registry = CollectorRegistry()
    app.state.registry.register(health.QueueCollector(service.engine))
    ProcessCollector(registry=app.state.registry)

    error_responses.install(app, dashboard.problem_page)
    app.add_middleware(Frame, registry=app.state.registry, root_path=settings.root_path)

    for router in (
        jobs.router,
        files.collection("program", "programs"),
        files.collection("inputs", "inputs"),
        files.router,
        metrics.router,
    ):
        app.include_router(router, responses=_REFUSALS)
    app.include_router(health.router)
    dashboard.install(app)
    return app


@asynccontextmanager
async def _housekeeping(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    stop = threading.Event()
    sweeper.repeat(
        lambda: sweeper.sweep(service), min(service.settings.lease_seconds / 3, 10), stop
    )
    uploads.drop_abandoned(service.settings)
    sweeper.repeat(lambda: uploads.drop_abandoned(service.settings), 600, stop)
    yield
    stop.set()
    app.state.reader.dispose()
