"""Figures and users' text as people read them. A missing figure is a dash."""

import json
import re

from graphlathe.report import Timing

MISSING = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"

# Control codes drive a terminal, and the bidirectional marks reorder what it shows.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object) -> str:
    """`value` as text, with every control code but the newline spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def _scaled(value: float | None, units: dict[str, float]) -> str:
    """Three significant digits, in the first unit that keeps them under a thousand."""
    if value is None:
        return MISSING
    fitting = (unit for unit, worth in units.items() if value < 999.5 * worth)
    unit = next(fitting, list(units)[-1])
    scaled = value / units[unit]
    return f"{scaled:{'.3g' if scaled < 999.5 else ',.0f'}} {unit}".rstrip()


def size(value: float | None) -> str:
    return _scaled(value, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12})


def flops(value: float | None) -> str:
    return _scaled(value, {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12})


def milliseconds(value: float | None) -> str:
    return "0 ms" if value == 0 else _scaled(value, {"\N{MICRO SIGN}s": 1e-3, "ms": 1, "s": 1e3})


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    if value < 120:
        return f"{value * 1000:.0f} ms" if value < 0.9995 else f"{value:.3g} s"
    return f"{value / 60:.3g} min" if value < 7200 else f"{value / 3600:,.1f} h"


def count(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.1f}".removesuffix(".0")


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}{TIMES}"


def error(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1e}" if value else "0"


def change(before: float | None, after: float | None) -> str:
    """The relative change, which never rounds to "none" or to "all of it" unless it is."""
    if before is None or after is None:
        return MISSING
    if before == after:
        return "same"
    if before == 0:
        return "new"
    percent = abs(after / before - 1) * 100
    sign = "+" if after > before else "\N{MINUS SIGN}"
    if 99 < percent < 100:
        return f"{sign}99%"
    return f"{sign}{max(percent, 0.1):.1f}%" if percent < 9.95 else f"{sign}{percent:,.0f}%"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def module(path: str) -> str:
    return path or "(top level)"


def setting(value: object) -> str:
    if value in (None, "", [], {}):
        return MISSING
    if isinstance(value, list):
        return ", ".join(map(setting, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def speedup(value: float | None, verdict: str | None) -> str:
    """The ratio, unless the timing showed no difference or could not tell."""
    return verdict if verdict and verdict not in ("faster", "slower") else ratio(value)


def verdict(timing: Timing | None) -> str:
    if timing is None:
        return "Dry run"
    if timing.verdict == "faster":
        return f"{ratio(timing.speedup)} faster"
    if timing.verdict == "slower":
        return f"{ratio(1 / timing.speedup)} slower"
    return timing.verdict.capitalize()
