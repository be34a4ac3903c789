"""`fastest` against AOTInductor and `torch.compile`, both at max-autotune, for one model."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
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


def peers(program: torch.export.ExportedProgram, device: str, precision: str) -> list[Callable]:
    """Both with frozen weights and autotuning; `torch.compile` adds CUDA graphs."""
    flat = flatten(program).program
    module, inputs = flat.module(check_guards=False), flat.example_inputs[0]
    if precision in ("bf16", "fp16"):
        module = Autocast(module, device, DTYPES[precision])
    tunes = device == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        package = torch._inductor.aoti_compile_and_package(
            torch.export.export(module, inputs),
            package_path=f"{folder}/peer.pt2",
            inductor_configs={"freezing": True, "max_autotune": tunes},
        )
        ahead = torch._inductor.aoti_load_package(package)
    compiled = torch.compile(module, mode="max-autotune" if tunes else None)
    with torch._inductor.config.patch(freezing=True):
        for _ in range(3):
            compiled(*inputs)
    return [partial(ahead, *inputs), partial(compiled, *inputs)]


def compare(
    name: str, batch: int, precision: str, device: str, alone: Callable[[], None]
) -> dict[str, Any]:
    """`alone` returns once nothing else is running."""
    path, began = exported(name, batch), time.perf_counter()
    # On a CPU, this is a rehearsal: it builds what a GPU would race.
    limited = {} if device == "cuda" else {"runtimes": ["torch", "aoti"], "tuning_seconds": 0}
    result = graphlathe.optimize(
        path, target=device, format="fastest", precision=precision, **limited
    )
    seconds, report = time.perf_counter() - began, result.report
    raced = [
        f"{entries.describe(c)}: {f'{c.latency.median_ms:.3f}' if c.latency else c.failure}"
        for c in report.candidates
    ]
    print(*raced, f"{seconds:.0f} s", sep="\n", flush=True)
    program = read(path, device=device).program
    args, kwargs = program.example_inputs
    with torch.no_grad(), float32_math(*[precision == "tf32"] * 2):
        calls = [partial(result.module(), *args, **kwargs), *peers(program, device, precision)]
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
