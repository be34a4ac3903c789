"""`--format fastest` against the best of AOTInductor, ONNX Runtime and OpenVINO.

    python -m benchmarks.peers [--batch N] [--precision bf16] [--tuning-seconds S] [MODEL ...]

A model may also be one of `benchmarks.sweep`, at its own batch size.
The peers get the uploaded program. The job has built it for each of them already, so those files
are used again, called bare: without the input checks that Graphlathe's result pays for. All are
then timed afresh, so that the luck that helped to pick a winner is not in the ratio.
"""

import argparse
import itertools
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ.pop("OMP_WAIT_POLICY", None)  # Sleeping threads would handicap AOTInductor alone.

import torch

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import UNSEEN, ZOO, exported
from graphlathe.archive.reader import read
from graphlathe.archive.writer import write
from graphlathe.measure import interleave, paired
from graphlathe.runtimes import aoti, entries, onnx, standings, workshop
from graphlathe.runtimes.turns import take_turns

PEERS = {"aoti": "AOTI", "onnxruntime": "ORT", "openvino": "OV"}
DTYPES = {"original": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Autotuning takes a second compile, so the peer gets it wherever it could decide the comparison.
WORTH_AUTOTUNING = 1.1
Calls = dict[tuple[str, str], Callable[[], object]]


class Autocast(torch.nn.Module):
    """The usual way to give AOTInductor a program at a lower precision."""

    def __init__(self, module: torch.fx.GraphModule, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        # Export asserts each cast's source type, which autocast changes.
        asserts = torch.ops.aten._assert_tensor_metadata.default
        for node in module.graph.find_nodes(op="call_function", target=asserts):
            module.graph.erase_node(node)
        module.recompile()
        self.inner, self.autocast = module, partial(torch.autocast, device, dtype)

    def forward(self, *inputs: torch.Tensor) -> Any:
        with self.autocast():
            return self.inner(*inputs)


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


def compile_peer(race: Path, program: Path, name: str, **settings: Any) -> Path | None:
    order = workshop.Order(
        format="aoti",
        program=program,
        inputs=race / "uploaded-aoti.inputs",
        folder=race / name,
        settings=settings,
        runs=[{}],
    )
    ((outcome,),) = workshop.fulfil([order], alone=True)
    if outcome.failure:
        print(f"<!-- the peer {name} failed: {outcome.failure} -->")
    return None if outcome.failure else order.folder


def peer_calls(result: graphlathe.Result, precision: str) -> Calls:
    """Each peer that passed the job's check, and AOTInductor at settings it did not try."""
    assert result.path
    race, candidates = result.path.parents[1] / entries.FOLDER, result.report.candidates
    inputs = torch.load(race / "uploaded-aoti.inputs")
    times, calls = {}, {}
    for found in candidates:
        if found.graph == "uploaded" and found.runtime in PEERS and found.latency:
            runtime, name = (
                (aoti, "aoti") if found.runtime == "aoti" else (onnx, "-".join(onnx.RUNTIMES))
            )
            details = {"runtime": found.runtime, "precision": found.settings}
            key = (found.runtime, found.settings)
            calls[key] = partial(runtime.start(race / f"uploaded-{name}", details), inputs)
            times[key] = found.latency.median_ms

    program, extra = race / "uploaded-aoti.pt2", {}
    if precision != "original":
        module = Autocast(read(program).program.module(), "cpu", DTYPES[precision])
        program = race / "autocast.pt2"
        with torch.no_grad():
            write(torch.export.export(module, tuple(inputs)), program)
        extra[precision] = {"precision": precision}
    winner = next(found for found in candidates if found.delivered)
    # On a CPU, only matrix products are autotuned. Nearly every model ends in one or two.
    operators = [node.operator for node in result.report.graphs.before]
    has_products = operators.count("aten.linear") + operators.count("aten.matmul") > 2
    close = times.get(("aoti", ""), math.inf) <= WORTH_AUTOTUNING * min(times.values(), default=0)
    if "autotuned" in winner.settings or (close and has_products):
        extra["autotuned"] = {"precision": precision, "autotune": True}
    for name, settings in extra.items():
        if folder := compile_peer(race, program, f"peer-{name}", **settings):
            calls["aoti", name] = partial(aoti.start(folder, {}), inputs)
    return calls


def same_runtime_gain(report: graphlathe.Report, runtime: str) -> float | None:
    """From the race: the upload's time over our graph's, at the settings that both were given."""
    runs: dict[str, list[list[float]]] = {"uploaded": [], "optimized": []}
    precision = report.options.precision.removeprefix("original")
    for found in report.candidates:
        alike = precision in found.settings and "autotuned" not in found.settings
        if found.runtime == runtime and found.latency and alike:
            runs[found.graph].append(found.latency.samples_ms)
    # Finalists have further rounds, which the others did not share.
    gains = [
        paired(theirs[: len(ours)], ours[: len(theirs)]).speedup
        for theirs, ours in itertools.product(*runs.values())
    ]
    return max(gains, default=None)


def source_of(name: str, batch: int) -> Path:
    if name in ZOO or name in UNSEEN:
        return exported(name, batch)
    from benchmarks import architectures  # It imports every model library.

    return architectures.exported(name)


def compare(name: str, given: argparse.Namespace, peak: float) -> dict[str, Any]:
    path = source_of(name, given.batch)
    result = graphlathe.optimize(
        path, format="fastest", precision=given.precision, tuning_seconds=given.tuning_seconds
    )
    report, (args, kwargs) = result.report, read(path).program.example_inputs
    if not (peers := peer_calls(result, given.precision)):
        raise RuntimeError("no peer's outputs match the upload's")
    theirs = take_turns(list(peers.values()), "cpu", given.seconds / 2, least=5)
    medians = dict(zip(peers, map(statistics.median, theirs), strict=True))
    # Every peer that may be the best is timed with ours, and the lowest ratio counts.
    finalists = [[*peers.values()][index] for index in standings.contenders(theirs)]
    calls = [*finalists, partial(result.module(), *args, **kwargs)]
    *rivals, ours = take_turns(calls, "cpu", given.seconds * len(calls) / 2)
    timing = min((paired(rival, ours) for rival in rivals), key=lambda each: each.speedup)
    winner = next(found for found in report.candidates if found.delivered)
    row: dict[str, Any] = {"Model": name}
    for runtime, short in PEERS.items():
        own = [time for (peer, _), time in medians.items() if peer == runtime]
        row[f"{short} ms"] = min(own, default=None)
    row["Ours ms"], row["Delivered"] = timing.after.median_ms, entries.describe(winner)
    row["Over best peer"] = timing.speedup
    row["95% interval"] = "{:.2f} to {:.2f}".format(*timing.interval)
    row |= {f"On {short}": same_runtime_gain(report, runtime) for runtime, short in PEERS.items()}
    row["Peer of peak"] = f"{report.before.flops / timing.before.median_ms * 1e3 / peak:.0%}"
    row["Ours of peak"] = f"{report.after.flops / timing.after.median_ms * 1e3 / peak:.0%}"
    row["FLOPs left"] = f"{report.after.flops / report.before.flops:.0%}"
    row["Error"], row["Job s"] = f"{winner.max_error:.0e}", round(report.seconds)
    return row


def print_table(names: list[str], measure: Callable[[str], dict[str, Any]]) -> None:
    """A row as each model finishes, then the geometric means of the ratios."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for name in names:
        try:
            row = measure(name)
        except Exception as error:  # The other models' figures are still wanted.
            print_row([name, f"FAILED, and left out of the means: {workshop.reason(error)}"])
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
        if column.startswith(("Over", "On")) and cells
    }
    print_row(({"Model": "Geometric mean"} | means).get(column, "") for column in columns)
    print(f"\nLowest ratio to the best peer: {min(columns['Over best peer'], default=0):.2f}")


def arguments(description: str | None, precisions: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=list(ZOO))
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
        f"{given.tuning_seconds:g} s of tuning, measured peak {peak / 1e9:.0f} GFLOP/s. "
        "`On` columns are our graph against the upload on that runtime.\n"
    )
    print_table(given.models, partial(compare, given=given, peak=peak))


if __name__ == "__main__":
    main()
