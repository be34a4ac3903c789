"""`fastest` against AOTInductor and `torch.compile`, both at max-autotune, for one model."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import graphlathe
from benchmarks.models import exported
from benchmarks.rivals import DTYPES, Autocast
from graphlathe.archive.reader import read
from graphlathe.bundles.flatten import flatten
from graphlathe.jobs import entries
from graphlathe.support.float32 import float32_math
from graphlathe.timing.measure import interleave, paired

COLUMNS = [
    *("Model", "Batch", "Precision", "AOTI ms", "torch.compile ms", "Ours ms", "Over best peer"),
    *("95% interval", "Delivered", "Error", "Job s", "Candidates, ms"),
]


def _peer(path: Path, device: str, precision: str) -> tuple[torch.nn.Module, Any]:
    flat = flatten(read(path, device=device).program).program
    module, inputs = flat.module(check_guards=False), flat.example_inputs[0]
    lowers = precision in ("bf16", "fp16")
    return Autocast(module, device, DTYPES[precision]) if lowers else module, inputs


def _package(package: str, path: Path, device: str, precision: str) -> None:
    """With frozen weights and autotuning."""
    with torch.no_grad(), float32_math(*[precision == "tf32"] * 2):
        torch._inductor.aoti_compile_and_package(
            torch.export.export(*_peer(path, device, precision)),
            package_path=package,
            inductor_configs={"freezing": True, "max_autotune": device == "cuda"},
        )


def _compiled(path: Path, device: str, precision: str) -> partial[Any]:
    """The same, with CUDA graphs."""
    module, inputs = _peer(path, device, precision)
    compiled = torch.compile(module, mode="max-autotune" if device == "cuda" else None)
    frozen = torch._inductor.config.patch(freezing=True)
    with torch.no_grad(), float32_math(*[precision == "tf32"] * 2), frozen:
        for _ in range(3):
            compiled(*inputs)
    return partial(compiled, *inputs)


def _fill_the_cache(*peer: Any) -> None:
    _compiled(*peer)


def compare(
    name: str, batch: int, precision: str, device: str, alone: Callable[[], None]
) -> dict[str, Any]:
    """`alone` returns once nothing else is running."""
    path, began = exported(name, batch), time.perf_counter()
    # On a CPU, this is a rehearsal: it builds what a GPU would race.
    limited = {} if device == "cuda" else {"runtimes": ["torch", "aoti"], "tuning_seconds": 0}
    peer = path, device, precision
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
    ):
        package = f"{folder}/peer.pt2"
        builds = [pool.submit(_package, package, *peer), pool.submit(_fill_the_cache, *peer)]
        result = graphlathe.optimize(
            path, target=device, format="fastest", precision=precision, **limited
        )
        seconds, report = time.perf_counter() - began, result.report
        for build in builds:
            build.result()
        ahead = torch._inductor.aoti_load_package(package)
    raced = [
        f"{entries.describe(c)}: {f'{c.latency.median_ms:.3f}' if c.latency else c.failure}"
        for c in report.candidates
    ]
    print(*raced, f"{seconds:.0f} s", sep="\n", flush=True)
    program = read(path, device=device).program
    args, kwargs = program.example_inputs
    with torch.no_grad(), float32_math(*[precision == "tf32"] * 2):
        compiled = _compiled(*peer)
        calls = [
            partial(result.module(), *args, **kwargs),
            partial(ahead, *compiled.args),
            compiled,
        ]
        alone()
        ours, *theirs = interleave(calls, device, 1, rounds=(15, 300), warmup=5)
    timing = paired(min(theirs, key=statistics.median), ours)
    winner = next(found for found in report.candidates if found.delivered)
    cells = [
        *(name, batch, precision, *map(statistics.median, (*theirs, ours)), timing.speedup),
        *("{:.2f} to {:.2f}".format(*timing.interval), entries.describe(winner)),
        *(f"{winner.max_error:.0e}", round(seconds), "; ".join(raced)),
    ]
    return dict(zip(COLUMNS, cells, strict=True))
