"""A process that imports torch and the engine once, then forks a fresh copy of itself for each job.

It holds no credentials and never sees a program. It starts neither CUDA nor OpenMP, which do not
survive a fork. It reads an `Order` a line, and answers with the fork's id and then its exit code.
An empty line ends the job, and the end of the input, when the worker dies, ends everything.
"""

import faulthandler
import gc
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from graphlathe_workers import job
from graphlathe_workers.job_folder import Order

# What every job would import on its way. A name that a torch release lacks only costs time.
_PRELOADED = (
    "graphlathe.engine",
    "graphlathe.runtimes.pt2",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch._functorch.partitioners",
    "torch._inductor.codecache",
    "torch.export._trace",
    "torch.utils.flop_counter",
)


def main() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # What an import prints must not pass for an answer.
    # Torch's compiler modules may query a GPU as they load, and that would start CUDA.
    for name in _PRELOADED[:1] if os.environ.get("CUDA_VISIBLE_DEVICES") else _PRELOADED:
        with suppress(ImportError):  # The job then says what is missing.
            import_module(name)
    gc.freeze()  # Collections in a fork would otherwise copy every page.
    exits, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)

    os.write(answers, b"0\n")
    with open(0, "rb", buffering=0, closefd=False) as orders:
        for line in iter(orders.readline, b""):
            if not line.strip():
                continue
            if (pid := os.fork()) == 0:
                _become_job(line, [answers, exits, wake])
            try:
                os.write(answers, b"%d\n" % pid)
                status = _wait(pid, exits)
            finally:
                kill_group(pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1] if status is None else status)
            os.write(answers, b"%d\n" % code)


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _wait(pid: int, exits: int) -> int | None:
    """The job's status, or None if it had to be killed because the worker spoke or died."""
    while 0 not in select.select([0, exits], [], [])[0]:
        os.read(exits, 64)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return status
    os.kill(pid, signal.SIGKILL)
    return None


def _become_job(line: bytes, inherited: list[int]) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in inherited:
            os.close(descriptor)
        faulthandler.enable()
        job.run(Order.model_validate_json(line))
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        main()
    os._exit(0)  # Unloading torch takes a second and saves nothing.
