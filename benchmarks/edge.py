"""Our .tflite and .pte files against the converter's own result for the upload.

    python -m benchmarks.edge [--format tflite|pte] [zoo|others|NAME ...]

The counts are those in the files, and the times are those under the files' runtimes.
"""

import argparse
import statistics

import numpy as np

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import FOR_PHONES, ZOO, exported

GROUPS = {"zoo": ZOO, "others": list(FOR_PHONES)}


def cells(figures: np.ndarray) -> list[str]:
    forms = ("{:.0f} to {:.0f}", "{:.1f} to {:.1f}", "{:.0f} to {:.0f}", "{:.0f} to {:.0f}")
    return [form.format(*pair) for form, pair in zip(forms, figures.T, strict=True)]


def table(names: list[str], format: str) -> None:
    columns = ["Transposes", "MB", "Delegates", "Outside them", "Speed-up (95%)", "Job s"]
    print_columns([f"`{format}`", *columns])
    totals, ratios = np.zeros((2, 4)), []
    for name in names:
        try:
            report = graphlathe.optimize(exported(name), format=format).report
        except graphlathe.GraphlatheError as error:
            print_row([name, " ".join(str(error).split())])
            continue
        for candidate in report.candidates:
            if candidate.failure or (candidate.delivered and candidate.graph == "uploaded"):
                print(f"<!-- {name}, {candidate.graph}: {candidate.failure or report.notes} -->")
        if not report.candidates[0].latency:
            continue
        files, timing = (report.converted.before, report.converted.after), report.timing
        figures = np.array(
            [(x.traffic.count, x.traffic.bytes / 1e6, x.delegates, len(x.outside)) for x in files]
        )
        totals += figures
        ratios.append(timing.speedup)
        speed = "{:.2f} ({:.2f} to {:.2f})".format(timing.speedup, *timing.interval)
        print_row([name, *cells(figures), speed, f"{report.seconds:.0f}"])
    if ratios:
        print_row(["Total", *cells(totals), f"{statistics.geometric_mean(ratios):.2f}", ""])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*GROUPS])
    parser.add_argument("--format", action="append", choices=["tflite", "pte"])
    given = parser.parse_args()
    print_header()
    groups = [GROUPS[name] for name in given.names if name in GROUPS]
    groups += filter(None, [[name for name in given.names if name not in GROUPS]])
    for format in given.format or ("tflite", "pte"):
        for names in groups:
            table(names, format)


if __name__ == "__main__":
    main()
