"""Stored bytes, in a folder or an S3-compatible bucket, under `PROJECT_ID/SHA256`."""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from graphlathe.support.files import sha256_of
from graphlathe_app import disk
from graphlathe_app.errors import StorageFull, Unavailable

if TYPE_CHECKING:
    from obstore import GetResult

log = logging.getLogger(__name__)
CHUNK = 2**20
_RESUMPTIONS = 5  # In a row, with no byte between them.


class Damaged(Unavailable):
    """An object is missing, or no longer has the checksum that names it."""

    code = "artifact_damaged"


def checksum(key: str) -> str:
    return key.rpartition("/")[2]


class Artifacts:
    def __init__(self, url: str, stall_seconds: float) -> None:
        self.folder = Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None
        self._store: LocalStore | S3Store
        if self.folder:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._store = LocalStore(self.folder)
        else:
            self._store = _bucket(url, timeout=timedelta(minutes=10))
            # A download may take any time, as long as bytes keep coming.
            silence = timedelta(seconds=stall_seconds)
            self._reader = _bucket(url, timeout=timedelta(days=30), read_timeout=silence)

    def put(self, key: str, source: Path) -> None:
        """Store a file that will not change again. It appears whole or not at all."""
        with _translated(key):
            if self.folder is None:
                # S3 allows 10,000 parts.
                part = max(8 * CHUNK, source.stat().st_size // 9000)
                self._store.put(key, source, chunk_size=part, max_concurrency=3)
                return
            target = self.folder / key
            target.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                target.hardlink_to(source)  # Spares a copy on the same file system.
            except OSError:
                if not (target.exists() and sha256_of(target) == checksum(key)):
                    disk.require_room(self.folder, source.stat().st_size, "artifact")
                    self._store.put(key, source, chunk_size=8 * CHUNK, max_concurrency=2)
            for path in (target, target.parent):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def stream(self, key: str, span: tuple[int, int] | None = None) -> Iterator[memoryview]:
        """The object's bytes, or those in `span`. A missing object fails here, not on reading."""
        found: Iterator[bytes]
        with _translated(key):
            if self.folder:
                # The library reads a local file 8 KiB at a time, at a fraction of the speed.
                found = _read((self.folder / key).open("rb"), *(span or (0, sys.maxsize)))
            else:
                found = self._resuming(
                    key, self._reader.get(key, options={"range": span} if span else {})
                )

        def chunks() -> Iterator[memoryview]:
            with _translated(key):
                for chunk in found:
                    yield memoryview(chunk)

        return chunks()

    def _resuming(self, key: str, first: "GetResult") -> Iterator[bytes]:
        """The library resumes only a few times, and only early in a download."""
        (position, end), failures = first.range, 0
        response: GetResult | None = first
        while position < end:
            try:
                response = response or self._reader.get(key, options={"range": (position, end)})
                for chunk in response.stream(min_chunk_size=CHUNK):
                    position, failures = position + len(chunk), 0
                    yield chunk
                return
            except BaseError as error:
                if (failures := failures + 1) > _RESUMPTIONS:
                    raise
                log.warning("Resuming %s at byte %d: %s", key, position, str(error).splitlines()[0])
                response = None
                time.sleep(2 ** (failures - 1) - 1)

    def verified(self, key: str) -> Iterator[memoryview]:
        """Like `stream`, but ends with `Damaged` unless the bytes match their checksum."""
        digest = hashlib.sha256()
        for chunk in self.stream(key):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != checksum(key):
            raise Damaged(f"The stored file {checksum(key)} does not match its checksum.")

    def read(self, key: str) -> bytes:
        return b"".join(self.verified(key))

    def delete(self, key: str) -> None:
        with _translated(key), suppress(FileNotFoundError):
            if self.folder:
                # What the library was still writing when its process was killed.
                for attempt in count(1):
                    if not (staged := self.folder / f"{key}#{attempt}").exists():
                        break
                    staged.unlink()
            self._store.delete(key)

    def check(self) -> None:
        """Raise `Unavailable` unless the store answers."""
        with _translated("probe"):
            self._store.list_with_delimiter("probe")


def _bucket(url: str, **timeouts: timedelta) -> S3Store:
    """Credentials, region and endpoint come from the usual AWS_* variables."""
    client: Any = {"allow_http": True, **timeouts}
    retries: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=60)}
    return S3Store.from_url(url, client_options=client, retry_config=retries)


def _read(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    with file:
        file.seek(start)
        while chunk := file.read(min(CHUNK, end - file.tell())):
            yield chunk


@contextmanager
def _translated(key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        log.error("The artifact store lacks %s: %s", key, error)
        raise Damaged(f"The artifact store lacks {checksum(key)}.") from error
    except (BaseError, OSError) as error:
        log.error("The artifact store failed on %s: %s", key, error)
        if disk.ran_out(error):
            raise StorageFull("The artifact disk is full. Nothing was stored.") from error
        raise Unavailable("The artifact store failed. The service's log has the cause.") from error
