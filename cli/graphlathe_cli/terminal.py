"""What the commands print. Users' text is never read as markup or as escape codes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import typer
from pydantic_core import to_jsonable_python
from rich import box, progress
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from graphlathe.display.tables import Table
from graphlathe.display.units import plain
from graphlathe.support.aliases import Progress

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a summary.")]

# In a pipe or a log, rows stay whole rather than being folded at 80 columns.
out = Console(markup=False, emoji=False, highlight=False, width=None if os.isatty(1) else 140)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(message: object = "", style: str | None = None) -> None:
    out.print(plain(message), style=style, soft_wrap=True)


def mention(message: object, style: str | None = None) -> None:
    """To standard error, which keeps standard output for what a script reads."""
    err.print(plain(message), style=style, soft_wrap=True)


def complain(message: object) -> None:
    mention(f"error: {message}", "red")


def print_json(value: object) -> None:
    print(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=2))


def print_table(table: Table, most: int | None = None) -> None:
    if not table.rows:
        return
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    grid.collapse_padding = True
    for name, kind in table.columns.items():
        justify: Literal["left", "right"] = "right" if kind == "number" else "left"
        grid.add_column(name, justify=justify, no_wrap=kind in ("number", "id"), overflow="fold")
    for row in table.rows[:most]:
        cells = (Text(plain(cell).replace("\n", " ")) for cell in row.cells)
        grid.add_row(*cells, style="bold green" if row.emphasized else None)
    say()
    if table.title:
        say(table.title, "bold")
    if table.caption:
        out.print(plain(table.caption), style="dim")
    out.print(grid)
    if most and len(table.rows) > most:
        say(f"and {len(table.rows) - most:,} more; --html and --report have them all", "dim")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal. In a log, a line for each stage."""
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=err,
        transient=True,
        refresh_per_second=4,  # The drawing shares the cores that are being timed.
        disable=not err.is_terminal,
    )
    task = bar.add_task("starting", total=1)

    def show(stage: str, fraction: float) -> None:
        if bar.disable and plain(stage) != bar.tasks[0].description:
            mention(f"{fraction:4.0%} {stage}")
        bar.update(task, description=plain(stage), completed=fraction)

    with bar:
        yield show
