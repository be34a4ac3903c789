"""Turns every failure into the one error format, and describes it in OpenAPI."""

import errno
import logging
from collections.abc import Mapping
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
from graphlathe_app.errors import InvalidRequest, Refusal, StorageFull, Unavailable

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


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, exc.OperationalError | exc.InterfaceError | exc.TimeoutError):
        log.error("The database is unavailable: %s", error)
        error = Unavailable("The database cannot be reached. Try again shortly.")
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = StorageFull("The service's disk is full. Nothing was stored.")
    match error:
        case Refusal():
            return respond(error.status, error.code, str(error), error.headers)
        case GraphlatheError():
            return respond(413 if isinstance(error, LimitExceeded) else 422, error.code, str(error))
        case RequestValidationError():
            text = mistakes(error, lambda place: dotted(place[1:] or place))
            return respond(422, InvalidRequest.code, text)
        case HTTPException(status_code=400):
            return respond(422, InvalidRequest.code, str(error.detail))
        case HTTPException():
            status = HTTPStatus(error.status_code)
            code = LimitExceeded.code if status == 413 else status.name.lower()
            return respond(error.status_code, code, str(error.detail), error.headers)
        case ClientDisconnect():
            return respond(422, InvalidRequest.code, "The request ended before its body did.")
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return respond(500, "internal_error", "The service failed. Its log has the cause.")


def install(app: FastAPI) -> None:
    for kind in (
        GraphlatheError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        exc.SQLAlchemyError,
        OSError,
        Exception,
    ):
        app.add_exception_handler(kind, _handle)
