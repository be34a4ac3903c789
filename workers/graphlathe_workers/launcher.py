"""The worker's side of `template`: starts a job's subprocess and holds it to its limits."""

import os
import signal
import site
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from pydantic import ByteSize

from graphlathe.support.forks import ForkServer, ServerDied
from graphlathe_workers.job_folder import Assignment

# Only these reach a job. Everything else in the worker's environment may be a secret.
_PASSED_NAMES = {"PATH", "HOME", "LANG", "TZ", "PYTHONPATH", "CC", "CXX", "ATEN_CPU_CAPABILITY"}
_PASSED_PREFIXES = ("LC_", "LD_", "OMP_", "GOMP_", "KMP_", "MKL_", "ONEDNN_", "DNNL_", "CUDA_")
_TICK = 0.2


class Failure(Exception):
    """Why an attempt gave no result. If `passing`, another attempt might."""

    def __init__(self, code: str, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.code, self.passing = code, passing


class Interrupted(Exception):
    """The attempt was called off."""


def _environment(gpu: str | None) -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES)
    }
    return passed | {
        "CUDA_VISIBLE_DEVICES": gpu or "",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU must not start CUDA.
        "PYTHONUSERBASE": site.getuserbase(),
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool would need /dev/shm, which jobs would share.
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
    }


class Launcher:
    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._template: ForkServer | None = None

    @property
    def warm(self) -> bool:
        return self._template is not None and self._template.alive

    def warm_up(self, called_off: Callable[[], bool]) -> ForkServer:
        if self._template is None or not self.warm:
            self.close()
            # In a session of its own: Ctrl-C is for the worker, which stops in its own time.
            self._template = ForkServer(
                ["graphlathe_workers.template"], _environment(self._gpu), start_new_session=True
            )
        with self._surviving():
            while not self._template.ready:
                self._template.listen(_TICK)
                if called_off():
                    self.close()
                    raise Interrupted
        return self._template

    def run(
        self, order: Assignment, seconds: float, memory: int, called_off: Callable[[], bool]
    ) -> None:
        """Run a job until it and all that it started have ended. Raises unless it exits cleanly."""
        template = self.warm_up(called_off)
        with self._surviving():
            pid, deadline = template.start(order.model_dump_json()), time.monotonic() + seconds
            try:
                while (code := template.ended.pop(pid, None)) is None:
                    if called_off():
                        raise Interrupted
                    _enforce_limits(pid, deadline, seconds, memory)
                    template.listen(_TICK)
            except BaseException:
                template.kill(pid)
                raise
        if code == -signal.SIGKILL:
            message = (
                "The job's process was killed, most likely because the host ran out of memory."
            )
            raise Failure("killed", message, passing=True)
        if code:
            cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            raise Failure("crashed", f"The job's process ended with {cause}. See the job's log.")

    def close(self) -> None:
        if template := self._template:
            self._template = None
            template.close()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except ServerDied:
            self.close()
            raise Failure(
                "killed", "The process that starts jobs has died.", passing=True
            ) from None


def _enforce_limits(pid: int, deadline: float, seconds: float, memory: int) -> None:
    if time.monotonic() > deadline:
        limit = f"{seconds:g} seconds (GRAPHLATHE_JOB_SECONDS)"
        raise Failure("timeout", f"The job ran past its limit of {limit}.")
    if _uses_more(pid, memory):
        limit = f"{ByteSize(memory).human_readable()} (GRAPHLATHE_JOB_MEMORY)"
        raise Failure("out_of_memory", f"The job went past its memory limit of {limit}.")


def _uses_more(pid: int, limit: int) -> bool:
    """Whether the process and its descendants hold more than `limit` bytes of memory."""
    sizes = {}
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        for process in (leader, *leader.children(recursive=True)):
            with suppress(psutil.Error):
                sizes[process] = process.memory_info().rss
    if sum(sizes.values()) > limit:
        # Forks share pages. Counting each page once is slow, so it is done only now.
        for process in sizes:
            with suppress(psutil.Error, AttributeError):
                sizes[process] = process.memory_full_info().pss
    return sum(sizes.values()) > limit
