"""The sandbox, turns on the cores, the limit on time, and what a job is handed."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from graphlathe.errors import InvalidOptions
from graphlathe_app.main import create_app
from graphlathe_app.store import transitions
from graphlathe_workers import devices, sandbox
from graphlathe_workers.attempt import Attempt, _plain_size
from graphlathe_workers.job_folder import JobFolder
from graphlathe_workers.launcher import Failure, Interrupted
from graphlathe_workers.turns import Turns
from graphlathe_workers.worker import Worker
from tests.service.fixtures import new_caller, open_service
from tests.service.programs import finished, sample_report, submit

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

    def turn(**changes):
        return Turns(tmp_path, "w", replace(first, **changes).parts, 60).take(lambda: True)

    with turn():
        for rival in ({"gpu": None, "cpus": [1001, 1002]}, {"cpus": [1002]}):
            with pytest.raises(Interrupted), turn(**rival):
                pass
        with turn(gpu="GPU-b", cpus=[1002]):
            pass
    with turn():
        pass
    assert list(tmp_path.iterdir()) == []


def test_no_two_of_many_workers_have_a_turn_at_once(tmp_path):
    inside = threading.Lock()

    def work(_):
        with Turns(tmp_path, "w", ["core"], 60).take(lambda: False):
            assert inside.acquire(blocking=False)
            time.sleep(0.02)
            inside.release()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(18)))


def test_a_worker_with_a_full_disk_leaves_jobs_to_one_with_room(tmp_path, monkeypatch):
    service = open_service(tmp_path)
    machine = devices.Machine({"cpu": "A CPU"}, None, [0], ["pt2"], {})
    full, other = Worker(service, machine), Worker(service, machine)
    monkeypatch.setattr(full, "_disk_full", lambda: True)
    monkeypatch.setattr(other, "_disk_full", lambda: False)
    api = new_caller(create_app(service), "default")
    job_id = submit(api)
    full._check_in()
    assert "full disk" in api.get(f"/v1/jobs/{job_id}").json()["waiting_for"]
    assert full._next() == job_id
    other._check_in()
    assert (full._next(), other._next()) == (None, job_id)


def test_a_calibration_file_reaches_the_jobs_folder_and_parts_the_cache(tmp_path):
    service = open_service(tmp_path)
    api, seen = new_caller(create_app(service), "default"), []
    machine = devices.Machine({"cpu": "A CPU"}, None, [0], ["pt2"], {})

    def engine(order, *_):
        folder = JobFolder(order.folder)
        seen.append({name: (folder.root / at).read_bytes() for name, at in folder.given().items()})
        folder.result.write_bytes(b"result")
        folder.report.write_text(sample_report().model_dump_json())

    launcher = SimpleNamespace(warm_up=bool, run=engine)
    one, two = (api.post("/v1/inputs", content=text).json()["id"] for text in (b"1", b"2"))
    requests = [{}, {"inputs_id": one}, {"calibration_id": one}, *[{"calibration_id": two}] * 2]
    for request in requests:
        job_id = submit(api, **request)
        for file_id in request.values():
            assert api.delete(f"/v1/inputs/{file_id}").status_code == 409
        job = transitions.claim(service.engine, job_id, "w", 60)
        Attempt(service, machine, job, JobFolder(tmp_path / "job"), bool).run(
            launcher, tmp_path, "w"
        )
        shown = finished(api, job_id)
    assert seen == [{}, {"inputs": b"1"}, {"calibration": b"1"}, {"calibration": b"2"}]
    assert shown["cached_from"]
    assert shown["calibration_id"] == two
    request = {"program_id": shown["program_id"], "calibration_id": shown["program_id"]}
    assert api.post("/v1/jobs", json=request).status_code == 404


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
