"""`graphlathe optimize`, here or on a service."""

import json
import os
import re
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import graphlathe
from graphlathe import InvalidOptions, Options, Report
from graphlathe.archive import validate
from graphlathe.catalog.runtimes import PLAIN, formats
from graphlathe.options import Precision, Target
from graphlathe.profile import read_profile
from graphlathe.support.aliases import Progress
from graphlathe_cli import thresholds
from graphlathe_cli.paths import check_outputs, write_text
from graphlathe_cli.remote import HtmlFile, ReportFile, find_report, save_report
from graphlathe_cli.summary import print_report
from graphlathe_cli.terminal import AsJson, mention, print_json, progress_bar, say

commands = typer.Typer()

_TUNING, _CHECKS, _SPLITTING, _SERVICE = "Tuning", "Interface and checks", "Splitting", "Service"


def _flag(panel: str | None, metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **more)


def _option(field: str, panel: str | None, metavar: str | None = None, *names: str) -> Any:
    """The flag of a field of `Options`, which holds its description, default and limits."""
    described = Options.model_fields[field]
    default = described.default and f"{described.default}"
    text = (described.description or "").replace("`", "")
    return _flag(panel, metavar, text, *names, show_default=default or False)


def _parse_shapes(entries: list[str]) -> dict[str, Any]:
    """As options. An input's second shape belongs to the second workload, and so on."""
    workloads: list[dict[str, Any]] = []
    for entry in entries:
        name, _, rest = (part.strip() for part in entry.rpartition("="))
        sizes, weighted, weight = (part.strip("[](), ") for part in rest.partition("@"))
        if not name or not re.fullmatch(r"[0-9]{1,10}(\s*[,x]\s*[0-9]{1,10})*", sizes):
            raise InvalidOptions(f"--shape {entry}: write INPUT=SIZES, as in x=8,3,224,224.")
        if all(name in each["shapes"] for each in workloads):
            workloads.append({"shapes": {}})
        own = next(each for each in workloads if name not in each["shapes"])
        own["shapes"][name] = [int(size) for size in re.findall("[0-9]+", sizes)]
        if weighted and own.setdefault("weight", weight) != weight:
            raise InvalidOptions(f"--shape {entry}: its workload has the weight {own['weight']}.")
    if any(each["shapes"].keys() != workloads[0]["shapes"].keys() for each in workloads):
        raise InvalidOptions("--shape must be given equally often for each input that it names.")
    return {"workloads": workloads} if len(workloads) > 1 else {"shapes": workloads[0]["shapes"]}


def _run_here(
    program: Path, output: Path | None, progress: Progress, use_cache: bool, **arguments: Any
) -> Report:
    validate(program)  # A wrong file is refused without the wait for torch's import.
    progress("starting torch", 0)
    if arguments["custom_ops"]:
        sys.path.append(str(Path.cwd()))  # As `python -m` would find them.
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Keeps --json clean of libraries' prints.
        if not use_cache:
            os.environ["GRAPHLATHE_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        return graphlathe.optimize(program, output, progress=progress, **arguments).report


@commands.command()
def optimize(
    context: typer.Context,
    program: Annotated[
        Path, typer.Argument(metavar="IN.pt2", exists=True, dir_okay=False, help="The export.")
    ],
    output: Annotated[
        Path | None, _flag(None, "OUT", "The result: a file, or a folder.", "--output", "-o")
    ] = None,
    target: Annotated[Target | None, _option("target", None)] = None,
    format: Annotated[
        str | None,
        _flag(None, "FORMAT", f"One of {', '.join(formats())}.", show_default=PLAIN),
    ] = None,
    converter: Annotated[str | None, _option("converter", None, "NAME")] = None,
    runtimes: Annotated[list[str] | None, _option("runtimes", None, "NAME", "--runtime")] = None,
    report_file: ReportFile = None,
    html_file: HtmlFile = None,
    module_map: Annotated[
        Path | None, _flag(None, "FILE.json", "Save the module path of each node of the result.")
    ] = None,
    name: Annotated[
        str | None, _flag(None, "NAME", "The model's name. Default: the file's.", "--name")
    ] = None,
    as_json: AsJson = False,
    enable: Annotated[list[str] | None, _option("enable", _TUNING, "NAME")] = None,
    disable: Annotated[list[str] | None, _option("disable", _TUNING, "NAME")] = None,
    portable: Annotated[bool, _option("portable", _TUNING, None, "--portable")] = False,
    threads: Annotated[int | None, _option("threads", _TUNING, "N")] = None,
    shapes: Annotated[
        list[str] | None,
        _flag(_TUNING, "INPUT=SIZES[@WEIGHT]", "A shape to tune for. Repeat for a mix.", "--shape"),
    ] = None,
    tuning_seconds: Annotated[float | None, _option("tuning_seconds", _TUNING, "SECONDS")] = None,
    partitioner: Annotated[
        Literal["min-cut", "greedy"] | None, _option("partitioner", _TUNING)
    ] = None,
    precision: Annotated[Precision | None, _option("precision", _TUNING)] = None,
    calibration: Annotated[
        Path | None,
        _flag(_TUNING, "FILE", "Typical inputs to quantize by.", exists=True, dir_okay=False),
    ] = None,
    no_cache: Annotated[
        bool, _flag(_TUNING, None, "Reuse no earlier timing or result.", "--no-cache")
    ] = False,
    inputs: Annotated[
        Path | None,
        _flag(_CHECKS, "FILE", "Your inputs to verify on.", exists=True, dir_okay=False),
    ] = None,
    tolerance: Annotated[float | None, _option("tolerance", _CHECKS, "SHARE")] = None,
    min_cosine: Annotated[float | None, _option("min_cosine", _CHECKS, "COSINE")] = None,
    min_agreement: Annotated[float | None, _option("min_agreement", _CHECKS, "SHARE")] = None,
    channels_last: Annotated[list[str] | None, _option("channels_last", _CHECKS, "TENSOR")] = None,
    shuffle_inputs: Annotated[
        list[str] | None, _option("shuffle_inputs", _CHECKS, "INPUT", "--shuffle-input")
    ] = None,
    strip_source: Annotated[bool, _option("strip_source", _CHECKS, None, "--strip-source")] = False,
    custom_ops: Annotated[
        list[str] | None, _flag(_CHECKS, "MODULE", "Import this for the operators it registers.")
    ] = None,
    accelerator: Annotated[str | None, _option("accelerator", _SPLITTING, "NAME|FILE")] = None,
    unsupported: Annotated[list[str] | None, _option("unsupported", _SPLITTING, "NAME")] = None,
    min_partition_size: Annotated[
        int | None, _option("min_partition_size", _SPLITTING, "N")
    ] = None,
    dry_run: Annotated[bool, _option("dry_run", _SPLITTING, None, "--dry-run")] = False,
    server: Annotated[
        str | None, _flag(_SERVICE, "URL", "Run there. Its key is GRAPHLATHE_API_KEY.")
    ] = None,
    tags: Annotated[list[str] | None, _flag(_SERVICE, "TAG", "Label the job.", "--tag")] = None,
    min_speedup: thresholds.MinSpeedup = None,
    max_transposes: thresholds.MaxTransposes = None,
    baseline: thresholds.Baseline = None,
    max_regression: thresholds.MaxRegression = None,
) -> None:
    """Optimize a program, check the result against it, and time both."""
    # Parameters are named after the fields of `Options`. Only what was typed is passed on.
    options = {
        field: list(value) if isinstance(value, tuple) else value
        for field, value in context.params.items()
        if field in Options.model_fields and value is not False and value not in (None, (), [])
    }
    if shapes:
        del options["shapes"]
        options |= _parse_shapes(shapes)
    if accelerator:
        options["accelerator"] = read_profile(accelerator)
    Options.parse(options)
    if dry_run:
        output = None
    elif output is None:
        raise InvalidOptions("Say where the result goes, with -o OUT.")
    if server is not None and custom_ops:
        raise InvalidOptions("A service loads only the modules in its own GRAPHLATHE_CUSTOM_OPS.")
    if tags and server is None:
        raise InvalidOptions("--tag labels a job on a service, so it needs --server.")

    outputs = {"--output": output, "--report": report_file, "--html": html_file}
    outputs["--module-map"] = module_map
    sources: dict[str, Path | str | None] = {"the program": program, "--inputs": inputs}
    sources |= {"--accelerator": accelerator, "--baseline": baseline, "--calibration": calibration}
    check_outputs(outputs, {flag: Path(path) for flag, path in sources.items() if path})
    earlier = find_report(baseline, server) if baseline else None
    limits = thresholds.Thresholds(min_speedup, max_transposes, earlier, max_regression)

    arguments: dict[str, Any] = {
        "inputs": inputs,
        "calibration": calibration,
        "use_cache": not no_cache,
        **options,
    }
    job_page = None
    with progress_bar() as progress:
        if server is None:
            report = _run_here(program, output, progress, custom_ops=custom_ops or (), **arguments)
        else:
            with graphlathe.Client(server) as client:
                done = client.optimize(
                    program,
                    output,
                    model_name=name,
                    tags=tags or (),
                    progress=progress,
                    **arguments,
                )
            report, job_page = done.report, f"{server.rstrip('/')}/jobs/{done.job.id}"

    save_report(report, name or program.stem, output, report_file, html_file)
    if module_map:
        modules = {node.name: node.module for node in report.graphs.after}
        write_text(module_map, json.dumps(modules, indent=2) + "\n")
    if as_json:
        print_json(report)
    else:
        print_report(report, name or program.stem)
        if saved := [str(path) for path in outputs.values() if path]:
            say(f"Saved     {', '.join(saved)}")
    if job_page:
        (mention if as_json else say)(f"Job       {job_page}")
    limits.enforce(report)
