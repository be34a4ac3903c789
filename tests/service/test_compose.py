"""docker-compose.yml is valid, and the commands and settings in it make a working service."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import torch

from graphlathe.limits import Limits
from graphlathe_app.settings import Settings
from graphlathe_app.store.artifacts import Artifacts
from tests.service.processes import (
    GRAPHLATHE,
    KEY,
    S3,
    Process,
    Redis,
    environment,
    free_port,
    until,
)
from tests.service.programs import finished, submit, tiny
from tests.service.proxies import breaking_proxy
from tests.support import require_program

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two", "GRAPHLATHE_API_KEY": KEY}


def compose_config(folder=ROOT, **variables):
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
    return subprocess.run(command, cwd=folder, env=env | variables, capture_output=True, text=True)


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    refused = compose_config(**{name: value for name, value in SECRETS.items() if name != secret})
    assert refused.returncode
    assert secret in refused.stderr


def test_every_setting_is_passed_on():
    names = {*Settings.model_fields, *(f"limits__{name}" for name in Limits.model_fields)}
    names -= {"data_dir", "lock_dir", "database_url", "broker_url"}  # The stack sets these.
    given = {f"GRAPHLATHE_{name.upper()}": "100" for name in names} | {"AWS_SESSION_TOKEN": "100"}
    services = json.loads(compose_config(**SECRETS | given).stdout)["services"]
    assert given.items() <= services["api"]["environment"].items()
    only_api = ("API_KEY", "METRICS_TOKEN", "SECURE_COOKIES", "ROOT_PATH")
    assert {*given} - {*services["worker"]["environment"]} == {f"GRAPHLATHE_{n}" for n in only_api}
    assert services["worker"]["stop_grace_period"] == "2m0s"
    assert services["migrate"]["volumes"][0] in services["api"]["volumes"]


def test_a_misspelled_setting_in_its_env_file_stops_the_migration(tmp_path):
    for name in ("docker-compose.yml", ".env.example"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".env").write_text("GRAPHLATHE_SANBOX=required\n")
    migrate = json.loads(compose_config(tmp_path, **SECRETS).stdout)["services"]["migrate"]
    given = {
        name: text for name, text in migrate["environment"].items() if text and "URL" not in name
    }
    env = environment(**given, data_dir=tmp_path / "data")
    done = subprocess.run([*GRAPHLATHE, "migrate"], env=env, capture_output=True, text=True)
    assert (done.returncode, "did you mean GRAPHLATHE_SANDBOX?" in done.stderr) == (1, True)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.mark.parametrize("silently", [False, True])
def test_a_download_from_s3_goes_on_from_where_it_broke(s3, tmp_path, monkeypatch, silently):
    content = os.urandom(24 * 2**20)
    (tmp_path / "file").write_bytes(content)
    key = f"project/{hashlib.sha256(content).hexdigest()}"
    for name in {*os.environ} - {*environment()}:
        monkeypatch.delenv(name)
    for name, value in s3.settings.items():
        monkeypatch.setenv(name, value)
    Artifacts("s3://graphlathe", 60).put(key, tmp_path / "file")
    # More often than the library itself would resume.
    with breaking_proxy(s3.port, (9 if silently else 1.5) * 2**20, silently) as (url, carried):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert Artifacts("s3://graphlathe", 1).read(key) == content
    assert len(carried) >= 2
    assert sum(carried) < 1.5 * len(content)


def test_its_commands_run_a_job_through_s3(postgres, s3, tmp_path):
    with ExitStack() as running:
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
