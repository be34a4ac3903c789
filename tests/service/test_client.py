"""The client, over a connection that keeps breaking."""

import io
import zipfile

import pytest

from graphlathe import Client, InvalidOptions, ServiceError
from graphlathe_app.service import Service
from graphlathe_app.settings import Settings
from graphlathe_app.store import transitions
from tests.service.processes import Server, free_port
from tests.service.programs import sample_report, tiny
from tests.service.proxies import breaking_proxy
from tests.service.test_store import store, take


@pytest.fixture(scope="module")
def server(tmp_path_factory, redis):
    """An API with no worker. The tests publish the results."""
    folder = tmp_path_factory.mktemp("api")
    with Server(folder, database_url=f"sqlite:///{folder}/db", broker_url=redis.url) as server:
        settings = {"data_dir": server.data_dir, "database_url": f"sqlite:///{folder}/db"}
        server.service = Service.open(Settings(_env_prefix="GRAPHLATHE_UNSET_", **settings))
        yield server


def job_with(server, content, format="pt2"):
    program = server.http.post("/v1/programs", content=tiny()).json()
    server.http.post("/v1/jobs", json={"program_id": program["id"]})
    job, report = take(server.service), sample_report().model_copy(update={"format": format})
    with store(server.service, job.project_id, content) as blob:
        outputs = {"result_blob": blob, "result_size": len(content)}
        transitions.succeed(server.service.engine, job, report, **outputs)
    return job.id, server.service.artifacts.folder / blob


def test_transfers_go_on_from_where_they_broke(server, tmp_path):
    content = tiny(ballast=6_000_000)
    (tmp_path / "net.pt2").write_bytes(content)
    job_id, _ = job_with(server, content)
    with (
        breaking_proxy(server.port, 2_000_000) as (url, carried),
        Client(url, server.key) as client,
    ):
        program = client.upload(tmp_path / "net.pt2")
        client.download(job_id, tmp_path / "back.pt2")
    assert server.http.get(f"/v1/programs/{program.id}/content").content == content
    assert (tmp_path / "back.pt2").read_bytes() == content
    assert len(carried) >= 5
    assert sum(carried) < 3 * len(content)


def test_a_damaged_download_leaves_the_earlier_file(server, tmp_path):
    job_id, stored = job_with(server, b"the result")
    stored.write_bytes(b"the rosult")
    (output := tmp_path / "fast.pt2").write_bytes(b"earlier")
    with Client(server.url, server.key) as client, pytest.raises(ServiceError, match="checksum"):
        client.download(job_id, output)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(("name", "size"), [("../../escaped", 1), ("bomb", 10**7)])
def test_a_bundle_cannot_leave_its_folder_or_swell(server, tmp_path, name, size):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr(name, bytes(size))
    job_id, _ = job_with(server, buffer.getvalue(), "onnx")
    with Client(server.url, server.key) as client, pytest.raises(ServiceError, match="unpacked"):
        client.download(job_id, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == []


def test_mistakes_are_reported_at_once(server, tmp_path):
    (model := tmp_path / "net.pt2").write_bytes(b"not a program")
    with pytest.raises(InvalidOptions, match="http://"):
        Client("localhost:8000", "key")
    with pytest.raises(ServiceError, match="Cannot reach"):
        Client(f"http://127.0.0.1:{free_port()}", "key").workers()
    with Client(f"{server.url}/", f" {server.key}\r\n") as client:
        with pytest.raises(InvalidOptions, match="overlaps an input"):
            client.optimize(model, model)
        with pytest.raises(ServiceError) as refusal:
            client.upload(model)
        assert (refusal.value.code, refusal.value.status) == ("invalid_program", 422)


@pytest.mark.parametrize("format", ["tflite", "pte"])
def test_a_converted_file_is_not_taken_for_a_bundle(server, tmp_path, format):
    job_id, _ = job_with(server, b"one file", format)
    with Client(server.url, server.key) as client:
        assert client.download(job_id, tmp_path / "out").read_bytes() == b"one file"
    headers = server.http.get(f"/v1/jobs/{job_id}/result").headers
    assert f'"model.optimized.{format}"' in headers["Content-Disposition"]


def test_a_calibration_file_is_sent_with_the_job(server, tmp_path):
    (model := tmp_path / "net.pt2").write_bytes(tiny())
    (typical := tmp_path / "typical.pt").write_bytes(b"typical")
    with Client(server.url, server.key) as client:
        submitted = client.submit(client.upload(model).id, calibration=typical)
        client.cancel(submitted.id)

        def cancel(stage, _):
            for job in client.jobs(status="queued"):
                client.cancel(job.id)

        with pytest.raises(ServiceError, match="cancelled"):
            client.optimize(model, calibration=typical, progress=cancel)
        for job in (submitted, next(client.jobs())):
            assert server.http.get(f"/v1/inputs/{job.calibration_id}/content").content == b"typical"
