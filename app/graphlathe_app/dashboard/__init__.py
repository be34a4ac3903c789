"""The web pages."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from graphlathe_app.dashboard import pages
from graphlathe_app.dashboard.rendering import problem_page as problem_page

_ASSETS = [("graphlathe.display", "static"), ("graphlathe_app.dashboard", "static")]


def install(app: FastAPI) -> None:
    """Add the dashboard's pages and assets to the API."""
    app.include_router(pages.router)
    app.mount("/assets", StaticFiles(packages=[*_ASSETS]))
