"""`graphlathe serve` alone, with real jobs."""

import hashlib
import io
import os
import re
import select
import signal
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import graphlathe
from graphlathe_workers import sandbox
from tests.service.processes import Server, gone, until
from tests.service.programs import QUICK, TROUBLES, finished, holding, submit, tiny, troubled


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    limits = {"job_memory": "1500MiB", "lease_seconds": 4, "max_attempts": 2}
    limits |= {"job_disk": "40MiB", "stall_seconds": 3}
    with Server(folder, **TROUBLES, **limits) as server:
        yield server


@pytest.fixture
def client(server):
    with graphlathe.Client(server.url, server.key) as client:
        yield client


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "net.pt2").write_bytes(tiny())
    return path


def test_a_result_comes_back_checked_and_is_cached(client, model, tmp_path):
    stages = []
    options = {"tags": ["nightly"], "progress": lambda stage, _: stages.append(stage), **QUICK}
    first = client.optimize(model, tmp_path / "fast.pt2", **options)
    x = torch.randn(1, 3, 16, 16)
    before, after = (torch.export.load(path).module()(x) for path in (model, first.path))
    torch.testing.assert_close(after, before)
    assert first.report.verification.cases > 1
    assert first.job.metrics.speedup == first.report.timing.speedup
    assert (first.job.model_name, first.job.tags, first.job.cached_from) == (
        "net",
        ["nightly"],
        None,
    )
    assert {"uploading", "succeeded", "downloading"} <= set(stages)

    again = client.optimize(model, **QUICK).job
    assert (again.cached_from, again.result) == (first.job.id, first.job.result)
    assert client.optimize(model, use_cache=False, **QUICK).job.cached_from is None
    assert client.optimize(model, portable=True, **QUICK).job.cached_from is None


def test_a_project_gets_no_cached_result_from_another(server, model):
    finished(server.http, submit(server.http))
    assert server.run("projects", "create", "vision").returncode == 0
    key = server.run("keys", "create", "--project", "vision").stdout.strip()
    with graphlathe.Client(server.url, key) as other:
        job = other.optimize(model, **QUICK).job
        assert (job.cached_from, list(other.jobs())) == (None, [job])
        listing = server.run("keys", "list").stdout
        assert server.run("keys", "revoke", re.search(r"(\w+) +vision", listing)[1]).returncode == 0
        with pytest.raises(graphlathe.ServiceError, match="revoked"):
            other.workers()
    assert len(list((server.data_dir / "tuning").iterdir())) == 2
    stored = b"".join(path.read_bytes() for path in server.data_dir.glob("graphlathe.db*"))
    for text in (listing.encode(), server.log.read_bytes(), stored):
        assert key.encode() not in text
        assert server.key.encode() not in text


def test_a_result_that_would_pass_the_quota_fails_its_job_at_once(server, model):
    for command in (["create", "small"], ["quota", "small", f"{len(tiny()) + 10}B"]):
        assert server.run("projects", *command).returncode == 0
    key = server.run("keys", "create", "--project", "small").stdout.strip()
    with graphlathe.Client(server.url, key) as small:
        job = small.wait(small.submit(small.upload(model).id, **QUICK).id)
    assert (job.error.code, job.attempts) == ("limit_exceeded", 1)
    assert "PROJECT_QUOTA" in job.error.message
    size = f"{len(tiny()) / 1024:.1f}KiB"
    assert re.search(rf"small +\S+ +{size} +\S+KiB", server.run("projects", "list").stdout)


def test_the_users_own_inputs_reach_the_check(client, model, tmp_path):
    inputs = tmp_path / "inputs.pt"
    torch.save(list(torch.randn(12, 1, 3, 16, 16)), inputs)
    assert client.optimize(model, inputs=inputs, **QUICK).report.verification.cases >= 12
    inputs.write_text("not tensors")
    with pytest.raises(graphlathe.ServiceError) as refusal:
        client.optimize(model, inputs=inputs, **QUICK)
    assert refusal.value.code == "invalid_options"


def test_a_bundle_is_a_zip_and_a_dry_run_has_only_a_report(server, client, model, tmp_path):
    options = {"accelerator": "example-npu", **QUICK}
    split = client.optimize(model, tmp_path / "bundle", **options)
    x = torch.randn(1, 3, 16, 16)
    expected = torch.export.load(model).module()(x)
    torch.testing.assert_close(graphlathe.load(split.path)(x), expected)
    response = server.http.get(f"/v1/jobs/{split.job.id}/result")
    assert "manifest.json" in zipfile.ZipFile(io.BytesIO(response.content)).namelist()
    assert response.headers["ETag"] == f'"{hashlib.sha256(response.content).hexdigest()}"'

    dry = client.optimize(model, tmp_path / "nothing", dry_run=True, **options)
    assert (dry.path, dry.job.result, dry.report.timing) == (None, None, None)
    assert dry.report.split is not None
    with pytest.raises(graphlathe.ServiceError, match="dry run"):
        client.download(dry.job.id, tmp_path / "nothing")


@pytest.mark.parametrize(
    ("action", "code", "cause", "attempts"),
    [
        ("crash", "crashed", "Segmentation fault", 1),
        ("hog", "out_of_memory", "GRAPHLATHE_JOB_MEMORY", 1),
        ("fill", "limit_exceeded", "GRAPHLATHE_JOB_DISK", 1),
        ("die", "killed", "attempt 2 of 2", 2),
    ],
)
def test_a_job_that_breaks_fails_alone_with_its_cause(server, action, code, cause, attempts):
    broken, fine = submit(server.http, troubled(action, 50)), submit(server.http)
    job = finished(server.http, broken, "failed")
    assert (job["error"]["code"], job["attempts"]) == (code, attempts)
    assert cause in job["error"]["message"]
    assert cause in server.http.get(f"/v1/jobs/{broken}/result").text
    finished(server.http, fine)


@pytest.mark.skipif(len(sandbox.available()) < 2, reason="this kernel lacks Landlock or seccomp")
def test_a_job_cannot_reach_the_service(server):
    targets = [server.data_dir / "graphlathe.db", server.http.base_url.port, server.process.pid]
    job_id = submit(server.http, troubled("probe", ",".join(map(str, targets))))
    found = dict.fromkeys(["read", "connect", "environ"], "refused")
    found["settings"] = ["GRAPHLATHE_CACHE_DIR", "GRAPHLATHE_LITERT_ENV"]
    assert str(found) in finished(server.http, job_id, "failed")["error"]["message"]


def test_cancelling_ends_the_job_and_all_it_started(server, tmp_path):
    (gate := tmp_path / "gate").touch()
    job_id = submit(server.http, troubled("hold", gate))
    pids = holding(server.http, job_id)
    assert server.http.get("/v1/workers").json()[0]["job_id"] == job_id
    assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    assert gone(*pids)
    until(lambda: not list(server.data_dir.glob("work/*/*")))


def test_a_job_survives_the_death_of_its_process_and_of_the_server(server, tmp_path):
    (gate := tmp_path / "gate").touch()
    killed = submit(server.http, troubled("hold", gate))
    os.kill(holding(server.http, killed)[0], signal.SIGKILL)
    gate.unlink()
    assert finished(server.http, killed)["attempts"] == 2

    gate.touch()
    orphaned = submit(server.http, troubled("hold", gate), use_cache=False)
    pids = holding(server.http, orphaned)
    server.kill()
    assert gone(*pids)
    gate.unlink()
    server.start()
    assert finished(server.http, orphaned)["attempts"] == 2
    assert len(list(server.data_dir.glob("work/*"))) == 1


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 70_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_half_sent_requests_are_closed_but_a_long_poll_is_not(server):
    head = "POST /v1/{} HTTP/1.1\r\nHost: x\r\nContent-Length: 900\r\n\r\n"
    halves = ["", "GET /heal", head.format("jobs"), head.format("programs")]
    halves += ["GET /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET /heal"]
    connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in halves]
    for connection, half in zip(connections, halves, strict=True):
        connection.sendall(half.encode())

    def is_closed(connection):
        with suppress(ConnectionError):
            if connection is not connections[0]:
                connection.sendall(b"t")  # A trickle must not keep it open.
            ready = select.select([connection], [], [], 0.02)[0]
            return ready and not connection.recv(1000)
        return True

    waiting = submit(server.http, options={"target": "cuda"})
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(server.http.get, f"/v1/jobs/{waiting}?wait=4")
        until(lambda: all(list(map(is_closed, connections))), 30)
        assert poll.result().status_code == 200
    for connection in connections:
        connection.close()


def test_uploads_that_die_with_the_server_free_their_slots(tmp_path, redis):
    settings = {"database_url": f"sqlite:///{tmp_path}/db", "broker_url": redis.url}
    head = "POST /v1/inputs HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\nAuthorization: Bearer "
    with Server(tmp_path, max_open_uploads=2, **settings) as server:
        resumable = server.http.post("/v1/uploads", json={}).json()
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"{head}{server.key}\r\n\r\nhalf".encode())
            until(lambda: len(list(server.data_dir.glob("uploads/[!.]*"))) == 2)
            assert server.http.post("/v1/inputs", content=b"whole").status_code == 413
            server.kill()
        server.start()
        assert server.http.post("/v1/inputs", content=b"whole").status_code == 201
        assert server.http.get("/v1/uploads").json() == [resumable]
        server.http.delete(f"/v1/uploads/{resumable['id']}")
        assert list(server.data_dir.glob("uploads/*")) == []
    assert "/login, with the key in GRAPHLATHE_API_KEY" in server.log.read_text()


def test_the_first_start_makes_a_private_key_and_each_start_prints_its_link(tmp_path):
    server = Server(tmp_path, api_key="")
    for _ in range(2):
        server.start()
        key = (server.data_dir / "api-key").read_text().strip()
        try:
            assert server.http.get("/v1/jobs").status_code == 401
            assert server.http.get(
                "/v1/jobs", headers={"Authorization": f"Bearer {key}"}
            ).is_success
        finally:
            assert server.stop() == 0
    assert server.log.read_text().count(f"{server.url}/login#key={key}") == 2
    for name in ("api-key", "graphlathe.db"):
        assert (server.data_dir / name).stat().st_mode & 0o077 == 0
