"""Commands that look without changing anything: `inspect` and `rules`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from graphlathe import InvalidOptions, Report
from graphlathe.archive import ArchiveInfo, validate
from graphlathe.bundles.manifest import (
    Manifest,
    read_manifest,
)
from graphlathe.bundles.single_file import bundle_within, unpack
from graphlathe.catalog.rules import RULES
from graphlathe.display import units
from graphlathe.display.tables import Row, Table
from graphlathe.limits import Limits
from graphlathe.support.wording import mistakes
from graphlathe_cli.summary import print_report
from graphlathe_cli.terminal import AsJson, print_json, print_table, say

commands = typer.Typer()


def read_report(path: Path) -> Report:
    # Bytes, so that `json` reads the UTF-16 that PowerShell's `>` makes of `--json` too.
    try:
        return Report.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        cause = mistakes(error).partition("\n")[0]
    except (ValueError, RecursionError) as error:
        cause = f"not JSON: {error}"
    raise InvalidOptions(f"{path} is not a report that --report wrote ({cause}).")


def _shape(sizes: list[int | str] | None) -> str:
    return "" if sizes is None else f"[{', '.join(map(str, sizes))}]"


def _print_program(info: ArchiveInfo, name: str) -> None:
    say(f"{name}: a torch.export program", "bold")
    say(f"Exported  with torch {info.torch_version}, on {info.device}")
    say(f"Holds     {units.plural(info.nodes, 'node')}, {units.size(info.weight_bytes)} of weights")
    say(
        f"Samples   {'saved with it' if info.has_sample_inputs else 'none; they will be generated'}"
    )
    if info.custom_operators:
        say(f"Custom    {', '.join(info.custom_operators)} (needs --custom-ops)", "yellow")
    for title, values in (("Inputs", info.inputs), ("Outputs", info.outputs)):
        rows = [Row([value.name, value.dtype, _shape(value.shape)]) for value in values]
        print_table(Table(title, {"Name": "code", "Type": "code", "Shape": "code"}, rows))
    calls = sorted(info.operators.items(), key=lambda entry: (-entry[1], entry[0]))
    rows = [Row([operator, units.count(number)]) for operator, number in calls]
    print_table(Table("Operators", {"Operator": "code", "Calls": "number"}, rows))


def _print_bundle(manifest: Manifest, name: str) -> None:
    say(f"{name}: a bundle in the {manifest.format} format; its checksums hold", "bold")
    say(f"Needs     {'; '.join(manifest.needs.lines()) or 'nothing in particular'}")
    rows = [Row([x.name, x.dtype or x.kind, _shape(x.shape)]) for x in manifest.signature.inputs]
    print_table(Table("Inputs", {"Name": "code", "Type": "code", "Shape": "code"}, rows))
    rows = [Row([file, units.size(entry.bytes)]) for file, entry in manifest.files.items()]
    print_table(Table("Files", {"File": "code", "Size": "number"}, rows))
    say(f"\n{manifest.usage}")


@commands.command()
def inspect(
    file: Annotated[
        Path, typer.Argument(exists=True, help="A .pt2 program, a bundle or a .json report.")
    ],
    as_json: AsJson = False,
) -> None:
    """Describe a program, a bundle or a report, without running any of it."""
    found: ArchiveInfo | Manifest | Report
    if file.is_dir():
        found = read_manifest(file)
    elif (inside := bundle_within(file, Limits())) is not None:
        with tempfile.TemporaryDirectory() as scratch:
            found = read_manifest(unpack(file, Path(scratch)) / inside)
    else:
        found = read_report(file) if file.suffix.lower() == ".json" else validate(file)
    if as_json:
        print_json(found)
    elif isinstance(found, Report):
        print_report(found, file.stem)
    elif isinstance(found, ArchiveInfo):
        _print_program(found, file.name)
    else:
        _print_bundle(found, file.resolve().name)


@commands.command()
def rules(as_json: AsJson = False) -> None:
    """List the passes and rules that --enable and --disable take."""
    if as_json:
        return print_json(RULES)
    rows = [
        Row(["" if position else name, rule, effect])
        for name, members in RULES.items()
        for position, (rule, effect) in enumerate(members.items() or [("", "")])
    ]
    return print_table(Table("", {"Pass": "code", "Rule": "code", "What it does": "text"}, rows))
