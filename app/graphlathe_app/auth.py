"""Who is calling: a bearer key, or a browser that signed in with one.

A route takes `caller: Caller` and `service: CurrentService`. Unsafe methods need a read-write key.
"""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.security import HTTPBearer
from sqlalchemy import bindparam, or_, select

from graphlathe_app.errors import Forbidden, RateLimited, Unauthorized
from graphlathe_app.service import Service
from graphlathe_app.store import access
from graphlathe_app.store.access import digest
from graphlathe_app.store.database import Record
from graphlathe_app.store.tables import keys, projects, sessions

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

_SESSION_KEY = select(sessions.c.key_id).where(
    sessions.c.digest == bindparam("session"), sessions.c.expires_at > bindparam("now")
)
# Read on every request, so that revoking a key takes effect at once, on sessions too.
KEY_QUERY = (
    select(
        keys.c.id.label("key_id"),
        keys.c.project_id.label("key_project_id"),
        keys.c.read_only,
        projects.c.name.label("project_name"),
    )
    .join_from(keys, projects)
    .where(or_(keys.c.digest == bindparam("digest"), keys.c.id == _SESSION_KEY.scalar_subquery()))
    .where(keys.c.revoked_at.is_(None))
)


@dataclass(frozen=True)
class Principal:
    key_id: str
    project_id: str
    project_name: str
    read_only: bool


class RateLimit:
    """A token bucket for each key, two seconds deep."""

    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self._full_at: dict[str, float] = {}

    def spend(self, key_id: str) -> None:
        now = time.monotonic()
        full_at = max(self._full_at.get(key_id, now), now)
        if full_at - now >= 2:
            raise RateLimited(
                f"This key is past the limit of {self.per_second:g} requests a second "
                "(GRAPHLATHE_REQUESTS_PER_SECOND)."
            )
        self._full_at[key_id] = full_at + 1 / self.per_second


def _credential(key: str = "", session: str = "") -> dict[str, Any]:
    """The parameters of `KEY_QUERY`."""
    digests = {"digest": key and digest(key), "session": session and digest(session)}
    return digests | {"now": datetime.now(UTC)}


def _cookie(request: Request) -> str:
    """Browsers share cookies between a host's ports, so each service has a name of its own."""
    address = f"{request.app.state.service_id} {request.headers.get('host')}"
    return f"graphlathe_{digest(address)[:12]}"


class _Credential(HTTPBearer):
    async def __call__(self, request: Request) -> dict[str, Any]:  # type: ignore[override]
        if bearer := await super().__call__(request):
            return _credential(key=bearer.credentials.strip())
        if "authorization" not in request.headers and (
            token := request.cookies.get(_cookie(request))
        ):
            if request.method not in SAFE_METHODS:
                require_same_origin(request)
            return _credential(session=token)
        raise Unauthorized("Send a key in the header `Authorization: Bearer KEY`.")


Credential = Annotated[dict[str, Any], Depends(_Credential(scheme_name="key", auto_error=False))]


def require_same_origin(request: Request) -> None:
    """Refuse a request unless the browser says that one of our own pages sent it."""
    if site := request.headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:
        host = request.headers.get("host")
        ours = request.headers.get("origin") in (f"http://{host}", f"https://{host}")
    if not ours:
        raise Forbidden("A signed-in browser may only make changes from this service's own pages.")


def admit(request: Request, row: Record | None) -> Principal:
    """The caller that a row of `KEY_QUERY` stands for."""
    if row is None:
        raise Unauthorized("The key is unknown or has been revoked.")
    request.app.state.rate_limit.spend(row.key_id)
    request.state.admitted = True  # From here on, the server lets the request take its time.
    return Principal(row.key_id, row.key_project_id, row.project_name, row.read_only)


def _identify(request: Request, credential: dict[str, Any]) -> Principal:
    with request.app.state.service.engine.connect() as connection:
        return admit(request, connection.execute(KEY_QUERY, credential).first())


def authenticate(request: Request, credential: Credential) -> Principal:
    caller = _identify(request, credential)
    if caller.read_only and request.method not in SAFE_METHODS:
        raise Forbidden("This key is read-only.")
    return caller


def _set_cookie(request: Request, response: Response, token: str, seconds: float) -> None:
    settings = request.app.state.service.settings
    response.set_cookie(
        _cookie(request),
        token,
        max_age=int(seconds),
        path=settings.root_path or "/",
        secure=settings.secure_cookies,
        httponly=True,
    )


def sign_in(request: Request, response: Response, key: str) -> None:
    """Start a session. This uses the database, so call it from a plain `def` route."""
    require_same_origin(request)
    caller = _identify(request, _credential(key=key.strip()))
    sign_out(request, Response())  # Or a copy of the cookie that this replaces would live on.
    token = access.start_session(request.app.state.service.engine, caller.key_id)
    _set_cookie(request, response, token, access.SESSION_LIFE.total_seconds())


def sign_out(request: Request, response: Response) -> None:
    require_same_origin(request)
    if token := request.cookies.get(_cookie(request)):
        access.end_session(request.app.state.service.engine, token)
    _set_cookie(request, response, "", 0)


async def _service(request: Request) -> Service:
    return request.app.state.service


Caller = Annotated[Principal, Depends(authenticate)]
CurrentService = Annotated[Service, Depends(_service)]
