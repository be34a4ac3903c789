"""The default result against the uploaded program, in a fresh process with stock torch.

    python -m benchmarks.speed [--batch N] [MODEL or SET ...]

glibc hands large freed blocks back to the system, and eager PyTorch then pays page faults for
them at every call. That costs the upload more than the result, so both are timed a second time
with the allocator keeping its memory.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.fresh import FRESH
from benchmarks.models import ZOO, exported
from graphlathe.report import Timing
from graphlathe.timing.measure import interleave, paired


def timings(upload: Path, result: Path) -> tuple[Timing, Timing]:
    programs = [torch.export.load(path) for path in (upload, result)]
    calls = [partial(program.module(), *programs[0].example_inputs[0]) for program in programs]
    stock = paired(*interleave(calls))
    torch.empty(31 * 2**20, dtype=torch.uint8)  # Freeing it raises glibc's thresholds to their cap.
    return stock, paired(*interleave(calls, seconds=1, rounds=(3, 200), warmup=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ZOO)
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    print_header()
    columns = ["Uploaded ms", "Result ms", "Speed-up (95%)", "Memory kept", "Error", "Job s"]
    print_columns(["Model", *columns])
    ratios = []
    for name in (each for given in options.names for each in FRESH.get(given, [given])):
        source = exported(name, options.batch)
        with tempfile.TemporaryDirectory() as folder:
            result = graphlathe.optimize(source, Path(folder, "result.pt2"))
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                stock, kept = fresh.submit(timings, source, result.path).result()
        ratios.append((stock.speedup, kept.speedup))
        print_row(
            [
                name,
                f"{stock.before.median_ms:.1f}",
                f"{stock.after.median_ms:.1f}",
                "{:.2f} ({:.2f} to {:.2f})".format(stock.speedup, *stock.interval),
                f"{kept.speedup:.2f}",
                f"{result.report.verification.max_error:.0e}",
                f"{result.report.seconds:.0f}",
            ]
        )
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print_row(["Geometric mean", "", "", *means, "", ""])


if __name__ == "__main__":
    main()
