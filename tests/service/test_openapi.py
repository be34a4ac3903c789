"""Schemathesis against a real server: no 500, and only documented statuses and bodies."""

import subprocess
import sys

from tests.service.processes import Server
from tests.service.programs import submit

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"
CHECKS += ",content_type_conformance"


def test_generated_requests(postgres, redis, tmp_path):
    settings = {"database_url": postgres.new_database(), "broker_url": redis.url}
    with Server(tmp_path, **settings) as server:
        job = submit(server.http, tags=["one"])
        # A long poll would pass for a hang, and made-up ids would never get past a 404.
        fixed = f'[parameters]\nwait = 0\njob_id = "{job}"\n'
        (tmp_path / "schemathesis.toml").write_text(fixed)
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"]
        command += [
            "run",
            f"{server.url}/openapi.json",
            "-H",
            f"Authorization: Bearer {server.key}",
        ]
        command += [
            "--checks",
            CHECKS,
            "--phases",
            "fuzzing",
            "--max-examples",
            "6",
            "--seed",
            "1",
        ]
        command += ["--suppress-health-check", "all", "--no-shrink"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in server.log.read_text()
