"""docker-compose.yml is valid, and the commands and settings in it make a working service."""

import io
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import torch

from tests.service.processes import KEY, S3, Process, Redis, environment, free_port, until
from tests.service.programs import finished, submit, tiny
from tests.support import require_program

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two", "GRAPHLATHE_API_KEY": KEY}


def compose_config(**variables):
    plugin = ["docker", "compose"]
    if shutil.which("docker-compose") or not shutil.which("docker"):
        plugin = [require_program("docker-compose")]
    elif subprocess.run([*plugin, "version"], capture_output=True).returncode:
        require_program("docker-compose")
    command = [
        *plugin,
        "--env-file",
        ".env.example",
        "--profile",
        "*",
        "config",
        "--format",
        "json",
    ]
    env = {name: value for name, value in environment().items() if name not in SECRETS}
    return subprocess.run(command, cwd=ROOT, env=env | variables, capture_output=True, text=True)


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    refused = compose_config(**{name: value for name, value in SECRETS.items() if name != secret})
    assert refused.returncode
    assert secret in refused.stderr


def test_its_commands_run_a_job_through_s3(postgres, tmp_path):
    with ExitStack() as running:
        s3 = running.enter_context(S3(tmp_path))
        redis = running.enter_context(Redis(tmp_path))
        storage = environment(**s3.settings)
        config = compose_config(**storage | SECRETS)
        assert config.returncode == 0, config.stderr
        services = json.loads(config.stdout)["services"]
        assert services["api"]["ports"][0]["host_ip"] == "127.0.0.1"
        assert "GRAPHLATHE_API_KEY" not in services["worker"]["environment"]
        port = str(free_port())
        hosts = {"postgres": postgres.new_database(), "redis": redis.url}

        def local(text):
            return text.replace("0.0.0.0", "127.0.0.1").replace("8000", port)

        def process(name):
            """The service's own command and settings, with loopback for the compose network."""
            given = {key: value for key, value in services[name]["environment"].items() if value}
            given = {
                key: hosts.get(urlsplit(value).hostname, value) for key, value in given.items()
            }
            safety = {key: value for key, value in s3.settings.items() if "METADATA" in key}
            env = environment(
                **given, **safety, data_dir=tmp_path / name, lock_dir=tmp_path / "lock"
            )
            program, *arguments = map(local, services[name]["command"])
            command = [Path(sys.executable).with_name(program), *arguments]
            return Process(command, tmp_path / f"{name}.log", env=env)

        def healthy(name, started):
            kind, *words = (
                local(w).replace("$$", "$") for w in services[name]["healthcheck"]["test"]
            )
            command = ["sh", "-c", *words] if kind == "CMD-SHELL" else [sys.executable, *words[1:]]
            return not subprocess.run(command, capture_output=True, **started.options).returncode

        migrate = process("migrate")
        subprocess.run(migrate.command, check=True, **migrate.options)
        api, worker = (running.enter_context(process(name)) for name in ("api", "worker"))
        until(lambda: healthy("api", api) and healthy("worker", worker))

        headers = {"Authorization": f"Bearer {KEY}"}
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120)
        program = tiny(ballast=20_000_000)  # Large enough to be stored in parts.
        job = finished(http, submit(http, program))
        result = http.get(f"/v1/jobs/{job['id']}/result").content
        x = torch.randn(1, 3, 16, 16)
        before, after = (torch.export.load(io.BytesIO(data)).module() for data in (program, result))
        torch.testing.assert_close(after(x), before(x))
        tail = http.get(f"/v1/jobs/{job['id']}/result", headers={"Range": "bytes=100-"})
        assert tail.content == result[100:]
        assert not list(tmp_path.glob("*/artifacts"))

        assert http.get("/").status_code < 400
        if sys.platform == "linux":
            for started in (api, worker):
                assert "libtorch" not in Path(f"/proc/{started.process.pid}/maps").read_text()
