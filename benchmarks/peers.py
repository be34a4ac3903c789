"""Our result against the best of AOTInductor, ONNX Runtime and OpenVINO.

    python -m benchmarks.peers [--format NAME] [--batch N] [--precision bf16] [MODEL ...]

A model may also be a set of ten, such as `unseen`, or one of `benchmarks.sweep` at its own
batch size. The peers get the uploaded program, and are called bare: without the input checks that
our result pays for.
"""

import argparse
import os
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

os.environ.pop("OMP_WAIT_POLICY", None)  # Sleeping threads would handicap AOTInductor alone.

import torch

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.fresh import FRESH
from benchmarks.models import MODELS, ZOO, exported
from benchmarks.rivals import DTYPES, flat_program, rivals
from graphlathe.archive.reader import read
from graphlathe.checking.compare import relative_error
from graphlathe.checking.verify import BUDGETS
from graphlathe.jobs import entries
from graphlathe.report import Timing
from graphlathe.support.wording import root_cause
from graphlathe.timing import standings
from graphlathe.timing.measure import interleave, paired
from graphlathe.timing.turns import take_turns

NO_AUTOTUNE = "leave out the autotuned AOTInductor, which takes minutes for each model"


def peak_flops(dtype: torch.dtype) -> float:
    """The best that oneDNN does on dense convolutions that fit the caches."""
    rates = []
    for channels, size in ((128, 56), (256, 28), (256, 56)):
        layer = torch.nn.Conv2d(channels, channels, 3, bias=False, dtype=dtype).eval()
        x = torch.randn(2, channels, size, size, dtype=dtype).to(memory_format=torch.channels_last)
        weight = torch.ops.mkldnn._reorder_convolution_weight(
            layer.weight.detach(), [0, 0], [1, 1], [1, 1], 1, list(x.shape)
        )
        call = partial(
            torch.ops.mkldnn._convolution_pointwise,
            *(x, weight, None, [0, 0], [1, 1], [1, 1], 1, "none", [], ""),
        )
        work = 2 * 2 * (size - 2) ** 2 * layer.weight.numel()
        rates.append(work / min(interleave([call], seconds=0.5)[0]) * 1e3)
    return max(rates)


def source_of(name: str, batch: int) -> Path:
    if name in MODELS:
        return exported(name, batch)
    from benchmarks import architectures  # It imports every model library.

    return architectures.exported(name)


def matches(call: Callable[[], Any], expected: list[torch.Tensor], bound: float) -> bool:
    try:
        pairs = list(zip(expected, map(torch.as_tensor, call()), strict=True))
        return all(relative_error("", a, b.to(a.dtype)) <= bound for a, b in pairs)
    except Exception:  # A peer that fails is out, as one that is wrong.
        return False


def against_best(
    ours: Callable[[], Any], peers: list[tuple[str, Callable[[], Any]]], seconds: float
) -> tuple[Timing, str]:
    """Every peer that may be the best is timed with ours, and the lowest ratio counts."""
    if not peers:
        raise RuntimeError("no peer's outputs match the upload's")
    first = take_turns([call for _, call in peers], "cpu", seconds / 2, least=5)
    finalists = [peers[index] for index in standings.contenders(first)]
    calls = [*(call for _, call in finalists), ours]
    *theirs, own = take_turns(calls, "cpu", seconds * len(calls) / 2)
    timings = [
        (paired(times, own), name) for times, (name, _) in zip(theirs, finalists, strict=True)
    ]
    return min(timings, key=lambda found: found[0].speedup)


def build_peers(names: list[str], given: argparse.Namespace) -> None:
    """On all cores, before anything is timed. What fails here is reported in its row."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name in names:
            with suppress(Exception):
                each = rivals(source_of(name, given.batch), given.precision, given.autotune)
                pool.submit(deque, each, 0)


def compare(name: str, given: argparse.Namespace, peak: float) -> dict[str, Any]:
    path = source_of(name, given.batch)
    flat = flat_program(path)
    inputs = list(flat.example_inputs[0])
    with torch.no_grad():
        expected = flat.module()(*inputs)
    peers = [(peer, rival(inputs)) for peer, rival in rivals(path, given.precision, given.autotune)]
    bound = BUDGETS.get(given.precision, 1e-3)
    peers = [(peer, call) for peer, call in peers if matches(call, expected, bound)]
    result = graphlathe.optimize(
        path, format=given.format, precision=given.precision, tuning_seconds=given.tuning_seconds
    )
    report, (args, kwargs) = result.report, read(path).program.example_inputs
    timing, best = against_best(partial(result.module(), *args, **kwargs), peers, given.seconds)
    return {
        "Model": name,
        "Best peer": best,
        "Peer ms": timing.before.median_ms,
        "Ours ms": timing.after.median_ms,
        "Over best peer": timing.speedup,
        "95% interval": "{:.2f} to {:.2f}".format(*timing.interval),
        "Delivered": entries.describe(next(c for c in report.candidates if c.delivered)),
        "Peer of peak": f"{report.before.flops / timing.before.median_ms * 1e3 / peak:.0%}",
        "Error": f"{report.verification.max_error:.0e}",
        "Rolled back": ", ".join(step.name for step in report.passes if step.rolled_back),
        "Job s": round(report.seconds),
    }


def print_table(names: list[str], measure: Callable[[str], dict[str, Any]]) -> None:
    """A row as each model finishes, then the geometric means of the ratios."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for name in names:
        try:
            row = measure(name)
        except Exception as error:  # The other models' figures are still wanted.
            print_row([name, f"FAILED, and left out of the means: {root_cause(error)}"])
            continue
        if not columns:
            print_columns(list(row))
        print_row(
            f"{cell:.2f}" if isinstance(cell, float) else cell or "-" for cell in row.values()
        )
        for column, cell in row.items():
            columns[column] += [] if cell is None else [cell]
    means = {
        column: f"{statistics.geometric_mean(cells):.2f}"
        for column, cells in columns.items()
        if column.startswith("Over") and cells
    }
    print_row(({"Model": "Geometric mean"} | means).get(column, "") for column in columns)
    print(f"\nLowest ratio to the best peer: {min(columns['Over best peer'], default=0):.2f}")


def arguments(description: str | None, precisions: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=list(ZOO))
    parser.add_argument("--format", default="fastest")
    parser.add_argument("--no-autotune", dest="autotune", action="store_false", help=NO_AUTOTUNE)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", choices=precisions, default="original")
    parser.add_argument("--tuning-seconds", type=float, default=graphlathe.Options().tuning_seconds)
    parser.add_argument("--seconds", type=float, default=3, help="of final timing, for each model")
    return parser.parse_args()


def main() -> None:
    given = arguments(__doc__, list(DTYPES))
    print_header()
    peak = peak_flops(DTYPES[given.precision])
    print(
        f"Batch {given.batch}, precision {given.precision}, {torch.get_num_threads()} threads, "
        f"{given.tuning_seconds:g} s of tuning, measured peak {peak / 1e9:.0f} GFLOP/s.\n"
    )
    names = [each for name in given.models for each in FRESH.get(name, [name])]
    build_peers(names, given)
    print_table(names, partial(compare, given=given, peak=peak))


if __name__ == "__main__":
    main()
