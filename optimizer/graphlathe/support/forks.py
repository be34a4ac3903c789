"""A process that imports the libraries once, and forks a fresh copy of itself for each task.

The server must start neither CUDA nor OpenMP, which do not survive a fork. It reads a task a line,
or `kill PID`. It answers a task with the fork's id, and later with that id and the exit code. The
end of its input, when its owner dies, ends everything.
"""

import faulthandler
import gc
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn


class ServerDied(Exception):
    """The forks that it had started are lost."""


class ForkServer:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], **popen: Any) -> None:
        """`command` is a module that calls `serve`, and its arguments."""
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", *command], env=env, **pipes, **popen
        )
        self.ready = False
        # The exit codes that `listen` has heard, by id.
        self.ended: dict[int, int] = {}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, task: str) -> int:
        self._say(task)
        while not (pid := self.listen(None)):
            pass
        return pid

    def kill(self, pid: int) -> None:
        """End a fork and its process group, and wait for that."""
        with suppress(ServerDied):
            self._say(f"kill {pid}")
            while pid not in self.ended:
                self.listen(None)
        if self.ended.pop(pid, None) is None:
            _kill_group(pid)

    def listen(self, seconds: float | None) -> int | None:
        """Wait for one answer. Returns the id, if it is that a fork has started."""
        answers = self._process.stdout
        assert answers is not None
        if not select.select([answers], [], [], seconds)[0]:
            return None
        if not (line := answers.readline()):
            raise ServerDied
        self.ready = True
        pid, *code = map(int, line.split())
        self.ended.update(zip([pid], code, strict=False))
        return None if code else pid

    def close(self, at_once: bool = False) -> None:
        """`at_once` is for a server without running forks, which it would leave behind."""
        if at_once or not self.ready:
            self._process.kill()
        self._process.communicate()

    def _say(self, line: str) -> None:
        assert self._process.stdin is not None
        data = f"{line}\n".encode()
        with suppress(BrokenPipeError):  # `listen` reports it.
            while data:
                data = data[self._process.stdin.write(data) :]


def ending(code: int) -> str:
    return (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    )


def serve(
    run: Callable[[bytes], None],
    preload: Callable[[], None] = lambda: None,
    before_each: Callable[[bytes], None] = lambda task: None,
) -> NoReturn:
    """`run` is called in the forks, and the other two in the server."""
    answers, running = os.dup(1), set[int]()
    os.dup2(2, 1)  # What an import prints must not pass for an answer.
    preload()
    exits, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    with suppress(BrokenPipeError, KeyboardInterrupt), open(0, "rb", buffering=0) as tasks:
        os.write(answers, b"0\n")
        while True:
            if exits in select.select([0, exits], [], [])[0]:
                os.read(exits, 64)
                while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    running.discard(ended[0])
                    _kill_group(ended[0])
                    os.write(answers, b"%d %d\n" % (ended[0], os.waitstatus_to_exitcode(ended[1])))
            elif not (line := tasks.readline()):
                break
            elif line.startswith(b"kill"):
                for pid in running & {int(line.split()[1])}:
                    os.kill(pid, signal.SIGKILL)
            elif pid := _fork_after(before_each, line):
                running.add(pid)
                os.write(answers, b"%d\n" % pid)
            else:
                _become(run, line, [answers, exits, wake])
    for pid in running:
        os.kill(pid, signal.SIGKILL)
        _kill_group(pid)
    os._exit(0)  # Unloading torch takes a second and saves nothing.


def _fork_after(prepare: Callable[[bytes], None], line: bytes) -> int:
    prepare(line)
    gc.freeze()  # Collections in a fork would otherwise copy every page.
    return os.fork()


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _become(run: Callable[[bytes], None], line: bytes, inherited: list[int]) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in inherited:
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        faulthandler.enable()
        run(line)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)
