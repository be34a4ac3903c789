"""The default result against the uploaded program, both opened by stock torch.

python -m benchmarks.speed [--batch N] [--unseen] [NAME ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import UNSEEN, ZOO, exported
from graphlathe.measure import interleave, paired


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--unseen", action="store_true", help="the ten models not tuned on")
    options = parser.parse_args()
    print_header()
    print_columns(["Model", "Uploaded ms", "Result ms", "Speed-up (95%)", "Error", "Job s"])
    ratios = []
    for name in options.names or (UNSEEN if options.unseen else ZOO):
        source = exported(name, options.batch)
        with tempfile.TemporaryDirectory() as folder:
            result = graphlathe.optimize(source, Path(folder, "result.pt2"))
            programs = [torch.export.load(path) for path in (source, result.path)]
        # Timed afresh: the job's own timing took part in its choices.
        args = programs[0].example_inputs[0]
        modules = [program.module() for program in programs]
        timing = paired(*interleave([lambda m=m, args=args: m(*args) for m in modules], seconds=2))
        ratios.append(timing.speedup)
        print_row(
            [
                name,
                f"{timing.before.median_ms:.1f}",
                f"{timing.after.median_ms:.1f}",
                "{:.2f} ({:.2f} to {:.2f})".format(timing.speedup, *timing.interval),
                f"{result.report.verification.max_error:.0e}",
                f"{result.report.seconds:.0f}",
            ]
        )
    print_row(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", ""])


if __name__ == "__main__":
    main()
