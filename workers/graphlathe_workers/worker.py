"""A worker: takes the jobs that it can run, one at a time, with or without a broker."""

import logging
import math
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from sqlalchemy.exc import OperationalError

from graphlathe.catalog.runtimes import queues
from graphlathe.errors import Unsupported
from graphlathe_app import disk, ownership
from graphlathe_app.service import Service
from graphlathe_app.store import fleet, sweeper, transitions
from graphlathe_app.store.database import new_id
from graphlathe_workers import sandbox
from graphlathe_workers.attempt import Attempt
from graphlathe_workers.devices import Machine
from graphlathe_workers.job_folder import JobFolder, remove, unexpired
from graphlathe_workers.launcher import Interrupted, Launcher
from graphlathe_workers.turns import Turns

log = logging.getLogger(__name__)


class Worker:
    """Works in the background while it is entered.

    It polls the database, which is the only truth. `wake` and `drain` only make it look sooner.
    """

    def __init__(self, service: Service, machine: Machine, name: str | None = None) -> None:
        self.service, self.machine, self.settings = service, machine, service.settings
        self.id, self.name = new_id(), name or socket.gethostname()
        self._isolation = self._find_isolation()
        self._launcher = Launcher(machine.gpu)
        self._turns = Turns(
            self.settings.lock_dir, self.name, machine.parts, self.settings.lease_seconds
        )
        self._scratch = self.settings.folder("work") / self.id
        self._busy, self._held = threading.Lock(), ExitStack()
        self._woken, self._stopping, self._stopped = (threading.Event() for _ in range(3))
        self._deadline = math.inf

    def __enter__(self) -> Self:
        self._claim_scratch()
        sandbox.hide_memory()
        self._check_in()
        period = self.settings.lease_seconds / 4
        self._checking_in = sweeper.repeat(self._check_in, period, self._stopped)
        sweeper.repeat(lambda: sweeper.sweep(self.service), period, self._stopped)
        self._polling = threading.Thread(target=self._poll, daemon=True)
        self._polling.start()
        log.info("Worker started", extra={"worker": self.name, "devices": self.machine.devices})
        return self

    def __exit__(self, *_: object) -> None:
        if not self._stopping.is_set():
            self.stop()
        self._polling.join()
        self._stopped.set()
        self._checking_in.join()
        self._launcher.close()
        remove(self._scratch)
        self._held.close()
        with suppress(OperationalError):
            fleet.leave(self.service.engine, self.id)
        log.info("Worker stopped", extra={"worker": self.name})

    def stop(self) -> None:
        """Take no more jobs, and soon hand back the running one. A second call does so at once."""
        grace = 0 if self._stopping.is_set() else self.settings.shutdown_seconds
        self._deadline = time.monotonic() + grace
        self._stopping.set()
        self._woken.set()

    def wake(self) -> None:
        self._woken.set()

    def drain(self) -> None:
        """Run jobs until there is none left that fits."""
        with self._busy:
            try:
                while not self._stopping.is_set() and (not self._launcher.warm or self._next()):
                    # Importing torch is work too, so it also waits for the cores.
                    with self._turns.take(self._stopping.is_set) as ticket:
                        self._launcher.warm_up(self._stopping.is_set)
                        self._run_one(ticket)
                    if self._disk_full():
                        break  # One job a poll, so that a moment of it cannot fail the queue.
            except Interrupted:
                pass
            except OperationalError as error:
                log.warning("The database is unavailable: %s", error.orig)
            except Exception:
                log.exception("The worker could not take a job")

    def _next(self) -> str | None:
        kinds = set(queues(self.machine.devices, self.machine.formats))
        if self._disk_full():
            # It would use up every job's attempts. With no other worker, failing tells the cause.
            kinds -= fleet.served_with_room(self.service.engine, besides=self.id)
        return transitions.next_job(self.service.engine, sorted(kinds))

    def _disk_full(self) -> bool:
        return disk.room(self._scratch) < 0

    def _run_one(self, ticket: Path) -> None:
        if self._stopping.is_set() or not unexpired(ticket) or not (job_id := self._next()):
            return
        if job := transitions.claim(
            self.service.engine, job_id, self.id, self.settings.lease_seconds
        ):
            folder = JobFolder(self._scratch / job.lease)
            attempt = Attempt(self.service, self.machine, job, folder, self._past_deadline)
            attempt.run(self._launcher, ticket, self.name)

    def _past_deadline(self) -> bool:
        return time.monotonic() >= self._deadline

    def _poll(self) -> None:
        while not self._stopping.is_set():
            self.drain()
            self._woken.wait(self.settings.lease_seconds / 6)
            self._woken.clear()

    def _check_in(self) -> None:
        description = {
            "id": self.id,
            "name": self.name,
            "devices": self.machine.devices,
            "formats": self.machine.formats,
            "threads": len(self.machine.cpus),
            "versions": self.machine.versions,
            "sandbox": self._isolation,
            "disk_full": self._disk_full(),
            "waiting_for": self._turns.waiting_for,
        }
        fleet.check_in(self.service.engine, description, self.settings.lease_seconds)
        (self.settings.data_dir / "worker-alive").touch()  # For a container's health check.

    def _find_isolation(self) -> list[str]:
        isolation = [] if self.settings.sandbox == "off" else sandbox.available()
        if lacking := " or ".join(sorted({"files", "network"} - {*isolation})):
            message = f"Jobs on this host cannot be cut off from {lacking}; see docs/security.md."
            if self.settings.sandbox == "required":
                raise Unsupported(message)
            log.warning(message)
        return isolation

    def _claim_scratch(self) -> None:
        """Make this worker's folder, and clear those of workers that died."""
        for folder in filter(ownership.orphaned, self._scratch.parent.glob("[!.]*")):
            remove(folder)
        self._held.enter_context(ownership.owned(self._scratch, Path.mkdir))
