"""Renews a job's lease, and with each renewal saves the job's progress and new log lines."""

import codecs
import os
import threading
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError

from graphlathe_app.service import Service
from graphlathe_app.store import sweeper, transitions
from graphlathe_app.store.database import Record
from graphlathe_workers.job_folder import JobFolder

MAX_LOG_BYTES = 2**20
_STATE = TypeAdapter(tuple[str, Annotated[float, Field(ge=0, le=1)]])


class Heartbeat:
    """A context that beats on a thread of its own, so also while files are being moved."""

    def __init__(self, service: Service, job: Record, folder: JobFolder) -> None:
        self.lost = False
        self._service, self._job, self._folder = service, job, folder
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unsaved, self._read = "", 0
        self._turn, self._stop = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        sweeper.repeat(self.beat, min(self._service.settings.lease_seconds / 4, 0.5), self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def note(self, line: str) -> None:
        with self._turn:
            self._unsaved += f"{line}\n"

    def take_log(self) -> None:
        with self._turn:
            self._unsaved += self._new_log()

    def beat(self) -> None:
        self.take_log()
        with self._turn:
            engine, seconds = self._service.engine, self._service.settings.lease_seconds
            if not transitions.renew(engine, self._job, seconds, self._unsaved, **self._state()):
                self.lost = True
            self._unsaved = ""

    def _new_log(self) -> str:
        if self._read >= MAX_LOG_BYTES:
            return ""
        with suppress(FileNotFoundError), self._folder.log.open("rb") as file:
            file.seek(self._read)
            data = file.read(MAX_LOG_BYTES - self._read)
            self._read += len(data)
            cut = "\nThe log is limited to 1 MiB.\n" if self._read >= MAX_LOG_BYTES else ""
            return self._decoder.decode(data) + cut
        return ""

    def _state(self) -> dict[str, Any]:
        with (
            suppress(FileNotFoundError, IndexError, ValidationError),
            self._folder.progress.open("rb") as file,
        ):
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            stage, fraction = _STATE.validate_json(file.read(4096).split(b"\n")[-2])
            return {"stage": transitions.storable(stage[:200]), "progress": fraction}
        return {}
