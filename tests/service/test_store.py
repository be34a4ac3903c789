"""Job transitions and the lifetime of stored files, on SQLite and on Postgres."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import func, select, update

from graphlathe.catalog.runtimes import queues
from graphlathe_app.store import blobs, fleet, sweeper, tables, transitions
from tests.service.fixtures import new_caller
from tests.service.processes import until
from tests.service.programs import sample_report, submit, tiny

RESULT = bytes(range(256)) * 40


def take(service, seconds=60, devices=("cpu",), formats=("pt2",)):
    job_id = transitions.next_job(service.engine, queues(devices, formats))
    return job_id and transitions.claim(service.engine, job_id, "worker", seconds)


def store(service, project_id, content):
    sha256 = hashlib.sha256(content).hexdigest()
    path = service.settings.folder("made") / sha256
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return blobs.stored(service, project_id, path, sha256)


def publish(service, job):
    report = sample_report()
    with (
        store(service, job.project_id, RESULT) as result,
        store(service, job.project_id, report.model_dump_json().encode()) as saved,
    ):
        outputs = {"result_blob": result, "report_blob": saved, "result_size": len(RESULT)}
        return transitions.succeed(service.engine, job, report, **outputs)


def objects(service):
    sweeper.sweep(service)
    return [path for path in service.artifacts.folder.rglob("*") if path.is_file()]


def test_one_of_many_workers_gets_a_job(api, service):
    job_id = submit(api)
    with ThreadPoolExecutor(8) as pool:
        won = pool.map(lambda name: transitions.claim(service.engine, job_id, name, 60), "abcdefgh")
    assert sum(job is not None for job in won) == 1


def test_success_stores_metrics_as_columns_and_happens_once(api, service):
    job_id = submit(api)
    job = take(service)
    assert publish(service, job)
    assert not publish(service, job)
    assert not transitions.fail(service.engine, job, "late", "Too late.")
    shown = api.get(f"/v1/jobs/{job_id}").json()
    assert (shown["status"], shown["progress"], shown["error"]) == ("succeeded", 1, None)
    assert shown["metrics"]["speedup"] == 2
    assert shown["metrics"]["transpose_bytes_before"] == 4 * 2**32
    with service.engine.connect() as connection:
        passes = connection.execute(select(tables.job_passes)).all()
    assert [(row.name, row.rewrites) for row in passes] == [("simplify", 1)]
    assert api.get(f"/v1/jobs/{job_id}/report").json()["timing"]["verdict"] == "faster"
    assert api.post(f"/v1/jobs/{job_id}/cancel").status_code == 409


def test_a_lost_lease_cannot_publish_and_attempts_are_bounded(api, service):
    job_id = submit(api)
    for _ in range(service.settings.max_attempts):
        stale = take(service, seconds=-1)
        sweeper.sweep(service)
        assert not transitions.renew(service.engine, stale, 60)
        assert not publish(service, stale)
    job = api.get(f"/v1/jobs/{job_id}").json()
    assert (job["status"], job["error"]["code"], job["attempts"]) == ("failed", "worker_lost", 3)
    assert len(objects(service)) == 1  # The program; nothing of the refused results.


def test_a_renewed_lease_is_kept_and_a_cancelled_one_is_not(api, service):
    job_id = submit(api)
    job = take(service, seconds=30)
    assert transitions.renew(service.engine, job, 60, "a\0b\n", stage="verify", progress=0.5)
    sweeper.sweep(service)
    shown = api.get(f"/v1/jobs/{job_id}").json()
    assert (shown["status"], shown["stage"], shown["progress"]) == ("running", "verify", 0.5)
    for _ in range(2):
        assert api.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    assert not publish(service, job)
    assert api.get(f"/v1/jobs/{job_id}/log").text == "a?b\nCancelled.\n"


def test_a_backlog_does_not_starve_another_project(api, service):
    other = new_caller(api.app, "other")
    backlog = [submit(api) for _ in range(4)]
    late = [submit(other) for _ in range(2)]
    order = []
    while job := take(service):
        order.append(job.id)
        transitions.fail(service.engine, job, "done", "Done.")
    assert order == [backlog[0], late[0], backlog[1], late[1], *backlog[2:]]


def test_a_job_waits_for_a_worker_that_can_run_it_and_says_so(api, service):
    def reason(job_id):
        return api.get(f"/v1/jobs/{job_id}").json()["waiting_for"]

    on_gpu = submit(api, options={"target": "cuda"})
    compiled = submit(api, options={"format": "aoti"})
    assert reason(on_gpu) == "No worker is running."
    worker = {"id": "w", "name": "w", "devices": {"cpu": "A CPU"}, "formats": ["pt2"], "threads": 1}
    fleet.check_in(service.engine, worker | {"versions": {}, "sandbox": []}, 60)
    until(lambda: reason(on_gpu) != "No worker is running.")  # Polls reuse the list for a moment.
    assert reason(on_gpu) == "No live worker has a cuda device."
    assert reason(compiled) == "No live cpu worker can build the aoti format."
    assert take(service) is None
    plain = submit(api)
    assert reason(plain) is None
    assert take(service).id == plain
    assert take(service, devices=["cuda"]).id == on_gpu


def test_files_are_stored_once_and_kept_while_in_use(api, service):
    first, second = (api.get(f"/v1/jobs/{submit(api)}").json() for _ in range(2))
    assert len(objects(service)) == 1
    assert api.delete(f"/v1/programs/{first['program_id']}").status_code == 409
    assert api.delete(f"/v1/jobs/{first['id']}").status_code == 409
    for _ in range(2):
        publish(service, take(service))

    assert api.delete(f"/v1/programs/{first['program_id']}").status_code == 204
    assert api.delete(f"/v1/jobs/{first['id']}").status_code == 204
    assert len(objects(service)) == 3
    assert api.get(f"/v1/programs/{second['program_id']}/content").content == tiny()
    assert api.get(f"/v1/jobs/{second['id']}/result").content == RESULT

    api.delete(f"/v1/programs/{second['program_id']}")
    api.delete(f"/v1/jobs/{second['id']}")
    assert objects(service) == []


def test_a_file_that_is_being_stored_again_is_not_collected(api, service):
    program = api.post("/v1/programs", content=tiny()).json()
    with store(service, api.project_id, tiny()):
        api.delete(f"/v1/programs/{program['id']}")
        assert len(objects(service)) == 1
    assert objects(service) == []


def test_retention_is_opt_in_and_spares_what_is_needed(api, service):
    done, waiting = submit(api), submit(api, tiny(1))
    publish(service, take(service))
    long_ago = datetime.now(UTC) - timedelta(days=400)
    with service.engine.begin() as connection:
        connection.execute(update(tables.files).values(used_at=long_ago))
        connection.execute(update(tables.jobs).filter_by(id=done).values(retained_since=long_ago))
    assert len(objects(service)) == 4

    service.settings.retention_days = 30
    assert len(objects(service)) == 2
    assert api.get(f"/v1/jobs/{done}/result").json()["error"]["code"] == "expired"
    assert api.get(f"/v1/jobs/{done}/report").status_code == 200
    needed = api.get(f"/v1/jobs/{waiting}").json()["program_id"]
    assert [item["id"] for item in api.get("/v1/programs").json()["items"]] == [needed]


def test_an_idempotency_key_makes_one_job(api, service):
    program = api.post("/v1/programs", files={"file": io.BytesIO(tiny())}).json()

    def send(**request):
        body = {"program_id": program["id"], **request}
        return api.post("/v1/jobs", json=body, headers={"Idempotency-Key": "nightly"})

    with ThreadPoolExecutor(6) as pool:
        assert len({job.json()["id"] for job in pool.map(lambda _: send(), range(6))}) == 1
    for change in ({"tags": ["x"]}, {"options": {"threads": 1}}, {"model_name": "x"}):
        assert send(**change).status_code == 409
    submit(new_caller(api.app, "other"), headers={"Idempotency-Key": "nightly"})
    with service.engine.connect() as connection:
        assert connection.scalar(select(func.count()).select_from(tables.jobs)) == 2


@pytest.mark.parametrize("query", [{}, {"tag": "odd"}, {"model_name": "even", "status": "queued"}])
def test_pages_hold_each_job_once_even_at_equal_times(api, service, query):
    kinds = ["even", "odd"] * 3
    made = {submit(api, model_name=kind, tags=[kind, "all", kind]): kind for kind in kinds}
    with service.engine.begin() as connection:
        for table in (tables.jobs, tables.job_tags):
            connection.execute(update(table).values(created_at=datetime(2030, 1, 1, tzinfo=UTC)))
    seen, cursor = [], {}
    while cursor is not None:
        page = api.get("/v1/jobs", params={**query, **cursor, "limit": 2}).json()
        seen += page["items"]
        cursor = page["next"] and {"cursor": page["next"]}
    wanted = [job for job, kind in made.items() if not query or kind in query.values()]
    assert [job["id"] for job in seen] == sorted(wanted, reverse=True)
    assert all(job["tags"] == ["all", job["model_name"]] for job in seen)
