"""The routes, in this process and with no worker."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from graphlathe_app.main import create_app
from graphlathe_app.store import access
from tests.service.fixtures import new_caller, open_service
from tests.service.programs import submit, tiny


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            new_caller(create_app(open_service(tmp_path, **settings)), "default")
        )


def refusal(response, status, code):
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    return response.json()["error"]["message"]


def leftovers(api):
    return list(api.app.state.service.settings.folder("uploads").iterdir())


def routes(api):
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        if path.startswith("/v1/"):
            yield from ((method.upper(), path) for method in methods)


def test_every_route_needs_a_live_key_and_changes_need_a_writing_one(serve):
    api = serve()
    reader, revoked = new_caller(api.app, "default", True), new_caller(api.app, "default")
    assert revoked.get("/v1/jobs").status_code == 200
    access.revoke_key(api.app.state.service.engine, revoked.key_id)
    assert len(list(routes(api))) > 20
    for method, path in routes(api):
        for header in ("", "Bearer ", "Bearer wrong", f"Bearer {api.key_id}", f"Basic {api.key}"):
            refusal(
                api.request(method, path, headers={"Authorization": header}), 401, "unauthorized"
            )
        refusal(revoked.request(method, path), 401, "unauthorized")
        assert (reader.request(method, path).status_code == 403) == (method != "GET")


def test_a_project_sees_nothing_of_another(api, service):
    job = api.get(f"/v1/jobs/{submit(api, tags=['secret'])}").json()
    ids = {
        "jobs": job["id"],
        "programs": job["program_id"],
        "inputs": api.post("/v1/inputs", content=b"inputs").json()["id"],
        "uploads": api.post("/v1/uploads", json={}).json()["id"],
    }
    other = new_caller(api.app, "other")
    for method, path in routes(api):
        _, _, collection, *rest = path.split("/")
        if rest and collection in ids:
            theirs, nobodys = (
                other.request(method, path.replace(rest[0], name), headers={"Upload-Offset": "0"})
                for name in (ids[collection], "0" * 32)
            )
            assert (theirs.status_code, theirs.text) == (404, nobodys.text)
    for path in ("jobs", "jobs?tag=secret", "programs", "inputs"):
        assert other.get(f"/v1/{path}").json()["items"] == []
    assert other.get("/v1/uploads").json() == []
    assert other.post("/v1/jobs", json={"program_id": ids["programs"]}).status_code == 404
    assert other.post(f"/v1/programs?upload_id={ids['programs']}").status_code == 404
    own = other.post("/v1/programs", content=tiny()).json()["id"]
    borrowed = {"program_id": own, "inputs_id": ids["inputs"]}
    assert other.post("/v1/jobs", json=borrowed).status_code == 404
    assert len(list(service.artifacts.folder.glob(f"*/{hashlib.sha256(tiny()).hexdigest()}"))) == 2


def test_a_raw_body_and_a_form_store_the_same_file(serve):
    api, content = serve(), tiny(ballast=9_000_000)
    raw = api.post("/v1/programs?name=net.pt2", content=content).json()
    form = api.post(
        "/v1/programs", data={"note": "x"}, files={"any": ("模型 1.pt2", content)}
    ).json()
    assert raw["sha256"] == form["sha256"] == hashlib.sha256(content).hexdigest()
    assert (raw["size"], raw["info"]["device"]) == (len(content), "cpu")
    assert api.post("/v1/jobs", json={"program_id": form["id"]}).json()["model_name"] == "模型 1"
    assert api.get(f"/v1/programs/{form['id']}/content").content == content
    assert leftovers(api) == []


def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(serve):
    api = serve()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    assert "LFS" in refusal(api.post("/v1/programs", content=pointer), 422, "invalid_program")
    refusal(api.post("/v1/programs", content=tiny()[:-100]), 422, "invalid_program")
    refusal(api.post(f"/v1/programs?sha256={'0' * 64}", content=tiny()), 422, "checksum_mismatch")
    two = [("a", ("a.pt2", tiny())), ("b", ("b.pt2", tiny()))]
    assert "more than one" in refusal(api.post("/v1/programs", files=two), 422, "invalid_request")
    cut = b'--b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\nhalf'
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for body in (cut, b"no form at all"):
        refusal(api.post("/v1/inputs", content=body, headers=form), 422, "invalid_request")
    assert leftovers(api) == api.get("/v1/programs").json()["items"] == []


def test_an_upload_in_pieces_takes_each_byte_once(serve):
    api, content = serve(), tiny()
    upload = api.post("/v1/uploads", json={"size": len(content)}).json()["id"]

    def send(start, end):
        headers = {"Upload-Offset": str(start)}
        return api.patch(f"/v1/uploads/{upload}", content=content[start:end], headers=headers)

    assert send(0, 1000).json()["offset"] == 1000
    refusal(send(0, 1000), 409, "upload_out_of_step")
    send(api.get(f"/v1/uploads/{upload}").json()["offset"], None)
    first, again = (api.post(f"/v1/programs?upload_id={upload}").json() for _ in range(2))
    assert first == again
    assert first["sha256"] == hashlib.sha256(content).hexdigest()
    assert leftovers(api) == []


def test_ranges(serve):
    api, content = serve(), bytes(range(100))
    address = f"/v1/inputs/{api.post('/v1/inputs', content=content).json()['id']}/content"
    for span, part in {"10-19": content[10:20], "90-500": content[90:], "-5": content[95:]}.items():
        response = api.get(address, headers={"Range": f"bytes={span}"})
        assert (response.status_code, response.content) == (206, part)
        assert response.headers["Content-Range"] == f"bytes {part[0]}-{part[-1]}/100"
    refusal(api.get(address, headers={"Range": "bytes=100-"}), 416, "bad_range")
    assert api.get(address, headers={"Range": "bytes=5-", "If-Range": '"old"'}).content == content


def test_each_limit_is_named_when_it_refuses(serve):
    api = serve(max_upload_size="100kB", max_queued_jobs=1, max_open_uploads=2)
    assert api.post("/v1/inputs", content=bytes(100_000)).status_code == 201
    upload = api.post("/v1/uploads", json={}).json()["id"]
    large = bytes(100_001)
    for response in (
        api.post("/v1/programs", content=large),
        api.post("/v1/programs", content=iter([large])),
        api.post("/v1/programs", files={"file": large}),
        api.post("/v1/uploads", json={"size": len(large)}),
        api.patch(f"/v1/uploads/{upload}", content=large, headers={"Upload-Offset": "0"}),
    ):
        assert "MAX_UPLOAD_SIZE" in refusal(response, 413, "limit_exceeded")
    assert "4 MiB" in refusal(api.post("/v1/jobs", content=bytes(5 * 2**20)), 413, "limit_exceeded")
    again = {"program_id": api.get(f"/v1/jobs/{submit(api)}").json()["program_id"]}
    assert "MAX_QUEUED_JOBS" in refusal(api.post("/v1/jobs", json=again), 429, "queue_full")
    api.post("/v1/uploads", json={})
    assert "MAX_OPEN_UPLOADS" in refusal(api.post("/v1/uploads", json={}), 413, "limit_exceeded")

    strict = serve(limits={"nodes": 2})
    assert "nodes" in refusal(
        new_caller(strict.app, "new").post("/v1/programs", content=tiny()), 413, "limit_exceeded"
    )


def test_a_project_is_held_to_its_quota(database_url, serve):
    api = serve(database_url=database_url, project_quota=1000)

    def send(content, client=api):
        return client.post("/v1/inputs", content=content)

    first = send(b"a" * 600).json()["id"]
    upload = api.post("/v1/uploads", json={"size": 300}).json()["id"]
    api.patch(f"/v1/uploads/{upload}", content=bytes(300), headers={"Upload-Offset": "0"})
    for response in (
        send(bytes(101)),
        send(iter([bytes(101)])),
        api.post("/v1/uploads", json={"size": 101}),
        api.patch(f"/v1/uploads/{upload}", content=bytes(101), headers={"Upload-Offset": "300"}),
    ):
        assert "PROJECT_QUOTA" in refusal(response, 413, "limit_exceeded")
    assert send(bytes(1000), new_caller(api.app, "other")).status_code == 201

    access.set_quota(api.app.state.service.engine, "default", 800)
    refusal(api.post(f"/v1/inputs?upload_id={upload}"), 413, "limit_exceeded")
    api.delete(f"/v1/inputs/{first}")
    assert send(b"b" * 500).status_code == 201
    assert api.post(f"/v1/inputs?upload_id={upload}").json()["size"] == 300


def test_the_rate_limit_is_for_each_key(serve):
    api = serve(requests_per_second=0.01)
    assert api.get("/v1/jobs").status_code == 200
    response = api.get("/v1/jobs/any")
    assert "REQUESTS_PER_SECOND" in refusal(response, 429, "rate_limited")
    assert response.headers["Retry-After"]
    assert new_caller(api.app, "default").get("/v1/jobs").status_code == 200


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('{"program_id": "x", "options": {"accelerator": "/etc/profile.toml"}}', "accelerator"),
        ('{"program_id": "x", "options": {"custom_ops": ["os"]}}', "custom_ops"),
        ('{"program_id": "x", "options": {"tolerance": NaN}}', "tolerance"),
        ('{"program_id": "x", "tags": ["a\\u0000"]}', "tags"),
        ('{"program_id": "x", "model_name": "\\ud800"}', "model_name"),
        ("[" * 100_000, "body"),
    ],
    ids=["path", "modules", "nan", "nul", "surrogate", "nesting"],
)
def test_a_bad_request_names_its_field(serve, body, named):
    response = serve().post("/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert named in refusal(response, 422, "invalid_request")


def test_a_long_poll_ends_with_the_job_or_the_time(api):
    job_id = submit(api)
    started = time.monotonic()
    assert api.get(f"/v1/jobs/{job_id}?wait=0.3").json()["status"] == "queued"
    assert time.monotonic() - started >= 0.3
    # More polls than the server has threads or database connections.
    with ThreadPoolExecutor(60) as pool:
        polls = [pool.submit(api.get, f"/v1/jobs/{job_id}?wait=3600") for _ in range(60)]
        time.sleep(0.3)
        api.post(f"/v1/jobs/{job_id}/cancel")
        assert {poll.result(60).json()["status"] for poll in polls} == {"cancelled"}


def test_prometheus_takes_the_operators_token_only(database_url, serve):
    api = serve(metrics_token="scrape", database_url=database_url)
    submit(api)
    refusal(api.get("/metrics"), 401, "unauthorized")
    text = api.get("/metrics", headers={"Authorization": "Bearer scrape"}).text
    assert 'graphlathe_jobs{device="cpu",status="queued"} 1.0' in text
    assert 'graphlathe_requests_total{method="POST",route="/v1/jobs",status="202"} 1.0' in text


def test_the_docs_load_nothing_from_other_hosts(serve):
    page = serve().get("/docs")
    assert page.status_code == 200
    assert "https://" not in page.text
