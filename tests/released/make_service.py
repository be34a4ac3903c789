"""Runs a release's service on SQLite and on Postgres, and packs what it stored beside this file.

Run it with that release's packages on PYTHONPATH. The files here are from commit 09f11b1. The two
kinds of hardware are one machine, whose /proc/cpuinfo is given two made-up names.
"""

import io
import json
import re
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.service.processes import Postgres, Server
from tests.support import require_program

FOLDER = Path(__file__).parent / "service"
QUICK = {"tuning_seconds": 0, "threads": 1, "strip_source": True}
# Name -> hardware, exported batch and the rest of the request. A batch of 2 is dynamic.
JOBS = {
    "first": ("A", 1, {"tags": ["nightly"]}),
    "batch 16": ("A", 16, {"tags": ["nightly"]}),
    "cached": ("A", 1, {"tags": ["branch"]}),
    "spelled out": ("A", 1, {"tags": ["nightly"], "options": {"target": "cpu"}}),
    "shaped": ("A", 2, {"options": {"shapes": {"input": [16, 3, 8, 8]}}}),
    "dry run": ("A", 1, {"options": {"accelerator": "example-npu", "dry_run": True}}),
    "failed": ("A", 1, {"options": {"shapes": {"absent": [1]}}}),
    "elsewhere": ("B", 1, {"tags": ["nightly"]}),
    "queued": ("B", 1, {"options": {"target": "cuda"}}),
}


def program(batch):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    sizes = ({0: torch.export.Dim("batch", max=64)},) if batch == 2 else None
    exported = torch.export.export(net, (torch.zeros(batch, 3, 8, 8),), dynamic_shapes=sizes)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, saved := io.BytesIO())
    return saved.getvalue()


@contextmanager
def serving(folder, hardware, **settings):
    real = Path("/proc/cpuinfo").read_text()
    (folder / "cpuinfo").write_text(re.sub("model name.*", f"model name: CPU {hardware}", real))
    disguise = 'mount --bind "$0" /proc/cpuinfo && hostname example && exec "$@"'
    server = Server(folder, **settings)
    server.command[:0] = ["unshare", "-Urmu", "sh", "-c", disguise, str(folder / "cpuinfo")]
    with server:
        yield server.http


def run_jobs(folder, **settings):
    """Returns each job's request, and what the service then said of it."""
    answers = {}
    for hardware in "AB":
        with serving(folder, hardware, **settings) as http:
            for name, (where, batch, request) in JOBS.items():
                if where != hardware:
                    continue
                stored = http.post("/v1/programs?name=net.pt2", content=program(batch)).json()
                options = QUICK | request.get("options", {})
                body = request | {"program_id": stored["id"], "options": options}
                job = http.post("/v1/jobs", json=body, headers={"Idempotency-Key": name}).json()
                path = f"/v1/jobs/{job['id']}"
                job = http.get(path, params={"wait": 0 if name == "queued" else 100}).json()
                log = http.get(f"{path}/log").text
                answers[name] = {"request": body, "program": stored, "job": job, "log": log}
    return answers


def pack(name, folder, answers):
    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    (folder / "answers.json").write_text(json.dumps(answers))
    with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as packed:
        for part in ("data", "answers.json", "dump.sql"):
            if (folder / part).exists():
                packed.add(folder / part, part, filter=anonymous)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        pack("sqlite", Path(name), run_jobs(Path(name)))
    with tempfile.TemporaryDirectory() as name, Postgres() as postgres:
        url = postgres.new_database()
        answers = run_jobs(Path(name), database_url=url)
        dump = [require_program("pg_dump"), "--no-owner", "--file", Path(name, "dump.sql"), url]
        subprocess.run(dump, check=True)
        pack("postgres", Path(name), answers)
