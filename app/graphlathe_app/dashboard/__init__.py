"""The web pages."""

from fastapi import FastAPI


def install(app: FastAPI) -> None:
    """Add the dashboard's pages and assets to the API."""
