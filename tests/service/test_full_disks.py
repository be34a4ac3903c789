"""`graphlathe serve` on a real file system that runs out of room."""

import pytest

from tests.service.processes import Server, SmallDisk, until
from tests.service.programs import QUICK, TROUBLES, finished, heavy, submit, tiny, troubled

MIB = 2**20


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    with SmallDisk(tmp_path_factory.mktemp("full") / "disk", 64 * MIB) as disk:
        yield disk


@pytest.fixture(scope="module")
def http(disk):
    """The database, the artifacts, the locks and the jobs' files all share the disk."""
    folders = {"data_dir": disk.folder / "data", "lock_dir": disk.folder / "locks"}
    server = Server(disk.folder.parent, lease_seconds=3, max_attempts=2, **folders, **TROUBLES)
    with disk.given(server):
        yield server.http


def code(response):
    return response.status_code, response.json()["error"]["code"]


def run(http, program_id, status="succeeded"):
    request = {"program_id": program_id, "options": QUICK, "use_cache": False}
    return finished(http, http.post("/v1/jobs", json=request).json()["id"], status)


@pytest.mark.parametrize(("size", "free"), [(4, 3), (4, 6), (8, 12)])
def test_a_job_without_room_is_tried_again_and_fails_with_the_cause(disk, http, size, free):
    program = http.post("/v1/programs", content=heavy(size)).json()["id"]
    with disk.filled(leaving=free * MIB):
        job = run(http, program, "failed")
        assert (job["error"]["code"], job["attempts"]) == ("storage_full", 2)
        assert http.delete(f"/v1/jobs/{job['id']}").status_code == 204


def test_a_job_that_writes_without_end_leaves_the_service_working(http):
    job = finished(http, submit(http, troubled("fill", 1000)), "failed")
    assert (job["error"]["code"], job["attempts"]) == ("storage_full", 2)
    assert http.get("/readyz").status_code == 200


def test_with_no_byte_free_it_says_so_and_still_cancels_and_deletes(disk, http):
    program = http.post("/v1/programs", content=heavy(4)).json()["id"]
    waiting = submit(http, options={"target": "cuda"})
    with disk.filled():
        assert code(http.get("/readyz")) == (503, "storage_full")
        assert code(http.post("/v1/inputs", content=bytes(MIB))) == (507, "storage_full")
        until(lambda: http.get("/v1/workers").json()[0]["disk_full"])
        assert http.post(f"/v1/jobs/{waiting}/cancel").json()["status"] == "cancelled"
        assert http.delete(f"/v1/jobs/{waiting}").status_code == 204
        assert run(http, program, "failed")["error"]["code"] == "storage_full"
    assert http.get("/readyz").status_code == 200
    run(http, program)


def test_a_full_artifact_disk_refuses_clearly_and_recovers(tmp_path):
    with SmallDisk(tmp_path / "disk", MIB) as disk:
        server = Server(tmp_path, storage_url=disk.folder.as_uri(), max_attempts=1)
        with disk.given(server):
            http = server.http
            assert code(http.post("/v1/inputs", content=bytes(2 * MIB))) == (507, "storage_full")
            program = http.post("/v1/programs", content=tiny()).json()["id"]
            with disk.filled():
                job = run(http, program, "failed")
                assert (job["error"]["code"], job["result"]) == ("storage_full", None)
                assert "artifact folder" in http.get("/readyz").text
            run(http, program)
