"""Runs the API on uvicorn, and makes a new service's first key."""

import asyncio
import gc
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shlex import quote
from types import FrameType
from urllib.parse import quote as percent_encoded

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from graphlathe.errors import GraphlatheError
from graphlathe_app.errors import Conflict
from graphlathe_app.service import Service
from graphlathe_app.store import access


def key_file(service: Service) -> Path:
    return service.settings.data_dir / "api-key"


def ensure_first_key(service: Service) -> None:
    """Admit `GRAPHLATHE_API_KEY`, or make a key if there has never been one."""
    given = service.settings.api_key
    if not given and access.list_keys(service.engine):
        return
    key = given.get_secret_value().strip() if given else access.new_key()
    if not (key and key.isascii() and key.isprintable()):
        raise GraphlatheError("GRAPHLATHE_API_KEY must be printable ASCII.")
    if not given:
        # Saved first: a key that is only in the database would be lost to a crash here.
        key_file(service).touch(0o600)
        key_file(service).write_text(f"{key}\n")
    with suppress(Conflict):
        access.create_project(service.engine, access.DEFAULT_PROJECT)
    with suppress(Conflict):  # Known already, and if it was revoked it stays so.
        access.create_key(service.engine, access.DEFAULT_PROJECT, "from serve", key=key)


def ways_in(service: Service, url: str) -> list[str]:
    """The lines that tell whoever started the service how to sign in."""
    given, file = service.settings.api_key, key_file(service)
    key = given.get_secret_value() if given else file.read_text() if file.exists() else ""
    live = {row.digest for row in access.list_keys(service.engine) if not row.revoked_at}
    if access.digest(key := key.strip()) not in live:
        return [f"Sign in:  {url}/login, with a key from `graphlathe keys create`"]
    if given and not sys.stdout.isatty():  # A log is collecting this.
        return [f"Sign in:  {url}/login, with the key in GRAPHLATHE_API_KEY"]
    lines = [f"Sign in:  {url}/login#key={percent_encoded(key, safe='')}"]
    if not given:
        lines += [f"The key:  export GRAPHLATHE_API_KEY=$(cat {quote(str(file))})"]
    return lines


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise GraphlatheError(f"Cannot listen on {host}:{port}: {error.strerror}") from None


class _Bounded(HttpToolsProtocol):
    """Uvicorn would otherwise buffer a request's head, and wait for a request, without end."""

    seconds: float  # For each request to show a key or be answered.
    _head: int | None = 0
    _clock: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._clock = self.loop.call_later(self.seconds, self._drop_unless_admitted)

    def on_response_complete(self) -> None:
        self._clock.cancel()
        self._clock = self.loop.call_later(self.seconds, self._drop_unless_admitted)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clock.cancel()
        super().connection_lost(exc)

    def _drop_unless_admitted(self) -> None:
        cycle = self.cycle
        if not cycle or cycle.response_complete or "admitted" not in cycle.scope["state"]:
            self.transport.abort()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._head is not None:
            self._head += len(data)
        super().data_received(data)
        if self._head is not None and self._head > 2**16:
            self.send_400_response("The request's headers are limited to 64 KiB.")

    def on_headers_complete(self) -> None:
        self._head = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head = 0
        super().on_message_complete()


def run(app: FastAPI, listener: socket.socket, on_stop: Callable[[], None] | None = None) -> None:
    """Serve until SIGINT or SIGTERM."""

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            # Uvicorn's own handler raises the signal again later, which would skip our clean-up.
            self.force_exit, self.should_exit = self.should_exit, True
            app.state.waiters.closing = True
            if on_stop:
                on_stop()

    class Protocol(_Bounded):
        seconds = app.state.service.settings.stall_seconds

    # Otherwise each full collection walks all that was imported, and stalls a request for it.
    gc.freeze()
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        http=Protocol,
        ws="none",
        timeout_graceful_shutdown=10,
    )
    Server(config).run([listener])
