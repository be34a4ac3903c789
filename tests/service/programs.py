"""Tiny programs, and what a worker needs in order to run the troubled ones."""

import io
import os
import re
from functools import cache
from pathlib import Path

import torch

from graphlathe.options import Options
from graphlathe.report import Report
from tests.service.operators import troubles  # noqa: F401
from tests.service.processes import until

QUICK = {"tuning_seconds": 0, "threads": 1}
_IMPORTS = [str(Path(__file__).with_name("operators")), os.environ.get("PYTHONPATH")]
TROUBLES = {"custom_ops": "troubles", "PYTHONPATH": os.pathsep.join(filter(None, _IMPORTS))}


def _saved(module, *inputs):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(module.eval(), inputs), buffer)
    return buffer.getvalue()


@cache
def tiny(seed=0, ballast=0):
    """The bytes of a small convolutional network, with `ballast` more bytes of weights."""
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    net[1].running_mean.normal_()
    if ballast:
        net.register_buffer("ballast", torch.randint(256, (ballast,), dtype=torch.uint8))
    return _saved(net, torch.randn(1, 3, 16, 16))


def heavy(mib):
    """A program whose result is as large as it is."""
    return _saved(torch.nn.Linear(512, 512 * mib, bias=False), torch.randn(1, 512))


def troubled(action, argument=""):
    class Troubled(torch.nn.Module):
        def forward(self, x):
            return torch.ops.troubles.act(x, action, str(argument)) * 2

    return _saved(Troubled(), torch.randn(4))


def submit(http, content=None, headers=None, **request):
    """Upload a program, submit a job for it and return the job's id."""
    program = http.post("/v1/programs", content=content or tiny())
    assert program.status_code == 201, program.text
    body = {"program_id": program.json()["id"], **request}
    body["options"] = QUICK | request.get("options", {})
    job = http.post("/v1/jobs", json=body, headers=headers)
    assert job.status_code == 202, job.text
    return job.json()["id"]


def finished(http, job_id, status="succeeded"):
    job = http.get(f"/v1/jobs/{job_id}", params={"wait": 110}).json()
    assert job["status"] == status, (job, http.get(f"/v1/jobs/{job_id}/log").text)
    return job


def holding(http, job_id, times=1):
    """Wait until a `hold` program holds. Returns the ids of its process and of that one's child."""

    def pids():
        log = http.get(f"/v1/jobs/{job_id}/log").text
        assert "Failed" not in log, log
        return re.findall(r"holding (\d+) (\d+)", log)[times - 1 :]

    return [int(pid) for pid in until(pids)[0]]


def sample_report():
    """For tests of the store, which needs a report but not the engine."""

    def side(transposes):
        traffic = {"count": transposes, "bytes": transposes * 2**32}
        sizes = {"nodes": 9, "flops": 2**40, "size_bytes": 5}
        return sizes | {"transposes": traffic, "layout_copies": traffic}

    def latency(ms):
        return {"median_ms": ms, "p90_ms": ms, "samples_ms": [ms]}

    versions = {"torch": "2", "exported_with": "2", "graphlathe": "0"}
    timing = {"speedup": 2, "interval": (1.9, 2.1), "verdict": "faster"}
    return Report(
        target="cpu",
        format="pt2",
        options=Options(),
        environment={"hardware": "A CPU", "threads": 1, **versions},
        before=side(4),
        after=side(1),
        timing={"before": latency(4), "after": latency(2), **timing},
        verification={"cases": 1, "sizes": [], "max_error": 1e-7, "bound": 1e-4},
        passes=[{"name": "simplify", "rewrites": [{"rule": "dead-code", "module": ""}]}],
        needs=[],
    )
