"""The `graphlathe` command."""

import io
import sys
from typing import Annotated

import typer

import graphlathe
from graphlathe_cli import exits, inspecting, optimize, remote, service
from graphlathe_cli.terminal import complain

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
for module in (optimize, inspecting, remote, service):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"graphlathe {graphlathe.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print and exit."),
    ] = False,
) -> None:
    """Give it a torch.export program; get back one that computes the same thing faster."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every encoding has the summary's arrows.
    try:
        app(arguments, prog_name="graphlathe")
    except graphlathe.GraphlatheError as error:
        complain(error)
        sys.exit(exits.exit_code(error))
    except OSError as error:
        complain(error)
        sys.exit(exits.FAILED)
