"""Stored bytes, in a folder or an S3-compatible bucket, under `PROJECT_ID/SHA256`."""

import errno
import hashlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from graphlathe_app.errors import StorageFull, Unavailable

log = logging.getLogger(__name__)
CHUNK = 2**20


class Damaged(Unavailable):
    """An object is missing, or no longer has the checksum that names it."""

    code = "artifact_damaged"


def checksum(key: str) -> str:
    return key.rpartition("/")[2]


class Artifacts:
    def __init__(self, url: str) -> None:
        self.folder = Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None
        self._store: LocalStore | S3Store
        if self.folder:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._store = LocalStore(self.folder)
        else:
            # Credentials, region and endpoint come from the usual AWS_* variables.
            self._store = S3Store.from_url(
                url,
                client_options={"allow_http": True, "timeout": timedelta(minutes=10)},
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=60)},
            )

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
                self._store.put(key, source, chunk_size=8 * CHUNK, max_concurrency=2)
            for path in (target, target.parent):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def stream(self, key: str, span: tuple[int, int] | None = None) -> Iterator[memoryview]:
        """The object's bytes, or those in `span`. A missing object fails here, not on reading."""
        found: Iterable[bytes]
        with _translated(key):
            if self.folder:
                # The library reads a local file 8 KiB at a time, at a fraction of the speed.
                found = _read((self.folder / key).open("rb"), *(span or (0, sys.maxsize)))
            else:
                response = self._store.get(key, options={"range": span} if span else {})
                found = response.stream(min_chunk_size=CHUNK)

        def chunks() -> Iterator[memoryview]:
            with _translated(key):
                for chunk in found:
                    yield memoryview(chunk)

        return chunks()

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

    def fetch(self, key: str, target: Path) -> None:
        with _translated(key), target.open("wb") as file:
            file.writelines(self.verified(key))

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
        if any(os.strerror(full) in str(error) for full in (errno.ENOSPC, errno.EDQUOT)):
            raise StorageFull("The artifact disk is full. Nothing was stored.") from error
        raise Unavailable("The artifact store failed. The service's log has the cause.") from error
