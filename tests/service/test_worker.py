"""The sandbox, the reservation of cores and the limit on time."""

import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from graphlathe.errors import GraphlatheError, InvalidOptions
from graphlathe_app.main import create_app
from graphlathe_app.settings import Settings
from graphlathe_workers import devices, sandbox
from graphlathe_workers.attempt import _plain_size
from graphlathe_workers.launcher import Failure, Interrupted
from graphlathe_workers.worker import Worker
from tests.service.fixtures import new_caller, open_service
from tests.service.programs import finished, submit

PROBE = """
import json, os, socket, subprocess, sys
from pathlib import Path
from graphlathe_workers import sandbox

root, port = Path(sys.argv[1]), int(sys.argv[2])
sys.path.append(str(root / "code"))
if sys.argv[3] == "confined":
    sandbox.confine([root / "given"], [root / "own"], [root / "code" / "data"])
actions = {
    "write own": lambda: (root / "own" / "new").write_text("x"),
    "move own": lambda: (root / "own" / "new").rename(root / "own" / "inner" / "new"),
    "read given": (root / "given" / "file").read_text,
    "read code": (root / "code" / "file").read_text,
    "run a program": lambda: subprocess.run(["true"], check=True),
    "socket pair": socket.socketpair,
    "write given": lambda: (root / "given" / "file").write_text("x"),
    "read other": (root / "other" / "file").read_text,
    "truncate other": lambda: os.truncate(root / "other" / "file", 0),
    "link other": lambda: os.link(root / "other" / "file", root / "own" / "link"),
    "read hidden": (root / "code" / "data" / "file").read_text,
    "read in a child": lambda: subprocess.run(["cat", root / "other" / "file"], check=True),
    "tcp": lambda: socket.create_connection(("127.0.0.1", port)),
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", port)),
    "unix": lambda: socket.socket(socket.AF_UNIX).connect("socket"),
    "signal": lambda: os.kill(os.getppid(), 0),
}
allowed = []
for name, action in actions.items():
    try:
        action()
        allowed.append(name)
    except (OSError, subprocess.CalledProcessError):
        pass
print(json.dumps([allowed, list(actions)]))
"""


@pytest.mark.skipif(len(sandbox.available()) < 3, reason="this kernel lacks Landlock 6 or seccomp")
def test_the_sandbox_allows_what_a_job_needs_and_no_more(tmp_path, monkeypatch):
    for folder in ("own/inner", "given", "other", "code/data", "code"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "file").touch()
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
        unix.listen()
        command = [sys.executable, "-P", "-c", PROBE, tmp_path, str(tcp.getsockname()[1])]
        confined, free = (
            json.loads(subprocess.run([*command, mode], capture_output=True, check=True).stdout)
            for mode in ("confined", "free")
        )
    assert free[0] == free[1]
    assert confined[0] == free[1][:6]


def test_a_link_is_not_taken_for_a_result(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "result").symlink_to(tmp_path / "secret")
    with pytest.raises(Failure, match="plain file"):
        _plain_size(tmp_path / "result")


def test_workers_take_turns_on_shared_cores_and_gpus_only(tmp_path):
    first = devices.Machine({}, "GPU-a", [1000, 1001], [], {})
    impatient = threading.Event()
    impatient.set()
    with first.reserved(tmp_path, impatient):
        for rival in (replace(first, gpu=None, cpus=[1001, 1002]), replace(first, cpus=[1002])):
            with pytest.raises(Interrupted), rival.reserved(tmp_path, impatient):
                pass
        with replace(first, gpu="GPU-b", cpus=[1002]).reserved(tmp_path, impatient):
            pass
    with first.reserved(tmp_path, impatient):
        pass


@pytest.mark.parametrize("cpus", ["", "a", "1-0", "0,,1", "0-99999999999", "-1"])
def test_a_bad_list_of_cpus_is_refused(cpus):
    with pytest.raises(InvalidOptions, match="--cpus"):
        devices.pin_to(cpus)


def test_a_job_is_held_to_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "hide_memory", lambda: None)  # It would outlast this test.
    service = open_service(tmp_path, job_seconds=0.01)
    worker = Worker(service, devices.Machine.find(["cpu"]))
    with new_caller(create_app(service, worker.wake), "default") as api, worker:
        error = finished(api, submit(api), "failed")["error"]
    assert error["code"] == "timeout"
    assert "GRAPHLATHE_JOB_SECONDS" in error["message"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GRAPHLATHE_DATABASE_URL", "mysql://user:hunter2@db"),
        ("GRAPHLATHE_DATABASE_URL", "postgresql://user:hunter2@db:port"),
        ("GRAPHLATHE_BROKER_URL", "redis://:hunter2@cache"),
        ("GRAPHLATHE_MAX_UPLOAD_SIZE", "plenty"),
        ("GRAPHLATHE_LIMITS__NODES", "0"),
        ("GRAPHLATHE_LIMITS", "{"),
    ],
)
def test_a_bad_setting_is_named_but_not_quoted(monkeypatch, name, value):
    for existing in [key for key in os.environ if key.startswith("GRAPHLATHE_")]:
        monkeypatch.delenv(existing)
    monkeypatch.setenv(name, value)
    with pytest.raises(GraphlatheError, match=name) as refusal:
        Settings.load()
    assert "hunter2" not in str(refusal.value)
