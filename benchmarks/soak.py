"""Runs many small jobs on three workers while breaking things at random, then audits every job.

Needs Postgres, Redis and leave to make a mount namespace. Exits with an error unless each job
succeeded exactly once and its download matches its checksum.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import psycopg
import redis as redis_client

from benchmarks.common import print_columns, print_header, print_row
from graphlathe import Client, ServiceError
from tests.service.processes import Postgres, Redis, Server, SmallDisk, Worker
from tests.service.programs import QUICK, tiny


def kill_job(worker: Worker) -> bool:
    with suppress(psutil.Error):
        for template in psutil.Process(worker.process.pid).children():
            for job in template.children():
                job.send_signal(signal.SIGKILL)
                return True
    return False


def freeze(worker: Worker, seconds: float, database: str | None = None) -> bool:
    """Stop the worker for a while. With `database`, only at a moment when it holds a row's lock."""
    locking = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'"
    locking += " AND backend_xid IS NOT NULL"
    if database is None:
        with worker.frozen():
            time.sleep(seconds)
        return True
    with psycopg.connect(database, autocommit=True) as connection:
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            if connection.execute(locking).fetchone():
                with worker.frozen():
                    time.sleep(0.2)
                    if connection.execute(
                        f"{locking} AND now() - state_change > '0.15 s'"
                    ).fetchone():
                        time.sleep(seconds)
                        return True
    return False


def fill(disk: SmallDisk, seconds: float) -> bool:
    with disk.filled():
        time.sleep(seconds)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--pause", type=float, default=3, help="mean seconds between faults")
    parser.add_argument("--limit", type=float, default=1800, help="seconds before giving up")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_header()
    chance = random.Random(arguments.seed)

    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        postgres, redis = running.enter_context(Postgres()), running.enter_context(Redis(folder))
        # Faults come far more often than in life, so one job may meet several.
        shared = {"lease_seconds": 6, "max_attempts": 10, "lock_dir": folder / "locks"}
        shared |= {"database_url": postgres.new_database(), "broker_url": redis.url}
        disk = running.enter_context(SmallDisk(folder / "disk", 256 * 2**20))
        shared |= {"storage_url": (disk.folder / "artifacts").as_uri()}
        api = Server(folder / "api", data_dir=disk.folder / "api", **shared)
        cpus = sorted(os.sched_getaffinity(0))
        workers = [  # The first two share a core.
            Worker(folder / f"worker{n}", "--cpus", cpu, data_dir=disk.folder / str(n), **shared)
            for n, cpu in enumerate((cpus[0], cpus[0], cpus[-1]))
        ]
        for process in (api, *workers):
            running.enter_context(disk.given(process))
        client = running.enter_context(Client(api.url, api.key))

        programs = []
        for seed in range(5):
            (folder / "net.pt2").write_bytes(tiny(seed))
            programs.append(client.upload(folder / "net.pt2").id)
        started = time.monotonic()
        ids = [
            client.submit(chance.choice(programs), use_cache=False, **QUICK).id
            for _ in range(arguments.jobs)
        ]

        def restart(process, end) -> bool:
            end(process)
            return bool(process.start())

        faults = {
            "kill -9 a job's subprocess": lambda: any(map(kill_job, chance.sample(workers, 3))),
            "kill -9 a worker": lambda: restart(chance.choice(workers), Worker.kill),
            "kill -9 the API": lambda: restart(api, Server.kill),
            "kill -9 Redis": lambda: restart(redis, Redis.kill),
            "flush Redis": lambda: redis_client.from_url(redis.url).flushall(),
            "restart Postgres": lambda: restart(postgres, Postgres.stop),
            "stop a worker for 10 s": lambda: freeze(chance.choice(workers), 10),
            "stop a worker for 10 s, holding a row's lock": lambda: freeze(
                chance.choice(workers), 10, shared["database_url"]
            ),
            "fill the disk for 4 s": lambda: fill(disk, 4),
        }
        caused: Counter[str] = Counter()
        deck: list[str] = []  # Shuffled, so that each fault comes before any comes again.
        while time.monotonic() - started < arguments.limit:
            if not any(next(client.jobs(status=status), None) for status in ("queued", "running")):
                break
            time.sleep(chance.uniform(0, 2 * arguments.pause))
            deck = deck or chance.sample([*faults], len(faults))
            name = deck.pop()
            caused[name] += faults[name]()
        seconds = time.monotonic() - started

        jobs = [client.wait(job_id, timeout=30) for job_id in ids]
        published = Counter(
            json.loads(line)["job_id"]
            for worker in workers
            for line in worker.log.read_text().splitlines()
            if '"message": "Succeeded"' in line
        )
        once = matching = 0
        for job in jobs:
            # A worker may be killed between publishing a result and logging that.
            once += client.log(job.id).count("Succeeded.") == 1 and published[job.id] <= 1
            try:
                matching += client.download(job.id, folder / "result.pt2").exists()
            except ServiceError as error:
                print(job.id, error, file=sys.stderr)

    print_columns(["Soak", "Count"])
    for row in (
        ("Jobs", len(jobs)),
        ("Seconds", round(seconds)),
        *sorted(caused.items()),
        ("Jobs that took more than one attempt", sum(job.attempts > 1 for job in jobs)),
        ("Jobs that succeeded exactly once", once),
        ("Downloads that match their checksum", matching),
    ):
        print_row(row)
    sys.exit(0 if once == matching == len(jobs) else 1)


if __name__ == "__main__":
    main()
