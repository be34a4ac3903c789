"""What a job's subprocess does: confine itself, run the engine and leave the outcome in files."""

import json
import logging
import os
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
import zipfile
from contextlib import suppress
from pathlib import Path

import graphlathe
from graphlathe.resources import Problem
from graphlathe_app import disk
from graphlathe_workers import sandbox
from graphlathe_workers.job_folder import DISK_FULL, TURN_LOST, Assignment, JobFolder, unexpired


def run(order: Assignment) -> None:
    folder = JobFolder(order.folder)
    with folder.progress.open("a", buffering=1) as progress:
        try:
            _isolate(order, folder)
            threading.Thread(target=_end_with_turn, args=[order.ticket], daemon=True).start()
            result = graphlathe.optimize(
                folder.program.name,
                folder.work / "output",
                progress=lambda *state: print(json.dumps(state), file=progress),
                limits=order.limits,
                custom_ops=order.custom_ops,
                **folder.given(),
                **order.options,
            )
            if result.path is not None:
                _pack(Path(result.path), folder.result)
            folder.report.write_text(result.report.model_dump_json())
        except Exception as error:
            if disk.ran_out(error):  # So it may not be able to leave a file that says so.
                os._exit(DISK_FULL)
            folder.problem.write_text(_explain(error).model_dump_json())


def _isolate(order: Assignment, folder: JobFolder) -> None:
    os.setsid()
    sandbox.die_with_parent(signal.SIGKILL)
    with folder.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # When memory runs out, the kernel should pick us, not the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")

    os.chdir(folder.root)
    scratch = folder.work / "scratch"
    scratch.mkdir()
    tempfile.tempdir = str(scratch)
    os.environ.update(
        HOME=str(scratch),
        TMPDIR=str(scratch),
        TORCHINDUCTOR_CACHE_DIR=str(scratch / "inductor"),
        GRAPHLATHE_CACHE_DIR=str(order.cache),
    )
    writable = [folder.work, order.cache]
    if order.gpu:
        writable += [*Path("/dev").glob("nvidia*"), Path("/dev/dxg")]
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if order.confine:
        sandbox.confine([folder.root, *order.readable], writable, order.hidden, order.gpu)

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", stream=sys.stderr)
    logging.getLogger("graphlathe").setLevel(logging.INFO)


def _end_with_turn(ticket: Path) -> None:
    """A stopped worker enforces no limit, and another takes the cores."""
    while unexpired(ticket):
        time.sleep(0.5)
    os._exit(TURN_LOST)


def _pack(output: Path, target: Path) -> None:
    if output.is_file():
        output.rename(target)
        return
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as bundle:
        for path in sorted(filter(Path.is_file, output.rglob("*"))):
            bundle.write(path, path.relative_to(output))


def _explain(error: Exception) -> Problem:
    message = str(error).encode(errors="replace").decode()
    refused = "can't allocate memory" in message or "out of memory" in message
    if isinstance(error, MemoryError) or refused:
        return Problem(code="out_of_memory", message=f"The job ran out of memory. {message}")
    if isinstance(error, graphlathe.GraphlatheError):
        return Problem(code=error.code, message=message)
    traceback.print_exception(error)
    return Problem(code="crashed", message=f"{type(error).__name__}: {message}")
