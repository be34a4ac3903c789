"""Turns a template into a page, and a refusal into a page that explains it."""

from collections.abc import Callable, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError
from sqlalchemy.exc import OperationalError

from graphlathe import __version__
from graphlathe.display import html
from graphlathe.support.wording import mistakes
from graphlathe_app.errors import Refusal, Unauthorized

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def link(path: str, *queries: dict[str, Any], **more: Any) -> str:
    """`path` with a query string. Later values win, and empty ones are left out."""
    merged = {name: value for query in (*queries, more) for name, value in query.items()}
    query = urlencode({name: value for name, value in merged.items() if value})
    return f"{path}?{query}" if query else path


_templates = html.environment(Path(__file__).with_name("templates"))
_templates.globals.update(
    link=link,
    version=__version__,
    styles=(*html.STYLES, "dashboard.css"),
    scripts=(*html.SCRIPTS, "dashboard.js"),
    caller=None,
)


def render(template: str, status: int = 200, /, **context: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(context), status, _HEADERS)


def _problem(status: int, message: str) -> HTMLResponse:
    return render("problem.html", status, title=HTTPStatus(status).phrase, message=message)


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def answer_or_explain(request: Request) -> Response:
            try:
                return await answer(request)
            except Unauthorized:
                # In place of the page, so that signing in leads to it without a redirect.
                return render("login.html", 200 if request.url.path == "/" else 401)
            except Refusal as refusal:
                return _problem(refusal.status, str(refusal))
            except (RequestValidationError, ValidationError) as error:
                return _problem(422, mistakes(error, lambda place: str(place[-1])))
            except OperationalError:
                return _problem(503, "The database cannot be reached. Try again shortly.")

        return answer_or_explain if "GET" in (self.methods or ()) else answer
