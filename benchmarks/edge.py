"""Transposes and latency under LiteRT: the uploaded program against our `edge` result.

python -m benchmarks.edge [--no-timing] [NAME ...]
"""

import argparse
import contextlib
import io
import math
import os
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import litert_torch
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import ZOO, exported
from graphlathe.timing.measure import interleave, paired

NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
# Operators that could do a transpose's work under another name.
STAND_INS = {"GATHER", "GATHER_ND", "CONCATENATION", "PACK", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"}


def convert(source: Path, destination: Path) -> Path:
    program = torch.export.load(source)
    module = program.module(check_guards=False)
    module.training = False
    with contextlib.redirect_stdout(io.StringIO()):
        litert_torch.convert(module, *program.example_inputs).export(str(destination))
    return destination


def operators(path: Path) -> list[tuple[str, int]]:
    """Each operator's name, and the bytes of its first result."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    graph = model.subgraphs[0]
    return [
        (
            NAMES[model.operatorCodes[op.opcodeIndex].builtinCode],
            4 * math.prod(map(int, graph.tensors[op.outputs[0]].shape)),
        )
        for op in graph.operators
    ]


def transposes(found: list[tuple[str, int]], upload: list[tuple[str, int]]) -> np.ndarray:
    """Count and bytes. Stand-ins count too, as far as there are more than the model itself has."""

    def total(listed: list[tuple[str, int]], names: set[str]) -> np.ndarray:
        sizes = [size for name, size in listed if name in names]
        return np.array([len(sizes), sum(sizes)])

    extra = (np.maximum(total(found, {n}) - total(upload, {n}), 0) for n in STAND_INS)
    return total(found, {"TRANSPOSE"}) + sum(extra)


def runner(path: Path, inputs: tuple[torch.Tensor, ...]):
    interpreter = Interpreter(str(path), num_threads=os.cpu_count())
    run = interpreter.get_signature_runner()
    types = {name: details["dtype"] for name, details in run.get_input_details().items()}
    feeds = {f"args_{at}": x.numpy().astype(types[f"args_{at}"]) for at, x in enumerate(inputs)}
    return lambda: run(**feeds)["output_0"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ZOO)
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--operators", action="store_true", help="list the operators too")
    options = parser.parse_args()
    print_header()
    columns = ["Model", "Uploaded", "MB", "Ours", "MB", "Our report", "Error", "Speed-up (95%)"]
    print_columns(columns)
    totals, ratios = np.zeros(5), []
    for name in options.names:
        source = exported(name)
        theirs = source.with_suffix(".tflite")
        if not theirs.exists():
            convert(source, theirs)
        with tempfile.TemporaryDirectory() as folder:
            result = graphlathe.optimize(source, Path(folder, "edge.pt2"), target="edge")
            ours = convert(result.path, Path(folder, "edge.tflite"))
            before, after = operators(theirs), operators(ours)
            inputs = torch.export.load(source).example_inputs[0]
            calls = [runner(path, inputs) for path in (theirs, ours)]
        expected, actual = (call() for call in calls)
        error = np.abs(expected - actual).max() / np.abs(expected).max()
        speed = "not timed"
        if not options.no_timing:
            timing = paired(*interleave(calls, seconds=3))
            ratios.append(timing.speedup)
            speed = "{:.2f} ({:.2f} to {:.2f})".format(timing.speedup, *timing.interval)
        reported = result.report.after.transposes.count
        figures = np.array([*transposes(before, before), *transposes(after, before), reported])
        totals += figures
        print_row([name, *cells(figures), f"{error:.0e}", speed])
        if options.operators:
            print(Counter(n for n, _ in before), Counter(n for n, _ in after), sep="\n")
    mean = f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""
    print_row(["Total", *cells(totals), "", mean])


def cells(figures: np.ndarray) -> list[str]:
    return [f"{n / 1e6:.1f}" if at in (1, 3) else f"{n:.0f}" for at, n in enumerate(figures)]


if __name__ == "__main__":
    main()
