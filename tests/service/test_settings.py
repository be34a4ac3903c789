"""No setting is ignored in silence, and `rediss://` checks whom it talks to."""

import os
import subprocess
from pathlib import Path

import pytest

from graphlathe.errors import GraphlatheError
from graphlathe_app.settings import Settings, warn_of_ignored
from graphlathe_app.store import broker
from tests.service.processes import Redis, environment, free_port
from tests.support import require_program


@pytest.fixture(autouse=True)
def clean(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", environment())
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GRAPHLATHE_DATABASE_URL", "mysql://user:hunter2@db"),
        ("GRAPHLATHE_DATABASE_URL", "postgresql://user:hunter2@db:port"),
        ("GRAPHLATHE_BROKER_URL", "redis://:hunter2@cache"),
        ("GRAPHLATHE_MAX_UPLOAD_SIZE", "plenty"),
        ("GRAPHLATHE_LIMITS__NODES", "0"),
        ("GRAPHLATHE_LIMITS", "{"),
        ("GRAPHLATHE_ROOT_PATH", "//hunter2.example"),
        ("GRAPHLATHE_ENV_FILE", "absent"),
        ("GRAPHLATHE_APIKEY", "hunter2"),
        ("GRAPHLATHE_LIMITS_NODES", "5"),
        ("GRAPHLATHE_SANBOX", "required"),
    ],
)
def test_a_bad_setting_is_named_but_not_quoted(name, value):
    os.environ[name] = value
    with pytest.raises(GraphlatheError, match=name) as refusal:
        Settings.load()
    assert "hunter2" not in str(refusal.value)


def test_other_unknown_names_are_only_warned_of(caplog):
    os.environ |= environment(service_host="x", session_secret="x", server="x", cache_dir="x")
    Settings.load()
    warn_of_ignored()
    named = [message.split()[0] for message in caplog.messages]
    assert named == ["GRAPHLATHE_SERVICE_HOST", "GRAPHLATHE_SESSION_SECRET"]


def test_an_env_file_is_read_on_request_and_named_otherwise(caplog):
    Path(".env").write_text("GRAPHLATHE_SANDBOX=required\nGRAPHLATHE_MAX_ATTEMPTS=5\nOTHER=1\n")
    os.environ["GRAPHLATHE_MAX_ATTEMPTS"] = "7"
    assert Settings.load().sandbox == "auto"
    warn_of_ignored()
    os.environ["GRAPHLATHE_ENV_FILE"] = ".env"
    loaded = Settings.load()
    warn_of_ignored()
    assert (loaded.sandbox, loaded.max_attempts) == ("required", 7)
    assert len(caplog.messages) == 1
    assert "sets GRAPHLATHE_SANDBOX, but" in caplog.text


def test_rediss_needs_a_trusted_certificate_for_its_host(tmp_path):
    make = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    make += ["-subj", "/CN=test", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*make, "-keyout", "key", "-out", "cert"], check=True, capture_output=True)
    port, trust = free_port(), f"?ssl_ca_certs={tmp_path}/cert"
    tls = ["--tls-port", port, "--tls-cert-file", "cert", "--tls-key-file", "key"]

    def reaches(host, query=""):
        return broker.reachable(broker.connect(f"rediss://:secret@{host}:{port}/0{query}"))

    with Redis(tmp_path, *tls, "--tls-auth-clients", "no", "--requirepass", "secret"):
        assert reaches("localhost", trust)
        assert not reaches("localhost")
        assert not reaches("127.0.0.1", trust)
