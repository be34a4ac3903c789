"""Turns every failure into the one error format, and describes it in OpenAPI."""

import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from graphlathe.errors import GraphlatheError, LimitExceeded
from graphlathe.resources import Problem
from graphlathe.support.wording import dotted, mistakes
from graphlathe_app import disk
from graphlathe_app.errors import InvalidRequest, Refusal, StorageFull, Unavailable
from graphlathe_app.store import database

log = logging.getLogger(__name__)


class ErrorBody(BaseModel):
    error: Problem


def documented(*refusals: type[Refusal]) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that can raise these."""
    return {kind.status: {"model": ErrorBody, "description": kind.__doc__} for kind in refusals}


def respond(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    # A message may quote the request, and JSON can carry half of a surrogate pair.
    problem = Problem(code=code, message=message.encode(errors="replace").decode())
    body = ErrorBody(error=problem).model_dump_json()
    return Response(body, status, headers, media_type="application/json")


def _explain(request: Request, error: Exception) -> tuple[int, str, str, Mapping[str, str] | None]:
    """The status, code, message and headers that a failure is answered with."""
    if database.is_full(error) or (isinstance(error, OSError) and disk.ran_out(error)):
        error = StorageFull("The service's disk is full. Nothing was stored.")
    elif isinstance(error, exc.OperationalError | exc.InterfaceError | exc.TimeoutError):
        log.error("The database is unavailable: %s", error)
        error = Unavailable("The database is busy or cannot be reached. Try again shortly.")
    match error:
        case Refusal():
            return error.status, error.code, str(error), error.headers
        case GraphlatheError():
            return 413 if isinstance(error, LimitExceeded) else 422, error.code, str(error), None
        case RequestValidationError():
            text = mistakes(error, lambda place: dotted(place[1:] or place))
            return 422, InvalidRequest.code, text, None
        case HTTPException(status_code=400):
            return 422, InvalidRequest.code, str(error.detail), None
        case HTTPException():
            status = HTTPStatus(error.status_code)
            code = LimitExceeded.code if status == 413 else status.name.lower()
            text = "Nothing is at this address." if status == 404 else str(error.detail)
            return error.status_code, code, text, error.headers
        case ClientDisconnect():
            return 422, InvalidRequest.code, "The request ended before its body did.", None
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return 500, "internal_error", "The service failed. Its log has the cause.", None


def _from_a_person(request: Request) -> bool:
    """Whether a browser would show the answer. Some programs also say that they accept HTML."""
    in_api = request.url.path.startswith(f"{request.app.root_path}/v1/")
    navigating = request.headers.get("sec-fetch-dest") == "document"
    return navigating or (not in_api and "text/html" in request.headers.get("accept", ""))


def install(app: FastAPI, page: Callable[[Request, int, str], Response]) -> None:
    """`page` shows a status and a message to a person."""

    async def handle(request: Request, error: Exception) -> Response:
        status, code, message, headers = _explain(request, error)
        if _from_a_person(request):
            return page(request, status, message)
        return respond(status, code, message, headers)

    for kind in (
        GraphlatheError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        exc.SQLAlchemyError,
        OSError,
        Exception,
    ):
        app.add_exception_handler(kind, handle)
