"""Does each architecture come back correct, with no refusal, rollback or missing handler?

    python -m benchmarks.sweep [--native] [NAME ...]

`--native` builds each with our own kernels instead, and gives their share of its time.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import graphlathe
from benchmarks.architectures import ARCHITECTURES, exported
from benchmarks.common import print_columns, print_header, print_row


def faults(source: Path, result: graphlathe.Result) -> list[str]:
    report = result.report
    found = [f"{step.name} rolled back" for step in report.passes if step.rolled_back]
    found += [f"no handler for {name}" for name in report.missing_handlers]
    found += [note for note in report.notes if "unchanged" in note]
    programs = [torch.export.load(path) for path in (source, result.path)]
    args, kwargs = programs[0].example_inputs
    with torch.no_grad():
        expected, actual = (pytree.tree_structure(p.module()(*args, **kwargs)) for p in programs)
    return found + ([] if expected == actual else ["stock torch gives another structure"])


def as_programs(source: Path) -> tuple[list[str], list[str]]:
    cpu, edge = (graphlathe.optimize(source, target=target) for target in ("cpu", "edge"))
    error = max(result.report.verification.max_error for result in (cpu, edge))
    counts = [side.transposes.count for side in (edge.report.before, edge.report.after)]
    cells = [f"{cpu.report.timing.speedup:.2f}", "{} to {}".format(*counts), f"{error:.0e}"]
    return cells, sorted({*faults(source, cpu), *faults(source, edge)})


def as_native(source: Path) -> tuple[list[str], list[str]]:
    report = graphlathe.optimize(source, format="native", tuning_seconds=0).report
    left = sorted({each.operator.removeprefix("aten.") for each in report.breakdown.fallbacks})
    error = report.verification.max_error
    cells = [f"{report.breakdown.share:.0%}", ", ".join(left), f"{error:.0e}"]
    return cells, [f"{step.name} rolled back" for step in report.passes if step.rolled_back]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--native", action="store_true")
    given, failed = parser.parse_args(), False
    print_header()
    own = ["Native time", "In PyTorch"] if given.native else ["cpu speed-up", "edge transposes"]
    print_columns(["Kind", "Model", *own, "Largest error", "Faults"])
    for kind, builders in ARCHITECTURES.items():
        for name in builders:
            if given.names and name not in given.names:
                continue
            try:
                cells, found = (as_native if given.native else as_programs)(exported(name))
            except Exception as error:
                cells, found = [""] * 3, [f"{type(error).__name__}: {str(error)[:300]!r}"]
            failed |= bool(found)
            print_row([kind, name, *cells, "; ".join(found) or "none"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
