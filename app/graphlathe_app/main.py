"""Builds the API."""

from importlib import import_module
from importlib.util import find_spec

from fastapi import FastAPI
from starlette.middleware.sessions import SessionMiddleware

from graphlathe import __version__
from graphlathe_app import error_responses
from graphlathe_app.auth import RateLimit
from graphlathe_app.service import Service
from graphlathe_app.store import access


def create_app(service: Service) -> FastAPI:
    """The API over a database that is up to date."""
    app = FastAPI(title="Graphlathe", version=__version__)
    app.state.service = service
    app.state.rate_limit = RateLimit(service.settings.requests_per_second)
    error_responses.install(app)
    app.add_middleware(SessionMiddleware, secret_key=access.session_secret(service.engine))
    if find_spec("graphlathe_app.routes.metrics"):
        app.include_router(import_module("graphlathe_app.routes.metrics").router)
    if find_spec("graphlathe_app.dashboard"):
        import_module("graphlathe_app.dashboard").install(app)
    return app
