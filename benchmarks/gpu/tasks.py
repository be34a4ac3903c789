"""Runs tasks in processes side by side, and pauses all the others while one is timing."""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from graphlathe.support.wording import root_cause

_WANTS_QUIET = "quiet"
_LONGEST_QUIET = 300


@dataclass
class Task:
    name: str
    run: Callable[..., Any]
    # Then it is passed `alone`, which returns once nothing else is running.
    times: bool = False


@dataclass
class Failed:
    reason: str


def outcomes(tasks: list[Task], logs: Path, seconds: float) -> Iterator[tuple[Task, Any]]:
    """As each ends. What has not ended after `seconds` has `Failed`."""
    context, deadline = get_context("spawn"), time.monotonic() + seconds
    waiting, running = [*tasks], dict[Any, tuple[Task, psutil.Process]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < len(os.sched_getaffinity(0)):
                task, (near, far) = waiting.pop(0), context.Pipe()
                process = context.Process(target=_work, args=(task, far, logs))
                process.start()
                far.close()
                running[near] = task, psutil.Process(process.pid)
            for pipe in wait(running, deadline - time.monotonic())[:1]:
                task, process = running.pop(pipe)
                if (outcome := _next_from(pipe)) == _WANTS_QUIET:
                    paused = _signal([other for _, other in running.values()], "suspend")
                    pipe.send(None)
                    outcome = _next_from(pipe)
                    _signal(paused, "resume", with_children=False)
                _signal([process], "kill")
                yield task, outcome
        for task in [*(task for task, _ in running.values()), *waiting]:
            yield task, Failed("there was no time left for it")
    finally:
        _signal([process for _, process in running.values()], "kill")


def _next_from(pipe: Connection) -> Any:
    try:
        return pipe.recv() if pipe.poll(_LONGEST_QUIET) else Failed("it hung while timing")
    except EOFError:
        return Failed("its process died")


def _signal(
    processes: list[psutil.Process], how: str, with_children: bool = True
) -> list[psutil.Process]:
    reached = []
    for process in processes:
        family = [process]
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True) if with_children else []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                getattr(member, how)()
                reached.append(member)
    return reached


def _work(task: Task, pipe: Connection, logs: Path) -> None:
    with (logs / f"{task.name}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)

    def alone() -> None:
        pipe.send(_WANTS_QUIET)
        pipe.recv()

    try:
        outcome = task.run(alone) if task.times else task.run()
    except Exception as error:
        traceback.print_exc()
        outcome = Failed(root_cause(error))
    print(flush=True)
    pipe.send(outcome)
