"""Files on their way in. Each grows in the data folder until it is checked and stored."""

import fcntl
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import anyio
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from graphlathe.resources import Upload
from graphlathe_app import disk, ownership
from graphlathe_app.errors import InvalidRequest, NotFound, OutOfStep, TooLarge
from graphlathe_app.service import Service
from graphlathe_app.settings import Settings
from graphlathe_app.store import blobs, quota
from graphlathe_app.store.database import new_id

_BATCH = 4 * 2**20
_KEPT_SECONDS = 24 * 3600
_FORM_OVERHEAD = 2**16
_WHOLE = ".whole"  # Marks a file that comes in one request, and so cannot be resumed.
NO_SUCH_UPLOAD = "This project has no open upload with that id."


class Allowance:
    """How large one upload may grow. Making it reads the database."""

    def __init__(self, service: Service, project_id: str, own: Path | None = None) -> None:
        self._service, self._project_id = service, project_id
        self.settings = service.settings
        others = _unfinished(self.settings, project_id)
        self._on_the_way = sum(size for path, size in others.items() if path != own)
        self._count()

    def _count(self) -> None:
        with self._service.engine.connect() as connection:
            stored, self._quota = quota.standing(connection, self.settings, self._project_id)
        self._used = stored + self._on_the_way

    def require(self, size: int, unwritten: int) -> None:
        """Raise unless the file may have `size` bytes, some of which are yet to be written."""
        if size > (largest := self.settings.max_upload_size):
            raise TooLarge(
                f"The file is past the upload limit of {largest.human_readable()} "
                "(GRAPHLATHE_MAX_UPLOAD_SIZE)."
            )
        if self._used + size > self._quota or unwritten > disk.room(self.settings.data_dir):
            blobs.collect(self._service)  # What was just deleted should not count.
            self._count()
            quota.require(self._used + size, self._quota)
            disk.require_room(self.settings.data_dir, unwritten)


def location(settings: Settings, project_id: str, upload_id: str) -> Path:
    if not (upload_id.isalnum() and upload_id.isascii() and len(upload_id) <= 64):
        raise NotFound(NO_SUCH_UPLOAD)
    return settings.folder("uploads") / f"{project_id}.{upload_id}"


def _unfinished(settings: Settings, project_id: str = "[!.]*") -> dict[Path, int]:
    """The size of each, after dropping those whose one request died with its process."""
    sizes = {}
    for path in settings.folder("uploads").glob(f"{project_id}.*"):
        with suppress(FileNotFoundError):
            if path.suffix == _WHOLE and ownership.orphaned(path):
                path.unlink()
            else:
                sizes[path] = path.stat().st_size
    return sizes


def resumable(settings: Settings, project_id: str) -> list[Upload]:
    found = _unfinished(settings, project_id).items()
    return [Upload(id=p.suffix[1:], offset=size) for p, size in sorted(found) if p.suffix != _WHOLE]


def _require_slot(settings: Settings, project_id: str) -> None:
    if len(_unfinished(settings, project_id)) >= settings.max_open_uploads:
        raise TooLarge(
            f"This project is at its limit of {settings.max_open_uploads} unfinished uploads "
            "(GRAPHLATHE_MAX_OPEN_UPLOADS). Each is kept for a day; `GET /v1/uploads` lists them."
        )


def begin(settings: Settings, project_id: str) -> str:
    _require_slot(settings, project_id)
    location(settings, project_id, upload_id := new_id()).touch(0o600)
    return upload_id


@contextmanager
def whole(settings: Settings, project_id: str) -> Iterator[Path]:
    """An empty file for an upload in one request. It lasts no longer than the request."""
    _require_slot(settings, project_id)
    path = Path(f"{location(settings, project_id, new_id())}{_WHOLE}")
    with ownership.owned(path, lambda draft: draft.touch(0o600)):
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def held(path: Path) -> Iterator[IO[bytes]]:
    """The upload, open at its end, for one request at a time."""
    try:
        file = path.open("r+b")
    except FileNotFoundError:
        raise NotFound(NO_SUCH_UPLOAD) from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutOfStep("Another request is using this upload.") from None
        if not path.exists():
            raise NotFound(NO_SUCH_UPLOAD)
        file.seek(0, os.SEEK_END)
        yield file


def drop_abandoned(settings: Settings) -> None:
    _unfinished(settings)
    for path in settings.folder("uploads").iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()


async def append(request: Request, allowance: Allowance, file: IO[bytes]) -> None:
    """Add the request's body to `file`. What arrived before a broken connection is kept."""
    if os.fstat(file.fileno()).st_nlink > 1:
        # A folder store holds it by a hard link, from a completion that failed at the last step.
        raise OutOfStep("This upload is complete. It takes no more bytes.")
    await _pump(request, allowance, file.tell(), file.write)
    file.flush()


async def receive(
    request: Request, allowance: Allowance, file: IO[bytes]
) -> tuple[str, str | None]:
    """Write a raw body, or a form's one file. Returns its SHA-256 and the form's name for it."""
    digest = hashlib.sha256()

    def keep(data: bytes) -> None:
        allowance.require(file.tell() + len(data), len(data))
        digest.update(data)
        file.write(data)

    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    name = None
    if media_type.lower() != b"multipart/form-data":
        await _pump(request, allowance, 0, keep)
    else:
        try:
            form = _Form(parameters.get(b"boundary", b""), keep)
            await _pump(request, allowance, -_FORM_OVERHEAD, form.parser.write)
        except FormParserError as error:
            raise InvalidRequest(f"The multipart body is malformed: {error}") from None
        if form.name is None or not form.ended:
            raise InvalidRequest("The multipart body must be whole, and hold one file.")
        name = form.name
    file.flush()
    return digest.hexdigest(), name


async def _pump(
    request: Request, allowance: Allowance, size: int, write: Callable[[bytes], object]
) -> None:
    def take(batch: bytes) -> None:
        allowance.require(size, len(batch))
        write(batch)

    declared = int(request.headers.get("content-length", 0))
    await run_in_threadpool(allowance.require, size + declared, declared)
    async for batch in _batches(request, allowance.settings.stall_seconds):
        size += len(batch)
        await run_in_threadpool(take, batch)


async def _batches(request: Request, silent_seconds: float) -> AsyncIterator[bytes]:
    """The body in pieces that are large enough to be worth a trip to another thread."""
    chunks: list[bytes] = []
    size, stream = 0, request.stream()
    try:
        while True:
            with anyio.fail_after(silent_seconds):
                chunk = await anext(stream, None)
            if chunk is None:
                break
            chunks.append(chunk)
            if (size := size + len(chunk)) >= _BATCH:
                yield b"".join(chunks)
                chunks, size = [], 0
    except (ClientDisconnect, TimeoutError):
        yield b"".join(chunks)
        raise ClientDisconnect from None
    yield b"".join(chunks)


class _Form:
    """Passes on a form's file as it arrives. Starlette would spool all of it first, uncapped."""

    def __init__(self, boundary: bytes, keep: Callable[[bytes], None]) -> None:
        self.name: str | None = None
        self.ended = False
        self._keep, self._header, self._value, self._in_file = keep, b"", b"", False
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": lambda: setattr(self, "_in_file", False),
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_part_data,
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, parameters = parse_options_header(self._value)
            if b"filename" in parameters:
                if self.name is not None:
                    raise InvalidRequest("The form holds more than one file. Send one at a time.")
                self.name, self._in_file = parameters[b"filename"].decode(errors="replace"), True
        self._header = self._value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            self._keep(data[start:end])
