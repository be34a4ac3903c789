"""Workers of one host take turns on the cores and GPUs that they share, so timings have them alone.

This is Lamport's bakery. Each worker that wants a turn keeps a numbered ticket in the lock folder,
and waits for lower ones that name any of its devices. A ticket is a lease: its modification time
lies in the future, and it is void once that has passed or its worker has died.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from graphlathe_app import ownership
from graphlathe_app.store import sweeper
from graphlathe_app.store.database import new_id
from graphlathe_workers.job_folder import unexpired
from graphlathe_workers.launcher import Interrupted

log = logging.getLogger(__name__)


@dataclass
class _Ticket:
    path: Path
    worker: str
    number: int  # 0 while its worker is still choosing one.


class Turns:
    def __init__(self, folder: Path, worker: str, devices: Collection[str], seconds: float) -> None:
        self._folder, self._worker, self._seconds = folder, worker, seconds
        self._devices = set(devices)
        self.waiting_for: str | None = None  # The name of the worker that is ahead.

    @contextmanager
    def take(self, called_off: Callable[[], bool]) -> Iterator[Path]:
        """Wait for a turn, and yield its ticket. The turn lasts while that is `unexpired`."""
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(0o1777)  # Workers of different users share the cores too.
        path, done = self._folder / f"{new_id()}.ticket", threading.Event()
        with ownership.owned(path, self._write):
            try:
                sweeper.repeat(lambda: self._renew(path), self._seconds / 4, done)
                number = 1 + max((ticket.number for ticket in self._rivals(path)), default=0)
                # Kept beside the ticket, since writing to that would change its time.
                path.with_suffix(".number").symlink_to(str(number))
                self._wait((number, path), called_off)
                yield path
            finally:
                done.set()
                self.waiting_for = None
                _remove(path)

    def _write(self, path: Path) -> None:
        path.write_text(json.dumps([self._worker, sorted(self._devices)]))
        path.chmod(0o644)
        self._date(path)

    def _date(self, path: Path) -> None:
        os.utime(path, (time.time(), time.time() + self._seconds))

    def _renew(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if unexpired(path):  # Otherwise another worker may have the devices by now.
                self._date(path)

    def _rivals(self, own: Path) -> Iterator[_Ticket]:
        for path in set(self._folder.glob("*.ticket")) - {own}:
            with suppress(FileNotFoundError, PermissionError, ValueError):
                if ownership.orphaned(path):
                    _remove(path)
                    continue
                worker, devices = json.loads(path.read_text())
                if self._devices.intersection(devices):
                    yield _Ticket(path, worker, _number(path))

    def _wait(self, place: tuple[int, Path], called_off: Callable[[], bool]) -> None:
        while True:
            ahead = [t for t in self._rivals(place[1]) if (t.number, t.path) < place]
            live = [ticket for ticket in ahead if unexpired(ticket.path)]
            if not live:
                break
            if self.waiting_for is None:
                log.info("Waiting for cores or a GPU that worker %s holds", live[0].worker)
            self.waiting_for = live[0].worker
            if called_off():
                raise Interrupted
            time.sleep(0.1)
        self.waiting_for = None
        for ticket in ahead:
            log.warning("Worker %s has stopped answering, so it loses its turn", ticket.worker)


def _number(ticket: Path) -> int:
    try:
        return int(ticket.with_suffix(".number").readlink().name)
    except FileNotFoundError:
        return 0


def _remove(ticket: Path) -> None:
    ticket.unlink(missing_ok=True)
    ticket.with_suffix(".number").unlink(missing_ok=True)
