"""Charts, drawn by pygal as inline SVG that the page's own style sheet colours."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pygal
from markupsafe import Markup
from pygal.etree import etree

from graphlathe.display import units
from graphlathe.report import Timing

# pygal adds an import hook, for its maps, that lacks `find_spec` and so breaks other importers.
sys.meta_path[:] = [hook for hook in sys.meta_path if type(hook).__module__ != "pygal"]

_BINS = 48
_FRAME = {
    "width": 560,
    "height": 216,
    "margin": 4,
    "margin_left": 14,
    "margin_right": 26,
    "show_legend": False,
    "truncate_label": -1,
    "css": [],
    "js": [],
    "style": pygal.style.Style(label_font_size=12, major_label_font_size=12),
}


@dataclass
class Point:
    time: datetime
    value: float
    tooltip: str
    link: str | None = None


def _inline(chart: pygal.Graph, description: str) -> Markup:
    """Without pygal's script and styles, which the Content-Security-Policy would refuse."""
    svg = chart.render_tree()
    for parent in list(svg.iter()):
        for child in list(parent):
            stray_title = child.tag == "title" and parent.get("class") in ("guides", "pygal-chart")
            unwanted = child.tag in ("defs", "desc") or not isinstance(child.tag, str)
            if unwanted or stray_title or "style" in child.attrib:
                parent.remove(child)
    for link in svg.iter("a"):
        link.set("tabindex", "-1")  # A table has the same links, in fewer presses of Tab.
    svg.attrib.update({"role": "group", "aria-label": units.plain(description)})
    return Markup(etree.tostring(svg, encoding="unicode"))


def _ticks(low: float, high: float, spell: Callable[[float], str]) -> list[dict[str, Any]]:
    """Three to six round values that reach from `low` to `high` or just past them."""
    rough = ((high - low) or high or 1) / 4
    decade = 10 ** math.floor(math.log10(rough))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough * 0.9)
    first = math.floor(low / step)
    values = [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return [{"value": value, "label": spell(value)} for value in values]


def _samples(timing: Timing) -> list[list[float]]:
    return [sorted(side.samples_ms or [side.median_ms]) for side in (timing.before, timing.after)]


def latency_histogram(timing: Timing, beside: Timing | None = None) -> Markup:
    """Both distributions, on an axis that fits `beside` too. The last bin takes any outliers."""
    sides = _samples(timing)
    slowest = max(
        calls[int(0.95 * (len(calls) - 1))] for calls in sides + _samples(beside or timing)
    )
    x_labels = _ticks(0, slowest * 1.02, units.milliseconds)
    reach = x_labels[-1]["value"]
    width, tallest = reach / _BINS, 0.0
    chart = pygal.Histogram(**_FRAME, xrange=(0, reach), x_labels=x_labels)
    for name, samples in zip(("Before", "After"), sides, strict=True):
        counts = [0] * _BINS
        for sample in samples:
            counts[min(int(sample / width), _BINS - 1)] += 1
        bars = [
            {
                "value": (100 * calls / len(samples), index * width, (index + 1) * width),
                "tooltip": f"{name}: {units.plural(calls, 'call')} "
                f"from {units.milliseconds(index * width)}",
            }
            for index, calls in enumerate(counts)
            if calls
        ]
        chart.add(name, bars)
        tallest = max(tallest, 100 * max(counts) / len(samples))
    chart.y_labels = _ticks(0, tallest, "{:g}%".format)
    return _inline(chart, "Latency of the calls before and after")


def _time_ticks(first: float, last: float) -> list[dict[str, Any]]:
    minute, hour, day = 60, 3600, 86400
    steps = [1, 5, 15, minute, 5 * minute, 15 * minute, hour, 3 * hour, 6 * hour, 12 * hour]
    steps += [days * day for days in (1, 2, 7, 14, 30, 91, 365, 3650)]
    step = next((step for step in steps if (last - first) / step <= 6), steps[-1])
    pattern = "%b %Y" if step >= 91 * day else "%b %d" if step >= day else "%H:%M"
    pattern += ":%S" if step < minute else ""
    return [
        {"value": moment, "label": datetime.fromtimestamp(moment, UTC).strftime(pattern)}
        for moment in range(math.ceil(first / step) * step, int(last) + 1, step)
    ]


def over_time(
    description: str, lines: Sequence[Sequence[Point]], spell: Callable[[float], str]
) -> Markup:
    """A line for each sequence of points: "before" then "after", or just "after"."""
    points = [point for line in lines for point in line]
    if not points:
        return Markup()
    moments = [point.time.timestamp() for point in points]
    first, last = min(moments), max(moments)
    if last - first < 2:
        first, last = first - 3600, last + 3600
    chart = pygal.XY(
        **_FRAME,
        dots_size=3.5 if len(points) < 40 * len(lines) else 2,
        xrange=(first, last),
        x_labels=_time_ticks(first, last),
        y_labels=_ticks(0, max(point.value for point in points), spell),
    )
    # The style sheet colours the first series as "before" and the second as "after".
    for line in [(), *lines][-2:]:
        values = [
            {"value": (point.time.timestamp(), point.value), "tooltip": units.plain(point.tooltip)}
            | ({"xlink": {"href": point.link}} if point.link else {})
            for point in sorted(line, key=lambda point: point.time)
        ]
        chart.add("", values)
    return _inline(chart, description)
