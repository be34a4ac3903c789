"""Converts programs and first runs them in other processes.

Compilers and runtimes crash and hang, and that must cost one candidate rather than the job.
It also lets conversions share the cores, and gives each runtime's memory a clean measurement.
One process imports the libraries and forks a child for each step.
"""

import logging
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch.export import ExportedProgram

from graphlathe.archive.reader import read
from graphlathe.errors import GraphlatheError
from graphlathe.limits import Limits

log = logging.getLogger("graphlathe")

# Only for a hang: a large model takes minutes to compile.
STEP_SECONDS = 3600
_MOST_AT_ONCE = 4
_MEMORY_PER_WEIGHT_BYTE = 6
_MEMORY_PER_PROCESS = 1 << 30


class Outcome(BaseModel):
    seconds: float = 0
    peak_memory_bytes: int | None = None
    failure: str | None = None


class Order(BaseModel):
    """One conversion of a flat program, and the ways in which to run what it makes."""

    format: Literal["aoti", "onnx", "pt2"]
    program: Path
    inputs: Path
    folder: Path
    settings: dict[str, Any] = {}
    runs: list[dict[str, Any]]

    def outcome_path(self, run: int | None) -> Path:
        return self.folder.with_name(f"{self.folder.name}.{run}.json")


class _Batch(BaseModel):
    orders: list[Order]
    threads: int
    at_once: int
    step_seconds: float
    custom_ops: list[str]
    path: list[str]


def fulfil(
    orders: Sequence[Order], custom_ops: Sequence[str] = (), alone: bool = False
) -> list[list[Outcome]]:
    """For each order, the outcome of each run, with the conversion's time and failure included.

    `alone` is for conversions that time kernels, and so need the machine to themselves.
    """
    if not orders:
        return []
    batch = _Batch(
        orders=list(orders),
        threads=torch.get_num_threads(),
        at_once=1 if alone else _room_for(orders),
        step_seconds=STEP_SECONDS,
        custom_ops=list(custom_ops),
        path=sys.path,
    )
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            output, _ = process.communicate(batch.model_dump_json().encode())
        finally:
            process.terminate()
    log.debug("%s", output.decode(errors="replace")[-20_000:])
    lost = Outcome(failure=f"the build process {_ending(process.returncode)}")

    def outcome(order: Order, run: int) -> Outcome:
        made, ran = (_stored(order.outcome_path(step)) or lost for step in (None, run))
        if made.failure:
            return made
        return ran.model_copy(update={"seconds": made.seconds + ran.seconds})

    return [[outcome(order, run) for run in range(len(order.runs))] for order in orders]


def reason(error: BaseException) -> str:
    """The root cause in a line. Exporters wrap it in pages of advice."""
    while error.__cause__ and not isinstance(error, GraphlatheError):
        error = error.__cause__
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, GraphlatheError) else f"{type(error).__name__}: {text}"


def _room_for(orders: Sequence[Order]) -> int:
    weights = max(order.program.stat().st_size for order in orders)
    each = _MEMORY_PER_PROCESS + _MEMORY_PER_WEIGHT_BYTE * weights
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(_MOST_AT_ONCE, torch.get_num_threads(), memory // 2 // each))


def _stored(path: Path) -> Outcome | None:
    return Outcome.model_validate_json(path.read_bytes()) if path.exists() else None


def _ending(code: int | None) -> str:
    if code and code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"ended early, with exit status {code}"


def _runtime(order: Order) -> Any:
    return import_module(f"graphlathe.runtimes.{order.format}")


def _read(batch: _Batch, order: Order) -> ExportedProgram:
    # The upload has met the job's limits already.
    roomy = Limits(**{**dict.fromkeys(Limits.model_fields, 2**50), "nesting": Limits().nesting})
    return read(order.program, limits=roomy, custom_ops=batch.custom_ops).program


def _convert(batch: _Batch, order: Order) -> Outcome:
    order.folder.mkdir(parents=True, exist_ok=True)
    began = time.perf_counter()
    if order.format != "pt2":
        _runtime(order).convert(_read(batch, order), order.folder, order.settings)
    return Outcome(seconds=time.perf_counter() - began)


def _run(batch: _Batch, order: Order, details: dict[str, Any]) -> Outcome:
    inputs = torch.load(order.inputs, weights_only=True)
    for module in filter(lambda name: "::" not in name, batch.custom_ops):
        import_module(module)
    before, began = _resident("VmRSS"), time.perf_counter()
    if order.format == "pt2":
        call = _flat_call(_read(batch, order))
    else:
        call = _runtime(order).start(order.folder, details)
    with torch.no_grad():
        for _ in range(2):
            call(list(inputs))
    seconds = time.perf_counter() - began
    if details.get("device") == "cuda":
        torch.cuda.synchronize()
        # Only torch's own allocations can be seen.
        peak = None if order.format == "onnx" else torch.cuda.max_memory_allocated()
    else:
        peak = _resident("VmHWM") - before if before else None
    return Outcome(seconds=seconds, peak_memory_bytes=peak)


def _flat_call(program: ExportedProgram) -> Callable[[list[Any]], Any]:
    module = program.module()

    def call(leaves: list[Any]) -> Any:
        args, kwargs = program.call_spec.in_spec.unflatten(leaves)
        return module(*args, **kwargs)

    return call


def _resident(field: str) -> int:
    status = Path("/proc/self/status")
    found = status.exists() and re.search(rf"{field}:\s*(\d+) kB", status.read_text())
    return int(found[1]) * 1024 if found else 0


def _child(work: Callable[[], Outcome], threads: int, path: Path) -> None:
    torch.set_num_threads(threads)
    try:
        outcome = work()
    except Exception as error:  # Compilers raise every kind.
        logging.exception("the step failed")
        outcome = Outcome(failure=reason(error))
    path.write_text(outcome.model_dump_json())


def _serve(batch: _Batch) -> None:
    sys.path[:] = batch.path
    for order in filter(lambda order: order.format != "pt2", batch.orders):
        with suppress(Exception):  # The conversion meets the same error, and reports it.
            _runtime(order).prepare()
    fork = multiprocessing.get_context("fork")
    waiting: list[tuple[Order, int | None]] = [(order, None) for order in batch.orders]
    running: dict[Any, tuple[Order, int | None, float]] = {}
    parent = os.getppid()
    try:
        while (waiting or running) and os.getppid() == parent:
            while waiting and len(running) < batch.at_once:
                order, run = waiting.pop(0)
                work = partial(_convert, batch, order)
                if run is not None:
                    work = partial(_run, batch, order, order.runs[run])
                child = fork.Process(
                    None, _child, args=(work, batch.threads, order.outcome_path(run))
                )
                child.start()
                running[child] = (order, run, time.monotonic() + batch.step_seconds)
            multiprocessing.connection.wait([child.sentinel for child in running], timeout=1)
            for child, (order, run, deadline) in list(running.items()):
                if (late := child.is_alive()) and time.monotonic() < deadline:
                    continue
                child.kill()
                child.join()
                del running[child]
                if (outcome := _stored(order.outcome_path(run))) is None:
                    step = "its conversion" if run is None else "its first run"
                    fate = f"hung for {batch.step_seconds:g} s" if late else _ending(child.exitcode)
                    outcome = Outcome(failure=f"{step} {fate}")
                    order.outcome_path(run).write_text(outcome.model_dump_json())
                if run is None and not outcome.failure:
                    waiting += [(order, index) for index in range(len(order.runs))]
    finally:
        for child in running:
            child.kill()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    _serve(_Batch.model_validate_json(sys.stdin.buffer.read()))
    os._exit(0)  # Unloading torch takes a second.
