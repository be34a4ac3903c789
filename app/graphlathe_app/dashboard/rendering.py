"""Turns a template into a page, and a refusal into a page that explains it."""

from collections.abc import Callable, Coroutine
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError

from graphlathe import __version__
from graphlathe.display import html
from graphlathe.support.wording import mistakes
from graphlathe_app.errors import Refusal

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def link(root: str, path: str, /, *queries: dict[str, Any], **more: Any) -> str:
    """`path` under `root`, with a query string. Later values win, and empty ones are left out."""
    merged = {name: value for query in (*queries, more) for name, value in query.items()}
    query = urlencode({name: value for name, value in merged.items() if value})
    return f"{root}{path}?{query}" if query else f"{root}{path}"


@cache
def _templates(root: str) -> jinja2.Environment:
    templates = html.environment(Path(__file__).with_name("templates"))
    templates.globals.update(
        link=partial(link, root),
        version=__version__,
        styles=(*html.STYLES, "dashboard.css"),
        scripts=(*html.SCRIPTS, "dashboard.js"),
        caller=None,
    )
    return templates


def render(request: Request, template: str, status: int = 200, /, **context: Any) -> HTMLResponse:
    page = _templates(request.app.root_path).get_template(template).render(context)
    return HTMLResponse(page, status, _HEADERS)


def redirect(request: Request, path: str, *queries: dict[str, Any]) -> Response:
    return RedirectResponse(link(request.app.root_path, path, *queries), 303)


def problem_page(request: Request, status: int, message: str) -> HTMLResponse:
    if status == 401:  # In place of the page, so that signing in leads to it without a redirect.
        is_front = request.url.path == f"{request.app.root_path}/"
        return render(request, "login.html", 200 if is_front else 401)
    return render(request, "problem.html", status, title=HTTPStatus(status).phrase, message=message)


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def answer_or_explain(request: Request) -> Response:
            try:
                return await answer(request)
            except Refusal as refusal:
                return problem_page(request, refusal.status, str(refusal))
            except (RequestValidationError, ValidationError) as error:
                return problem_page(request, 422, mistakes(error, lambda place: str(place[-1])))

        return answer_or_explain if "GET" in (self.methods or ()) else answer
