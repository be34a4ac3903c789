"""The commands that run and administer the service. They import it only when they are called."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize, Field, TypeAdapter, ValidationError
from rich.table import Table

from graphlathe.errors import GraphlatheError, InvalidOptions, Unsupported
from graphlathe_cli.terminal import err, out, plain

if TYPE_CHECKING:
    from graphlathe_app.service import Service

PANEL = "Run the service"
commands = typer.Typer()
projects = typer.Typer(no_args_is_help=True, help="Create and list projects, and set their quotas.")
keys = typer.Typer(no_args_is_help=True, help="Create, list and revoke keys.")
commands.add_typer(projects, name="projects", rich_help_panel=PANEL)
commands.add_typer(keys, name="keys", rich_help_panel=PANEL)

DataDir = Annotated[
    Path | None,
    typer.Option(help="The service's own folder.", show_default="~/.local/share/graphlathe"),
]


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


@contextmanager
def _opened(
    data_dir: Path | None, upgrade: bool = False, without_reports: bool = False
) -> Iterator["Service"]:
    """The service, over a database whose schema is this release's. An empty one is set up."""
    if not all(map(find_spec, ("fastapi", "sqlalchemy", "celery", "obstore", "pydantic_settings"))):
        raise Unsupported('This command needs the `server` extra: pip install ".[server]"')
    from sqlalchemy.exc import OperationalError

    import graphlathe_migrations as migrations
    from graphlathe_app import logs
    from graphlathe_app.service import Service
    from graphlathe_app.settings import Settings, warn_of_ignored

    settings = Settings.load(data_dir=data_dir)
    logs.configure(settings)
    warn_of_ignored()
    service = Service.open(settings)
    try:
        found, known = migrations.current(service.engine), migrations.revisions()
        if found is not None and found not in known:
            raise GraphlatheError("The database is from a newer Graphlathe. Upgrade this one.")
        if found != known[-1]:
            if found is not None and not upgrade:
                raise GraphlatheError("The database is out of date. Run `graphlathe migrate`.")
            migrations.upgrade(service, without_reports=without_reports)
        yield service
    except OperationalError as error:
        raise GraphlatheError(f"The database cannot be used: {error.orig}") from None
    finally:
        service.engine.dispose()


@commands.command(rich_help_panel=PANEL)
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    data_dir: DataDir = None,
) -> None:
    """Run the whole service or, with GRAPHLATHE_BROKER_URL set, its API alone."""
    with _opened(data_dir, upgrade=True) as service, ExitStack() as running:
        from graphlathe_app import server
        from graphlathe_app.main import create_app
        from graphlathe_workers.devices import Machine
        from graphlathe_workers.worker import Worker

        listener = running.enter_context(server.listen(host, port))
        built_in = None if service.settings.broker_url else Worker(service, Machine.find())
        app = create_app(service, built_in.wake if built_in else None)
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}"
        url += service.settings.root_path
        server.ensure_first_key(service)
        lines = [f"Graphlathe is at {url}", *server.ways_in(service, url)]
        lines += [f"Try it:   graphlathe optimize model.pt2 -o fast.pt2 --server {url}"]
        print("\n".join(lines), flush=True)
        if built_in:
            running.enter_context(built_in)
        server.run(app, listener, built_in.stop if built_in else None)


@commands.command(rich_help_panel=PANEL)
def worker(
    device: Annotated[
        list[Device] | None, typer.Option(help="Take only jobs for this kind of device.")
    ] = None,
    gpu: Annotated[
        int | None, typer.Option(min=0, help="Which GPU to use.", show_default="the first")
    ] = None,
    cpus: Annotated[
        str | None, typer.Option(help="Which CPUs to use, as in 0-7,16.", show_default="all")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Its name in the list.", show_default="the host's")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Run jobs for an API that has the same database, broker and storage settings."""
    with _opened(data_dir) as service:
        from graphlathe_workers import consumer, devices
        from graphlathe_workers.worker import Worker

        if (broker_url := service.settings.broker_url) is None:
            raise GraphlatheError(
                "A worker needs GRAPHLATHE_DATABASE_URL and GRAPHLATHE_BROKER_URL. "
                "On one machine, `graphlathe serve` has a worker built in."
            )
        if cpus:
            devices.pin_to(cpus)
        machine = devices.Machine.find([kind.value for kind in device or ()], gpu)
        sys.exit(consumer.consume(Worker(service, machine, name), broker_url.get_secret_value()))


@commands.command(rich_help_panel=PANEL)
def migrate(
    data_dir: DataDir = None,
    without_reports: Annotated[
        bool, typer.Option("--without-reports", help="Go on even if every stored report is lost.")
    ] = False,
) -> None:
    """Bring the database up to date."""
    with _opened(data_dir, upgrade=True, without_reports=without_reports):
        out.print("The database is up to date.")


@projects.command("create")
def create_project(name: str, data_dir: DataDir = None) -> None:
    """Create a project. Its programs, jobs and metrics are hidden from every other."""
    with _opened(data_dir) as service:
        from graphlathe_app.store import access

        access.create_project(service.engine, name)
    out.print(f"Created. Give it a key with: graphlathe keys create --project {name}")


@projects.command("list")
def list_projects(data_dir: DataDir = None) -> None:
    """List the projects, and what each stores."""
    with _opened(data_dir) as service, service.engine.connect() as connection:
        from graphlathe_app.store import access, quota

        rows = []
        for project in access.list_projects(service.engine):
            sizes = map(ByteSize, quota.standing(connection, service.settings, project.id))
            rows.append(
                (project.name, project.created_at.date(), *map(ByteSize.human_readable, sizes))
            )
    _print_table(["Name", "Created", "Stored", "Quota"], rows)


@projects.command("quota")
def set_quota(
    name: str,
    size: Annotated[str, typer.Argument(help="As in 500GiB, or `default`.")],
    data_dir: DataDir = None,
) -> None:
    """Give a project its own storage quota, in place of GRAPHLATHE_PROJECT_QUOTA."""
    reader = TypeAdapter[ByteSize](Annotated[ByteSize, Field(lt=2**63)])
    try:
        quota = None if size == "default" else int(reader.validate_python(size))
    except ValidationError:
        raise InvalidOptions(f"{size!r} is neither a size such as 500GiB nor `default`.") from None
    with _opened(data_dir) as service:
        from graphlathe_app.store import access

        access.set_quota(service.engine, name, quota)
    out.print("The quota is set.")


@keys.command("create")
def create_key(
    project: Annotated[str, typer.Option(help="The project that it opens.")] = "default",
    name: Annotated[str, typer.Option(help="A reminder of who holds it.")] = "",
    read_only: Annotated[bool, typer.Option("--read-only", help="It can change nothing.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Create a key and print it, this once."""
    with _opened(data_dir) as service:
        from graphlathe_app.store import access

        key_id, key = access.create_key(service.engine, project, name, read_only)
    err.print(f"Created key {key_id}. It cannot be shown again.")
    print(key)


@keys.command("list")
def list_keys(data_dir: DataDir = None) -> None:
    """List the keys of every project, by id."""
    with _opened(data_dir) as service:
        from graphlathe_app.store import access

        rows = [
            (
                key.id,
                key.project,
                key.name,
                "revoked" if key.revoked_at else "read-only" if key.read_only else "read-write",
                key.created_at.date(),
            )
            for key in access.list_keys(service.engine)
        ]
    _print_table(["Id", "Project", "Name", "Access", "Created"], rows)


@keys.command("revoke")
def revoke_key(key_id: str, data_dir: DataDir = None) -> None:
    """Revoke the key with this id, and end its dashboard sessions."""
    with _opened(data_dir) as service:
        from graphlathe_app.store import access

        access.revoke_key(service.engine, key_id)
    out.print("Revoked.")


def _print_table(columns: list[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    out.print(table)
