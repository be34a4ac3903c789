"""What happens around every request: the cap on small bodies, headers, metrics and the log."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphlathe_app.auth import SAFE_METHODS
from graphlathe_app.error_responses import respond
from graphlathe_app.errors import InvalidRequest

log = logging.getLogger("graphlathe_app.requests")
MAX_BODY = 4 * 2**20
_STREAMED = ("/v1/programs", "/v1/inputs", "/v1/uploads/")
_METHODS = (*SAFE_METHODS, "POST", "PATCH", "PUT", "DELETE")


class Frame:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry, root_path: str) -> None:
        self.app, self.root_path = app, root_path
        labels = ["method", "route"]
        self.requests = Counter(
            "graphlathe_requests", "Requests answered.", [*labels, "status"], registry=registry
        )
        self.seconds = Histogram(
            "graphlathe_request_seconds", "Time until the answer began.", labels, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, received = time.perf_counter(), 0
        # A proxy may pass its sub-path on or strip it. Starlette needs it there.
        if not f"{scope['path']}/".startswith(f"{self.root_path}/"):
            scope["path"] = self.root_path + scope["path"]
        elif scope["path"] == self.root_path:
            scope["path"] += "/"
        path = scope["path"].removeprefix(self.root_path)

        # FastAPI reads a JSON body whole, and before it checks the key.
        async def capped() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY:
                raise HTTPException(413, f"A JSON body is limited to {MAX_BODY // 2**20} MiB.")
            return message

        async def observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message.get("headers", ())]
                if path.startswith("/v1/"):
                    headers += [(b"x-content-type-options", b"nosniff")]
                    headers += [(b"cache-control", b"no-store")]
                message["headers"] = headers
                self._record(scope, message["status"], time.perf_counter() - started)
            await send(message)

        if "\0" in scope["path"] or b"%00" in scope["query_string"]:
            refusal = respond(422, InvalidRequest.code, "The URL holds a NUL character.")
            return await refusal(scope, receive, observed)
        streamed = path.startswith(_STREAMED)
        return await self.app(scope, receive if streamed else capped, observed)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's pattern, not the URL, in which a user may have put a key.
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self.requests.labels(method, route, status).inc()
        self.seconds.labels(method, route).observe(seconds)
        if method not in SAFE_METHODS or status >= 400:
            log.info("%s %s %d", method, route, status, extra={"seconds": round(seconds, 4)})
