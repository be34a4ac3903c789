"""One attempt at a claimed job: fetch its files, run it in a subprocess and publish the outcome."""

import hashlib
import json
import logging
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from sqlalchemy import make_url, select
from sqlalchemy.exc import IntegrityError, OperationalError

from graphlathe.report import Report
from graphlathe.resources import Problem
from graphlathe.support.files import sha256_of
from graphlathe.support.hardware import cpu_name
from graphlathe_app import disk
from graphlathe_app.errors import Refusal
from graphlathe_app.service import Service
from graphlathe_app.settings import Settings, env_file
from graphlathe_app.store import blobs, files, transitions
from graphlathe_app.store.artifacts import Damaged
from graphlathe_app.store.database import Record, is_full
from graphlathe_app.store.tables import jobs
from graphlathe_workers.budget import Budget
from graphlathe_workers.devices import Machine
from graphlathe_workers.heartbeat import Heartbeat
from graphlathe_workers.job_folder import Assignment, JobFolder, remove
from graphlathe_workers.launcher import Failure, Interrupted, Launcher, disk_full

log = logging.getLogger(__name__)
T = TypeVar("T")
_MAX_REPORT_BYTES = 2**28


class Attempt:
    def __init__(
        self,
        service: Service,
        machine: Machine,
        job: Record,
        folder: JobFolder,
        shutting_down: Callable[[], bool],
    ) -> None:
        self.service, self.machine, self.job, self.folder = service, machine, job, folder
        self.engine, self.settings = service.engine, service.settings
        self._shutting_down = shutting_down
        self._heartbeat = Heartbeat(service, job, folder)

    def run(self, launcher: Launcher, ticket: Path, worker_name: str) -> None:
        context = {"job_id": self.job.id, "attempt": self.job.attempts}
        log.info("Started", extra=context)
        self._heartbeat.note(f"Attempt {self.job.attempts} started on {worker_name}.")
        with self._heartbeat, ExitStack() as cleanup:
            cleanup.callback(remove, self.folder.root)
            try:
                outcome, held = "Succeeded", self._produce(launcher, ticket)
            except Interrupted:
                outcome, held = "Handed back", self._end(transitions.hand_back)
            except Exception as error:
                failure = _as_failure(error, context)
                outcome, held = f"Failed ({failure.code})", self._give_up(failure)
        log.info(
            outcome if held else "Dropped: it was cancelled or its lease ran out", extra=context
        )

    def _produce(self, launcher: Launcher, ticket: Path) -> bool:
        sources = self._patiently(self._sources)
        cache_key = self._cache_key(sources)
        if self.job.use_cache and self._patiently(lambda: self._reuse(cache_key)):
            return True
        self.folder.work.mkdir(parents=True)
        if sum(file.size for file in sources.values()) > disk.room(self.folder.root):
            raise disk_full()
        for path, file in sources.items():
            with path.open("wb") as copy:
                copy.writelines(self._stored(file.blob))
        launcher.warm_up(self._called_off)
        budget = Budget(self.settings, self.folder.root)
        launcher.run(self._order(ticket), budget.enforce, self._called_off)
        report = self._report()
        return self._patiently(lambda: self._publish(report, cache_key))

    def _called_off(self) -> bool:
        return self._heartbeat.lost or self._shutting_down()

    def _stored(self, blob: str) -> Iterator[memoryview]:
        for chunk in self.service.artifacts.verified(blob):
            if self._called_off():
                raise Interrupted
            yield chunk

    def _sources(self) -> dict[Path, Record]:
        """The job's files, by where each goes in its folder."""
        with self.engine.connect() as connection:
            found = files.of_job(connection, self.job.project_id, self.job)
        return {getattr(self.folder, name.removesuffix("_id")): row for name, row in found.items()}

    def _cache_key(self, sources: dict[Path, Record]) -> str:
        machine = self.machine
        hardware = [cpu_name(), len(machine.cpus), machine.devices[self.job.device]]
        software = [machine.versions, machine.formats, self.settings.custom_ops]
        # A blob's key holds its project, so projects never share an entry.
        content = {path.name: file.blob for path, file in sources.items()}
        described = json.dumps([content, self.job.options, hardware, software], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def _reuse(self, cache_key: str) -> bool:
        query = select(jobs).filter_by(cache_key=cache_key).where(jobs.c.result_blob.is_not(None))
        with self.engine.connect() as connection:
            earlier = connection.execute(query.order_by(jobs.c.finished_at.desc()).limit(1)).first()
        if earlier is None:
            return False
        source = earlier.cached_from or earlier.id
        # Its files may be gone or damaged by now. The job then runs after all.
        with suppress(Damaged, IntegrityError, ValidationError):
            report = Report.model_validate_json(self.service.artifacts.read(earlier.report_blob))
            for _ in self._stored(earlier.result_blob):
                pass
            self._heartbeat.note(f"Job {source} was the same, so its result is used again.")
            self._heartbeat.beat()
            names = ("cache_key", "report_blob", "result_blob", "result_size")
            outputs = {name: getattr(earlier, name) for name in names}
            return transitions.succeed(self.engine, self.job, report, cached_from=source, **outputs)
        return False

    def _order(self, ticket: Path) -> Assignment:
        cache = self.settings.folder("tuning") / self.job.project_id
        cache.mkdir(exist_ok=True)
        return Assignment(
            folder=self.folder.root,
            ticket=ticket,
            cache=cache,
            options=self.job.options,
            limits=self.settings.limits,
            custom_ops=self.settings.custom_ops,
            gpu=self.job.device == "cuda",
            confine=self.settings.sandbox != "off",
            readable=[Path(path).resolve() for path in self.settings.sandbox_read_paths],
            hidden=_private_paths(self.settings, self.service.artifacts.folder),
        )

    def _report(self) -> Report:
        try:
            if self.folder.problem.exists():
                problem = Problem.model_validate_json(_read(self.folder.problem))
                raise Failure(problem.code[:64], problem.message[:4000])
            report = Report.model_validate_json(_read(self.folder.report))
        except ValidationError as error:
            raise Failure("crashed", f"The job left a malformed report: {error}"[:4000]) from None
        if not self.job.options["dry_run"] and report.verification is None:
            raise Failure("verification_failed", "The job left a result that was not checked.")
        return report

    def _publish(self, report: Report, cache_key: str) -> bool:
        self._heartbeat.beat()
        if self._heartbeat.lost:
            return False
        paths = {"report_blob": self.folder.report}
        outputs: dict[str, Any] = {"cache_key": cache_key}
        if not self.job.options["dry_run"]:
            paths["result_blob"] = self.folder.result
            outputs["result_size"] = _plain_size(self.folder.result)
        with ExitStack() as pins:
            for column, path in paths.items():
                stored = blobs.stored(self.service, self.job.project_id, path, sha256_of(path))
                outputs[column] = pins.enter_context(stored)
            return transitions.succeed(self.engine, self.job, report, **outputs)

    def _give_up(self, failure: Failure) -> bool:
        if failure.code == "crashed" and disk.room(self.folder.root.parent) < 0:
            failure = disk_full()
        if not failure.passing:
            return self._end(transitions.fail, failure.code, str(failure))
        delay = self.settings.lease_seconds / 6 * self.job.attempts
        attempts = self.settings.max_attempts
        return self._end(transitions.retry, failure.code, str(failure), attempts, delay)

    def _end(self, transition: Callable[..., bool], *arguments: object) -> bool:
        self._heartbeat.take_log()
        remove(self.folder.root)  # It may be what has filled the disk that the database needs.
        self._patiently(self._heartbeat.beat)
        return self._patiently(lambda: transition(self.engine, self.job, *arguments))

    def _patiently(self, step: Callable[[], T]) -> T:
        """Wait for a database that is restarting, rather than throw the work away."""
        while True:
            try:
                return step()
            except OperationalError as error:
                if self._shutting_down() or (is_full(error) and self.folder.root.exists()):
                    raise
                time.sleep(0.5)


def _as_failure(error: Exception, context: dict[str, Any]) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, Refusal):
        return Failure(error.code, str(error), passing=error.status >= 500)
    if disk.ran_out(error) or is_full(error):
        return disk_full()
    log.error("The attempt failed", exc_info=error, extra=context)
    return Failure("internal_error", "The worker failed. Its log has the cause.", passing=True)


def _plain_size(path: Path) -> int:
    """The job is not trusted: a link that it left could lead the worker to any file."""
    with suppress(FileNotFoundError):
        found = path.lstat()
        if stat.S_ISREG(found.st_mode):
            return found.st_size
    raise Failure("crashed", f"The job ended without leaving {path.name} as a plain file.")


def _read(path: Path) -> bytes:
    if _plain_size(path) > _MAX_REPORT_BYTES:
        raise Failure("limit_exceeded", "The job's report is past the limit of 256 MiB.")
    return path.read_bytes()


def _private_paths(settings: Settings, artifacts: Path | None) -> list[Path]:
    """What a job must not read, even if it lies among Python's own files."""
    paths = [settings.data_dir, settings.lock_dir, Path(".env")]
    paths += filter(None, [artifacts, env_file()])
    paths += [Path(value) for name, value in os.environ.items() if name.endswith("_TOKEN_FILE")]
    if settings.database.startswith("sqlite"):
        paths += [Path(f"{make_url(settings.database).database}{end}") for end in ("", "-wal")]
    return [path.resolve() for path in paths]
