"""The worker's side of `template`: starts a job's subprocess and holds it to its limits."""

import os
import signal
import site
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphlathe.catalog.runtimes import RUNTIMES
from graphlathe.support.forks import ForkServer, ServerDied
from graphlathe_app.errors import StorageFull
from graphlathe_workers.job_folder import DISK_FULL, TURN_LOST, Assignment

# Only these reach a job. Everything else in the worker's environment may be a secret.
_PASSED_NAMES = {"PATH", "HOME", "LANG", "TZ", "PYTHONPATH", "CC", "CXX", "ATEN_CPU_CAPABILITY"}
_PASSED_PREFIXES = ("LC_", "LD_", "OMP_", "GOMP_", "KMP_", "MKL_", "ONEDNN_", "DNNL_", "CUDA_")
_TICK = 0.2


class Failure(Exception):
    """Why an attempt gave no result. If `passing`, another attempt might."""

    def __init__(self, code: str, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.code, self.passing = code, passing


def disk_full() -> Failure:
    return Failure(StorageFull.code, "The worker's disk is full.", passing=True)


class Interrupted(Exception):
    """The attempt was called off."""


def _environment(gpu: str | None) -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES)
    }
    passed |= {r.variable: str(r.python.parents[1]) for r in RUNTIMES.values() if r.kept_apart}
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
        self, order: Assignment, enforce: Callable[[int], None], called_off: Callable[[], bool]
    ) -> None:
        """Run a job until it and all that it started have ended. Raises unless it exits cleanly.

        `enforce` is called with its process id all along, and raises to end it.
        """
        template = self.warm_up(called_off)
        with self._surviving():
            pid = template.start(order.model_dump_json())
            try:
                while (code := template.ended.pop(pid, None)) is None:
                    if called_off():
                        raise Interrupted
                    enforce(pid)
                    template.listen(_TICK)
            except BaseException:
                template.kill(pid)
                raise
        if code == DISK_FULL:
            raise disk_full()
        if code == TURN_LOST:
            raise Failure("worker_lost", "The worker stopped answering.", passing=True)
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
