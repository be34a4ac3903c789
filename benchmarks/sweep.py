"""Does each architecture come back correct, with no refusal, rollback or missing handler?

python -m benchmarks.sweep [NAME ...]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    print_header()
    print_columns(["Kind", "Model", "cpu speed-up", "edge transposes", "Largest error", "Faults"])
    failed = False
    for kind, builders in ARCHITECTURES.items():
        for name in builders:
            if names and name not in names:
                continue
            try:
                source = exported(name)
                cpu, edge = (graphlathe.optimize(source, target=t) for t in ("cpu", "edge"))
                found = sorted({*faults(source, cpu), *faults(source, edge)})
                error = max(result.report.verification.max_error for result in (cpu, edge))
                counts = [side.transposes.count for side in (edge.report.before, edge.report.after)]
                cells = [
                    f"{cpu.report.timing.speedup:.2f}",
                    "{} to {}".format(*counts),
                    f"{error:.0e}",
                ]
            except Exception as error:
                cells, found = [""] * 3, [f"{type(error).__name__}: {str(error)[:300]!r}"]
            failed |= bool(found)
            print_row([kind, name, *cells, "; ".join(found) or "none"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
