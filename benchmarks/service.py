"""What the service costs: moving a large file, answering polls, and starting a job.

The polling part needs Postgres and Redis installed.
"""

import argparse
import asyncio
import hashlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks.common import print_columns, print_header, print_row
from graphlathe import Client
from tests.service.processes import GRAPHLATHE, Postgres, Process, Redis, Server, free_port, until
from tests.service.programs import submit, tiny

MB = 10**6
# The peer: one primary-key read on a warm pool, without a transaction, a key or a log.
BARE = """
import sys, uvicorn
from fastapi import FastAPI
from sqlalchemy import bindparam, create_engine, select
from graphlathe_app.store.tables import jobs

url = sys.argv[1].replace("postgresql:", "postgresql+psycopg:")
engine = create_engine(url, isolation_level="AUTOCOMMIT", pool_size=20)
query = select(jobs.c.id, jobs.c.status, jobs.c.progress).where(jobs.c.id == bindparam("id"))
app = FastAPI()

@app.get("/v1/jobs/{job_id}")
def read(job_id: str) -> dict:
    with engine.connect() as connection:
        return connection.execute(query, {"id": job_id}).one()._asdict()

uvicorn.run(app, port=int(sys.argv[2]), access_log=False)
"""


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def copy_and_hash(source: Path, target: Path) -> None:
    digest = hashlib.sha256()
    with source.open("rb") as reading, target.open("wb") as writing:
        while chunk := reading.read(2**20):
            digest.update(chunk)
            writing.write(chunk)
        os.fsync(writing.fileno())


def transfers(folder: Path, size: int, rounds: int) -> None:
    source, copy = folder / "large.pt2", folder / "copy"
    source.write_bytes(tiny(ballast=size))
    tiny.cache_clear()
    os.sync()
    with Server(folder / "transfers", lease_seconds=3) as server:
        http, api = server.http, psutil.Process(server.process.pid)
        http.get(f"/v1/jobs/{submit(http)}?wait=100")  # The worker is now warm and idle.
        samples, done = [api.memory_info().rss], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                samples.append(api.memory_info().rss)

        def in_one_request() -> str:
            with source.open("rb") as file:
                chunks = iter(lambda: file.read(2**20), b"")
                return http.post("/v1/programs", content=chunks).raise_for_status().json()["id"]

        def download(program: str) -> None:
            digest = hashlib.sha256()
            with (
                http.stream("GET", f"/v1/programs/{program}/content") as got,
                copy.open("wb") as to,
            ):
                for chunk in got.iter_raw():
                    digest.update(chunk)
                    to.write(chunk)
                os.fsync(to.fileno())
            assert got.headers["ETag"] == f'"{digest.hexdigest()}"'

        times: dict[str, list[float]] = {}

        def timed(name: str, action: Callable[..., object], *arguments: object) -> object:
            copy.unlink(missing_ok=True)
            started = time.perf_counter()
            answer = action(*arguments)
            times.setdefault(name, []).append(time.perf_counter() - started)
            return answer

        def forget(program: object) -> None:
            http.delete(f"/v1/programs/{program}")
            stored = server.data_dir / "artifacts"
            until(
                lambda: all(f.stat().st_size < size for f in stored.glob("*/*")), ignoring=[OSError]
            )

        threading.Thread(target=watch, daemon=True).start()
        client = Client(server.url, server.key)
        for _ in range(rounds):
            timed("Copy, hash and sync the file", copy_and_hash, source, copy)
            program = timed("Upload in one request", in_one_request)
            timed("Download, hash and sync", download, program)
            forget(program)
            forget(timed("Upload with `Client`, resumable", lambda: client.upload(source).id))
        done.set()

    print_columns([f"{size / MB:,.0f} MB, median of {rounds}", "MB/s", "Share of the copy's speed"])
    baseline = statistics.median(next(iter(times.values())))
    for name, values in times.items():
        took = statistics.median(values)
        print_row([name, f"{size / MB / took:,.0f}", f"{baseline / took:.2f}"])
    print(f"\nThe API's memory rose by at most {(max(samples) - samples[0]) / MB:.0f} MB.\n")


async def connect(url: httpx.URL, key: str, path: str) -> Callable:
    """A connection that asks for `path`. httpx would be slower than the servers it measures."""
    reader, writer = await asyncio.open_connection(url.host, url.port)
    request = f"GET {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n\r\n".encode()

    async def ask() -> None:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))

    return ask


async def load(url: str, key: str, path: str, seconds: float, connections: int) -> list[float]:
    latencies, deadline = [], time.perf_counter() + seconds

    async def keep_asking() -> None:
        ask = await connect(httpx.URL(url), key, path)
        while (started := time.perf_counter()) < deadline:
            await ask()
            latencies.append(time.perf_counter() - started)

    await asyncio.gather(*(keep_asking() for _ in range(connections)))
    return latencies


async def among_waiters(
    server: Server, path: str, waited: list[str], seconds: float
) -> list[float]:
    url = httpx.URL(server.url)
    asks = [await connect(url, server.key, f"/v1/jobs/{job}?wait=600") for job in waited]
    polls = [asyncio.create_task(ask()) for ask in asks]
    await asyncio.sleep(2)
    latencies = await load(server.url, server.key, path, seconds, 1)
    assert not any(poll.done() for poll in polls)
    for poll in polls:
        poll.cancel()
    return latencies


def polling(folder: Path, seconds: float, rounds: int) -> None:
    with Postgres() as postgres, Redis(folder) as redis:
        database, port = postgres.new_database(), free_port()
        settings = {"database_url": database, "broker_url": redis.url, "requests_per_second": 1e9}
        with Server(folder / "polling", **settings) as server:
            # The API under test has no worker, so a second server finishes one job for it.
            with Server(
                folder / "once",
                database_url=database,
                storage_url=(server.data_dir / "artifacts").as_uri(),
            ) as once:
                job = once.http.get(f"/v1/jobs/{submit(once.http)}?wait=100").json()
            assert job["status"] == "succeeded", job
            request = {"program_id": job["program_id"]}
            queued = [server.http.post("/v1/jobs", json=request).json()["id"] for _ in range(500)]
            done, peer = f"/v1/jobs/{job['id']}", f"http://127.0.0.1:{port}"
            targets = {
                "A bare FastAPI route with one primary-key read": (peer, done),
                "The status of a finished job": (server.url, done),
                "The status of a queued job": (server.url, f"/v1/jobs/{queued[0]}"),
            }
            rates: dict[str, list[float]] = {name: [] for name in targets}
            with Process([sys.executable, "-c", BARE, database, port], folder / "bare.log"):
                until(lambda: httpx.get(peer + done).is_success, ignoring=[httpx.TransportError])
                for _ in range(rounds):
                    for name, (url, path) in targets.items():
                        answers = uvloop.run(load(url, server.key, path, seconds, 8))
                        rates[name].append(len(answers) / seconds)
            alone, crowded = [], []
            for _ in range(rounds):
                alone += uvloop.run(among_waiters(server, done, [], seconds))
                crowded += uvloop.run(among_waiters(server, done, queued, seconds))

    print_columns(["On Postgres, 8 connections", "Requests/s", "Share of the bare route's"])
    baseline = statistics.median(next(iter(rates.values())))
    for name, values in rates.items():
        rate = statistics.median(values)
        print_row([name, f"{rate:,.0f}", f"{rate / baseline:.2f}"])
    print()
    print_columns(["Latency of a status request", "Median ms", "p99 ms"])
    for name, values in (("Alone", alone), ("While 500 long polls wait", crowded)):
        cuts = statistics.quantiles(values, n=100)
        print_row([name, f"{cuts[49] * 1000:.2f}", f"{cuts[98] * 1000:.2f}"])
    print()


def warm_and_cold(folder: Path, rounds: int) -> None:
    source, output = folder / "tiny.pt2", folder / "fast.pt2"
    source.write_bytes(tiny())
    local = [*GRAPHLATHE, "optimize", str(source), "-o", str(output)]
    with Server(folder / "warm") as server, Client(server.url, server.key) as client:
        ways = {
            "A cold `graphlathe optimize`": lambda: subprocess.run(
                local, check=True, capture_output=True
            ),
            "Upload, a warm worker, download": lambda: client.optimize(
                source, output, use_cache=False
            ),
        }
        # The first round, which is dropped, fills both tuning caches.
        times = [[seconds_of(way) for way in ways.values()] for _ in range(rounds + 1)][1:]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    print_columns([f"A tiny job, median of {rounds}", "Seconds", "Share of the cold CLI's time"])
    for name, took in zip(ways, medians, strict=True):
        print_row([name, f"{took:.2f}", f"{took / medians[0]:.2f}"])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=3, help="of each spell of polling")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["transfers", "polling", "warm"])
    arguments = parser.parse_args()
    print_header()
    parts = {
        "transfers": lambda folder: transfers(folder, arguments.megabytes * MB, arguments.rounds),
        "polling": lambda folder: polling(folder, arguments.seconds, arguments.rounds),
        "warm": lambda folder: warm_and_cold(folder, arguments.rounds),
    }
    for name, part in parts.items():
        if arguments.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    main()
