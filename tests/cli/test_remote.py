import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from graphlathe_app.store.access import list_projects
from tests.dashboard.samples import add_job
from tests.service.fixtures import open_service
from tests.service.processes import environment

# Runs several commands in one process in which neither torch nor the service can be imported.
LIGHT = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "scipy", "fastapi", "sqlalchemy", "celery"]))
from graphlathe_cli.main import main
for command in json.loads(sys.argv[1]):
    try:
        main(command)
    except SystemExit as ending:
        assert not ending.code, command
"""


@pytest.fixture(autouse=True)
def settings(embedded, monkeypatch):
    monkeypatch.setenv("GRAPHLATHE_SERVER", embedded.url)
    monkeypatch.setenv("GRAPHLATHE_API_KEY", embedded.key)


@pytest.fixture(scope="module")
def finished(embedded, exported, tmp_path_factory):
    """The id of a job that `optimize --server` ran, and the path of its result."""
    result = tmp_path_factory.mktemp("remote") / "fast.pt2"
    flags = ["--server", embedded.url, "--name", "[b]net", "--tag", "ci", "--tuning-seconds", "0"]
    optimize = ["optimize", str(exported.path), "-o", str(result), *flags]
    commands = [["--help"], ["rules"], ["inspect", str(exported.path)], optimize]
    done = subprocess.run(
        [sys.executable, "-c", LIGHT, json.dumps(commands)],
        env=environment(api_key=embedded.key),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.rpartition(f"{embedded.url}/jobs/")[2].strip(), result


def test_a_finished_job_is_listed_shown_downloaded_and_compared(run, finished):
    job, result = finished
    assert f"{job} [b]net succeeded ci 2x3x8x8 original" in " ".join(
        run("jobs", "--tag", "ci").out.split()
    )
    assert run("jobs", "--model", "absent", "--json").json() == []
    assert "Verified" in run("status", job).out
    assert run("status", job, "--json").json()["tags"] == ["ci"]
    assert run("download", job, "-o", "a.pt2", "--report", "a.json", "--html", "a.html").code == 0
    assert Path("a.pt2").read_bytes() == result.read_bytes()
    assert "<h1>[b]net</h1>" in Path("a.html").read_text(encoding="utf-8")
    figures = run("compare", "a.json", job, "--json").json()["figures"]
    assert all(figure["first"] == figure["second"] for figure in figures)


def test_thresholds_apply_to_a_job(run, finished):
    job, _ = finished
    assert run("status", job, "--baseline", job, "--max-regression", "0").code == 0
    assert run("status", job, "--min-speedup", "1000").code == 3


def test_cancel(run, embedded):
    service = open_service(embedded.folder)
    job = add_job(service, list_projects(service.engine)[0].id, device="tpu")
    service.engine.dispose()
    assert "No live worker has a tpu device" in run("status", job).out
    assert run("status", job).code == 0
    assert run("cancel", job, "--json").json()["status"] == "cancelled"
    assert run("status", job, "--wait").code == 1
    refused = run("download", job, "-o", "out.pt2")
    assert (refused.code, Path("out.pt2").exists()) == (1, False)
    assert "cancelled" in refused.err


def test_a_job_that_fails_on_the_service_exits_as_it_would_here(run, embedded, exported):
    flags = ["-o", "out.pt2", "--shape", "absent=1"]
    for where in ([], ["--server", embedded.url]):
        done = run("optimize", exported.path, *flags, *where)
        assert done.code == 2
        assert "absent" in done.err


def test_trouble_with_the_service_is_a_message(run, monkeypatch):
    assert "no job with that id" in run("status", "0" * 32).err
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = run("jobs", "--server", f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert (done.code, "Cannot reach" in done.err) == (1, True)
    monkeypatch.delenv("GRAPHLATHE_API_KEY")
    assert "GRAPHLATHE_API_KEY" in run("jobs").err
