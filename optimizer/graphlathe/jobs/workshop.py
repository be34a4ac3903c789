"""Converts programs and first runs them in other processes.

Compilers and runtimes crash and hang, and that must cost one candidate rather than the job.
It also lets conversions share the cores, and gives each runtime's memory a clean measurement.
"""

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field

from graphlathe.archive.custom_ops import import_modules
from graphlathe.archive.reader import read
from graphlathe.backends.protocol import backend_of
from graphlathe.limits import ROOMY
from graphlathe.support.forks import ForkServer, ServerDied, ending, serve
from graphlathe.support.hardware import resident_memory, total_memory
from graphlathe.support.warm import warm_server
from graphlathe.support.wording import root_cause

# Only for a hang: a large model takes minutes to compile.
STEP_SECONDS = 3600
_MOST_AT_ONCE = 4
_MEMORY_PER_WEIGHT_BYTE = 6
_MEMORY_PER_PROCESS = 1 << 30


class Outcome(BaseModel):
    seconds: float = 0
    peak_memory_bytes: int | None = None
    failure: str | None = None


class Conversion(BaseModel):
    """A flat program, unless `folder` is filled already, and the ways to run what is there."""

    backend: str
    program: Path | None
    inputs: Path
    folder: Path
    settings: dict[str, Any] = {}
    runs: list[dict[str, Any]]


class _Step(BaseModel):
    """The conversion, or one of its runs."""

    conversion: Conversion
    run: int | None = None
    threads: int
    custom_ops: list[str]
    gpu: int | None
    env: dict[str, str]
    cwd: Path = Field(default_factory=Path.cwd)

    @property
    def path(self) -> Path:
        folder = self.conversion.folder
        return folder.with_name(f"{folder.name}.{self.run}.json")

    def outcome(self) -> Outcome:
        if not self.path.exists():
            return Outcome(failure="the build process died")
        return Outcome.model_validate_json(self.path.read_bytes())


def fulfil(
    conversions: Sequence[Conversion], custom_ops: Sequence[str] = ()
) -> list[list[Outcome]]:
    """For each conversion, the outcome of each run, with its own time and failure included."""
    if not conversions:
        return []
    threads = torch.get_num_threads()
    on_gpu = any(run.get("device") == "cuda" for each in conversions for run in each.runs)
    gpu = torch.cuda.current_device() if on_gpu else None
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    env |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    steps = [
        _Step(conversion=c, threads=threads, custom_ops=[*custom_ops], gpu=gpu, env=env)
        for c in conversions
    ]
    with suppress(ServerDied), warm_server(__name__, env) as server:
        # Those that time kernels need the machine to themselves.
        tuning = [step for step in steps if "autotune" in step.conversion.settings]
        others = [step for step in steps if step not in tuning]
        _work(server, tuning, 1)
        _work(server, others, _room_for(conversions, on_gpu))

    def total(made: Outcome, ran: Outcome) -> Outcome:
        whole = ran.model_copy(update={"seconds": made.seconds + ran.seconds})
        return made if made.failure else whole

    return [[total(step.outcome(), run.outcome()) for run in _runs(step)] for step in steps]


def _runs(step: _Step) -> list[_Step]:
    return [step.model_copy(update={"run": index}) for index in range(len(step.conversion.runs))]


def _work(server: ForkServer, waiting: list[_Step], at_once: int) -> None:
    running: dict[int, tuple[_Step, float]] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            step = waiting.pop(0)
            running[server.start(step.model_dump_json())] = step, time.monotonic() + STEP_SECONDS
        server.listen(0 if server.ended else 1)
        for pid, (step, deadline) in list(running.items()):
            if pid in server.ended:
                fate = ending(server.ended.pop(pid))
            elif time.monotonic() > deadline:
                server.kill(pid)
                fate = f"hung for {STEP_SECONDS:g} s"
            else:
                continue
            del running[pid]
            if not step.path.exists():
                what = "its conversion" if step.run is None else "its first run"
                step.path.write_text(Outcome(failure=f"{what} {fate}").model_dump_json())
            if step.run is None and not step.outcome().failure:
                waiting += _runs(step)


def _room_for(conversions: Sequence[Conversion], on_gpu: bool) -> int:
    weights = max((c.program.stat().st_size for c in conversions if c.program), default=0)
    each = _MEMORY_PER_PROCESS + _MEMORY_PER_WEIGHT_BYTE * weights
    memory = min(total_memory(), torch.cuda.mem_get_info()[0]) if on_gpu else total_memory()
    return max(1, min(_MOST_AT_ONCE, torch.get_num_threads(), memory // 2 // each))


def _convert(step: _Step) -> Outcome:
    order, began = step.conversion, time.perf_counter()
    order.folder.mkdir(parents=True, exist_ok=True)
    if order.program:
        program = read(order.program, limits=ROOMY, custom_ops=step.custom_ops).program
        settings = {**order.settings, "custom_ops": step.custom_ops}
        backend_of(order.backend).convert(program, order.folder, settings)
    return Outcome(seconds=time.perf_counter() - began)


def _run(step: _Step, details: dict[str, Any]) -> Outcome:
    inputs = torch.load(step.conversion.inputs, weights_only=True)
    import_modules(step.custom_ops)
    start = backend_of(step.conversion.backend).start
    before, began = resident_memory("VmRSS"), time.perf_counter()
    call = start(step.conversion.folder, {**details, "custom_ops": step.custom_ops})
    with torch.no_grad():
        for _ in range(2):
            call(list(inputs))
    seconds = time.perf_counter() - began
    if details.get("device") == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()  # Only torch's own allocations can be seen.
    else:
        peak = before and resident_memory("VmHWM") - before
    return Outcome(seconds=seconds, peak_memory_bytes=peak or None)


def _take(line: bytes) -> None:
    step = _Step.model_validate_json(line)
    os.environ.clear()
    os.environ.update(step.env)
    os.chdir(step.cwd)
    torch.set_num_threads(step.threads)
    try:
        if step.gpu is not None:
            torch.cuda.set_device(step.gpu)
        runs = step.conversion.runs
        outcome = _convert(step) if step.run is None else _run(step, runs[step.run])
    except Exception as error:  # Compilers raise every kind.
        logging.exception("the step failed")
        outcome = Outcome(failure=root_cause(error))
    step.path.write_text(outcome.model_dump_json())


def _prepare(line: bytes) -> None:
    # CUDA does not survive a fork, and a compiler's modules may start it as they load.
    if (step := _Step.model_validate_json(line)).gpu is None:
        with suppress(Exception):  # The conversion meets the same error, and reports it.
            backend_of(step.conversion.backend).prepare()


if __name__ == "__main__":
    serve(_take, before_each=_prepare)
