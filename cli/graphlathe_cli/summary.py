"""A report, in the terminal."""

from graphlathe import Report
from graphlathe.display import likeness, tables, units
from graphlathe.display.split import split_tables
from graphlathe.display.tables import Row, Table
from graphlathe_cli.terminal import print_table, say

_STYLES = {
    "faster": "bold green",
    "no gain": "bold",
    "unclear": "bold yellow",
    "slower": "bold red",
}
_MOST_ROWS = 10


def _figures(report: Report) -> Table:
    table = Table("", {"": "text", "Before": "number", "After": "number", "Change": "number"})
    for measure in tables.measures(report):
        sides = [
            measure.spell(value) + (f" ({detail})" if detail else "")
            for value, detail in zip((measure.before, measure.after), measure.detail, strict=True)
        ]
        table.rows.append(Row([measure.name, *sides, measure.change]))
    return table


def print_report(report: Report, name: str) -> None:
    """The details first, so that the outcome is what stays on the screen."""
    print_table(tables.passes(report))
    print_table(tables.transposes(report), _MOST_ROWS // 2)
    print_table(tables.outside_delegates(report), _MOST_ROWS // 2)
    print_table(tables.candidates(report))
    for table in split_tables(report):
        print_table(table, None if report.options.dry_run else _MOST_ROWS)
    print_table(tables.workloads(report))
    print_table(tables.interface(report))
    print_table(tables.worst_layers(report), _MOST_ROWS // 2)
    print_table(tables.accuracy(report))
    print_table(_figures(report))
    say()
    for remark in tables.remarks(report):
        say(f"Note: {remark}", "yellow")
    timing, machine = report.timing, report.environment
    style = _STYLES[timing.verdict] if timing else "bold"
    say(f"{name}: {units.verdict(timing)} ({report.target}, {report.format})", style)
    if timing:
        low, high = map(units.ratio, timing.interval)
        say(f"Speed-up  {low} to {high} at 95% confidence")
        say(f"Timed on  {machine.hardware}, {units.plural(machine.threads, 'thread')}")
        say(f"Sizes     {units.setting(likeness.timed_sizes(report))}")
    if check := report.verification:
        by_region = ", region by region" if check.method == "regions" else ""
        by_region += ", against our quantized graph" if report.quantization else ""
        say(
            f"Verified  on {units.plural(check.cases, 'input')}{by_region}: largest error "
            f"{units.error(check.max_error)}, {units.error(check.bound)} allowed"
        )
        say(f"Needs     {'; '.join(report.needs)}")
