"""`--target cuda --format fastest` against AOTInductor and `torch.compile` at max-autotune.

python -m benchmarks.gpu [--batch N] [--precision tf32|fp16|bf16] [MODEL ...]
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import graphlathe
from benchmarks.common import print_header
from benchmarks.models import exported
from benchmarks.peers import arguments, print_table
from benchmarks.rivals import DTYPES, Autocast
from graphlathe.archive.reader import read
from graphlathe.bundles.flatten import flatten
from graphlathe.jobs import entries
from graphlathe.support.float32 import float32_math
from graphlathe.timing.measure import interleave, paired


def peers(program: torch.export.ExportedProgram, given: argparse.Namespace) -> dict[str, Callable]:
    """Both with frozen weights and autotuning; `torch.compile` adds CUDA graphs."""
    flat = flatten(program).program
    module, inputs = flat.module(check_guards=False), flat.example_inputs[0]
    if given.precision in ("bf16", "fp16"):
        module = Autocast(module, given.device, DTYPES[given.precision])
    with tempfile.TemporaryDirectory() as folder:
        package = torch._inductor.aoti_compile_and_package(
            torch.export.export(module, inputs),
            package_path=f"{folder}/peer.pt2",
            inductor_configs={"freezing": True, "max_autotune": True},
        )
        ahead = torch._inductor.aoti_load_package(package)
    torch.compiler.reset()
    compiled = torch.compile(module, mode="max-autotune")
    with torch._inductor.config.patch(freezing=True):
        for _ in range(3):
            compiled(*inputs)
    return {"AOTI": partial(ahead, *inputs), "torch.compile": partial(compiled, *inputs)}


def compare(name: str, given: argparse.Namespace) -> dict[str, Any]:
    path = exported(name, batch=given.batch)
    result = graphlathe.optimize(
        path,
        target=given.device,
        format="fastest",
        precision=given.precision,
        tuning_seconds=given.tuning_seconds,
    )
    program = read(path, device=given.device).program
    args, kwargs = program.example_inputs
    with torch.no_grad(), float32_math(*[given.precision == "tf32"] * 2):
        others = peers(program, given)
        calls = [partial(result.module(), *args, **kwargs), *others.values()]
        ours, *theirs = interleave(calls, given.device, given.seconds, rounds=(15, 1000))
    timing = paired(min(theirs, key=statistics.median), ours)
    winner = next(found for found in result.report.candidates if found.delivered)
    return {
        "Model": name,
        **{f"{peer} ms": statistics.median(own) for peer, own in zip(others, theirs, strict=True)},
        "Ours ms": timing.after.median_ms,
        "Delivered": entries.describe(winner),
        "Over best peer": timing.speedup,
        "95% interval": "{:.2f} to {:.2f}".format(*timing.interval),
        "Error": f"{winner.max_error:.0e}",
    }


def main() -> None:
    given = arguments(__doc__, [*DTYPES, "tf32"])
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    given.device = "cuda"
    print_header()
    print(f"{torch.cuda.get_device_name()}, batch {given.batch}, precision {given.precision}\n")
    print_table(given.models, partial(compare, given=given))


if __name__ == "__main__":
    main()
