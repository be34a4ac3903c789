"""The worker's side of `template`: starts a job's subprocess and holds it to its limits."""

import os
import select
import signal
import site
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from pydantic import ByteSize

from graphlathe_workers.job_folder import Order
from graphlathe_workers.template import kill_group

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
        self._template: subprocess.Popen[bytes] | None = None

    @property
    def warm(self) -> bool:
        return self._template is not None and self._template.poll() is None

    def warm_up(self, called_off: Callable[[], bool]) -> None:
        if self.warm:
            return
        self.close()
        self._template = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "graphlathe_workers.template"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=_environment(self._gpu),
            start_new_session=True,  # Ctrl-C is for the worker, which stops in its own time.
        )
        while self._answer(_TICK) is None:
            if called_off():
                self.close()
                raise Interrupted

    def run(
        self, order: Order, seconds: float, memory: int, called_off: Callable[[], bool]
    ) -> None:
        """Run a job until it and all that it started have ended. Raises unless it exits cleanly."""
        self.warm_up(called_off)
        self._say(order.model_dump_json())
        pid, deadline = self._answer(None), time.monotonic() + seconds
        assert pid is not None
        try:
            while (code := self._answer(_TICK)) is None:
                if called_off():
                    raise Interrupted
                if time.monotonic() > deadline:
                    limit = f"{seconds:g} seconds (GRAPHLATHE_JOB_SECONDS)"
                    raise Failure("timeout", f"The job ran past its limit of {limit}.")
                if _uses_more(pid, memory):
                    limit = f"{ByteSize(memory).human_readable()} (GRAPHLATHE_JOB_MEMORY)"
                    raise Failure(
                        "out_of_memory", f"The job went past its memory limit of {limit}."
                    )
        except BaseException:
            kill_group(pid)
            with suppress(Failure):
                self._say("")
                self._answer(None)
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
            template.kill()
            template.communicate()

    def _say(self, line: str) -> None:
        if self._template and self._template.stdin:
            data = f"{line}\n".encode()
            with suppress(BrokenPipeError):  # `_answer` reports it.
                while data:
                    data = data[self._template.stdin.write(data) :]

    def _answer(self, seconds: float | None) -> int | None:
        if self._template and (answers := self._template.stdout):
            if not select.select([answers], [], [], seconds)[0]:
                return None
            if line := answers.readline():
                return int(line)
        self.close()
        raise Failure("killed", "The process that starts jobs has died.", passing=True)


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
