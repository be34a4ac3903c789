"""Commands that talk to a service."""

import re
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from graphlathe import Client, InvalidOptions, Report, ServiceError
from graphlathe.display import comparison, html, units
from graphlathe.display.tables import Row, Table
from graphlathe.resources import Job, Status
from graphlathe_cli import thresholds
from graphlathe_cli.inspecting import read_report
from graphlathe_cli.paths import check_outputs, write_text
from graphlathe_cli.summary import print_report
from graphlathe_cli.terminal import AsJson, mention, print_json, print_table, progress_bar, say

commands = typer.Typer()

_PANEL = "With a service"
_LOCAL = "http://127.0.0.1:8000"
Server = Annotated[
    str,
    typer.Option(envvar="GRAPHLATHE_SERVER", metavar="URL", help="Its key is GRAPHLATHE_API_KEY."),
]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="As `graphlathe jobs` lists it.")]
ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE.json", help="Save the report as JSON.")
]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Save the report as one web page.")
]


def find_report(file_or_job: str, server: str | None) -> Report:
    if Path(file_or_job).exists():
        return read_report(Path(file_or_job))
    if not re.fullmatch("[0-9a-f]{32}", file_or_job):
        raise InvalidOptions(f"{file_or_job} is neither a file nor a job's id.")
    if server is None:
        raise InvalidOptions(f"To fetch the report of job {file_or_job}, give --server.")
    with Client(server) as client:
        return client.report(file_or_job)


def save_report(
    report: Report, name: str, result: Path | None, as_json: Path | None, as_html: Path | None
) -> None:
    if as_json:
        write_text(as_json, report.model_dump_json(indent=2) + "\n")
    if as_html:
        write_text(as_html, html.report_page(report, name, str(result) if result else None))


def _job_row(job: Job) -> Row:
    figures = job.metrics
    cells = [
        job.id,
        job.model_name,
        "cached" if job.cached_from else job.status,
        ", ".join(job.tags),
        units.setting(figures and figures.sizes),
        units.setting(job.options.get("precision")),
        units.speedup(figures.speedup, figures.verdict) if figures else units.MISSING,
        f"{job.created_at.astimezone():%m-%d %H:%M}",
    ]
    return Row(cells)


@commands.command(rich_help_panel=_PANEL)
def jobs(
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Of this model.")] = None,
    tag: Annotated[str | None, typer.Option(metavar="TAG", help="With this tag.")] = None,
    status: Annotated[Status | None, typer.Option(help="In this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="At most.")] = 20,
    server: Server = _LOCAL,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    with Client(server) as client:
        found = list(islice(client.jobs(model_name=model, tag=tag, status=status), limit))
    if as_json:
        print_json(found)
    elif found:
        table = Table("", {"Job": "id", "Model": "text", "Status": "id"}, [*map(_job_row, found)])
        table.columns |= {"Tags": "text", "Sizes": "text", "Precision": "id"}
        table.columns |= {"Speed-up": "number", "Submitted": "number"}
        print_table(table)
    else:
        say("No jobs.")


@commands.command(rich_help_panel=_PANEL)
def status(
    job_id: JobId,
    wait: Annotated[bool, typer.Option("--wait", help="Until the job has ended.")] = False,
    log: Annotated[bool, typer.Option("--log", help="Print its log too.")] = False,
    min_speedup: thresholds.MinSpeedup = None,
    max_transposes: thresholds.MaxTransposes = None,
    baseline: thresholds.Baseline = None,
    max_regression: thresholds.MaxRegression = None,
    server: Server = _LOCAL,
    as_json: AsJson = False,
) -> None:
    """Show a job's progress or outcome. A failed job sets the exit code, and thresholds wait."""
    earlier = find_report(baseline, server) if baseline else None
    limits = thresholds.Thresholds(min_speedup, max_transposes, earlier, max_regression)
    with Client(server) as client:
        job = client.job(job_id)
        if not job.finished and (wait or limits != thresholds.Thresholds()):
            with progress_bar() as progress:
                job = client.wait(job.id, progress)
        report = client.report(job.id) if job.status == "succeeded" else None
        if log:
            mention(client.log(job.id).rstrip())
    if as_json:
        print_json(job)
    elif report:
        print_report(report, job.model_name)
    elif not job.finished:
        say(f"{job.model_name}: {job.status}, {job.progress:.0%} ({job.waiting_for or job.stage})")
    if report:
        limits.enforce(report)
    elif job.error:
        raise ServiceError(f"Job {job.id} failed: {job.error.message}", job.error.code)
    elif job.finished:
        raise ServiceError(f"Job {job.id} was cancelled.", "cancelled")


@commands.command(rich_help_panel=_PANEL)
def download(
    job_id: JobId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="Where the result goes.")
    ] = None,
    report_file: ReportFile = None,
    html_file: HtmlFile = None,
    server: Server = _LOCAL,
    as_json: AsJson = False,
) -> None:
    """Save a job's result, its report or both."""
    outputs = {"--output": output, "--report": report_file, "--html": html_file}
    if not any(outputs.values()):
        raise InvalidOptions("Say what to save, with -o, --report or --html.")
    check_outputs(outputs, {})
    with Client(server) as client:
        job = client.job(job_id)
        if output:
            with progress_bar() as progress:
                client.download(job.id, output, progress)
        if report_file or html_file:
            save_report(client.report(job.id), job.model_name, output, report_file, html_file)
    if as_json:
        print_json(job)
    else:
        say(f"Saved {', '.join(str(path) for path in outputs.values() if path)}")


@commands.command(rich_help_panel=_PANEL)
def cancel(job_id: JobId, server: Server = _LOCAL, as_json: AsJson = False) -> None:
    """Stop a job that is queued or running."""
    with Client(server) as client:
        job = client.cancel(job_id)
    if as_json:
        print_json(job)
    else:
        say(f"Cancelled job {job.id} ({job.model_name}).")


@commands.command()
def compare(
    first: Annotated[str, typer.Argument(help="The earlier one: a report file or a job.")],
    second: Annotated[str, typer.Argument(help="The later one.")],
    server: Server = _LOCAL,
    as_json: AsJson = False,
) -> None:
    """Set two results side by side."""
    compared = comparison.compare(find_report(first, server), find_report(second, server))
    if as_json:
        print_json(compared)
    else:
        for table in comparison.comparison_tables(compared):
            print_table(table)
