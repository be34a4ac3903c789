"""The conditions that a CI job can set on a result."""

from dataclasses import dataclass
from typing import Annotated

import typer

from graphlathe import InvalidOptions, Report
from graphlathe.display import likeness, units
from graphlathe.display.comparison import compare
from graphlathe_cli import exits
from graphlathe_cli.terminal import complain, mention

_PANEL = f"Thresholds (a miss exits with {exits.THRESHOLD_MISSED})"
MinSpeedup = Annotated[
    float | None,
    typer.Option(min=0, metavar="RATIO", help="The least speed-up.", rich_help_panel=_PANEL),
]
MaxTransposes = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="The most transposes left.", rich_help_panel=_PANEL),
]
Baseline = Annotated[
    str | None,
    typer.Option(
        metavar="REPORT|JOB",
        help="An earlier report file or job, made alike, that this must not regress from.",
        rich_help_panel=_PANEL,
    ),
]
MaxRegression = Annotated[
    float | None,
    typer.Option(
        min=0,
        metavar="PERCENT",
        help="How far latency and transposes may exceed the baseline's.",
        show_default="10",
        rich_help_panel=_PANEL,
    ),
]


@dataclass
class Thresholds:
    min_speedup: float | None = None
    max_transposes: int | None = None
    baseline: Report | None = None
    max_regression: float | None = None

    def __post_init__(self) -> None:
        if self.max_regression is not None and self.baseline is None:
            raise InvalidOptions("--max-regression needs a --baseline to compare with.")

    def misses(self, report: Report) -> list[str]:
        """A threshold that cannot be checked counts as missed."""
        found = []
        if self.min_speedup is not None:
            if report.timing is None:
                found.append("--min-speedup: a dry run is not timed")
            elif not report.timing.speedup >= self.min_speedup:
                found.append(f"speed-up {report.timing.speedup:.3f} is under {self.min_speedup:g}")
        left = report.after.transposes.count
        if self.max_transposes is not None and left > self.max_transposes:
            found.append(f"{units.plural(left, 'transpose')} left, over {self.max_transposes}")
        if self.baseline and not likeness.differences(self.baseline, report):
            found += self._regressions(self.baseline, report)
        return found

    def _regressions(self, baseline: Report, report: Report) -> list[str]:
        allowed = 10 if self.max_regression is None else self.max_regression
        found = []
        for figure in compare(baseline, report).figures:
            if figure.name not in ("latency_after_ms", "transposes_after"):
                continue
            label, first, second = figure.label.lower(), figure.first, figure.second
            if first is None or second is None:
                found.append(f"{label} cannot be compared: a dry run is not timed")
            elif not 100 * second <= first * (100 + allowed):
                spell = getattr(units, figure.unit)
                found.append(
                    f"{label} went from {spell(first)} to {spell(second)}, over {allowed:g}% more"
                )
        return found

    def enforce(self, report: Report) -> None:
        misses = self.misses(report)
        for miss in misses:
            mention(f"threshold missed: {miss}", "red")
        if unlike := self.baseline and _unlike(self.baseline, report):
            complain(f"--baseline cannot be compared with this result: it differs in {unlike}.")
        if misses or unlike:
            raise typer.Exit(exits.THRESHOLD_MISSED if misses else exits.USAGE)


def _unlike(baseline: Report, report: Report) -> str:
    setups = likeness.setup(baseline), likeness.setup(report)
    return " and ".join(
        "{} ({}, not {})".format(name, *(units.setting(s.get(name, "the default")) for s in setups))
        for name in likeness.differences(baseline, report)
    )
