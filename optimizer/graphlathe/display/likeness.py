"""Which results are alike, so that a difference between their figures is a regression or a gain.

The history, its queries, `compare` and `--baseline` all ask here.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from graphlathe.options import Options
from graphlathe.report import Report

# Where these differ, the timings are of other work or of another machine.
CONDITIONS = ("hardware", "threads", "sizes")


def timed_sizes(report: Report) -> str | None:
    """The sizes of the inputs that were timed. A dry run has none."""
    return next(iter(report.verification.sizes), None) if report.verification else None


def chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, given as JSON, that are not at their defaults."""
    defaults = Options.parse({}).model_dump(mode="json")
    return {name: value for name, value in options.items() if value != defaults.get(name)}


def setup(report: Report) -> dict[str, Any]:
    """What was really run, however it was asked for. Two results are alike if this is equal.

    Defaults are left out, so a new option does not part new results from stored ones.
    """
    options = report.options.model_dump(mode="json", exclude_defaults=True)
    options.pop("strip_source", None)
    if report.verification:
        options.pop("shapes", None)  # They count through the sizes that they led to.
    for name, value in options.items():
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            options[name] = sorted(set(value))
    machine = report.environment
    return options | {
        "target": report.target,
        "hardware": machine.hardware,
        "threads": machine.threads,
        "sizes": timed_sizes(report),
    }


def setup_id(report: Report) -> str:
    """The same for results that are alike. Services store it, so a change needs a migration."""
    return hashlib.sha256(json.dumps(setup(report), sort_keys=True).encode()).hexdigest()[:16]


def differences(first: Report, second: Report) -> list[str]:
    """The names of what makes two results unlike."""
    one, other = setup(first), setup(second)
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
