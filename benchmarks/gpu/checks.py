"""The tests for a GPU, and jobs in a worker's sandbox. Each raises unless all is well."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from torch import nn

import graphlathe
from graphlathe.limits import Limits
from graphlathe.report import Report
from graphlathe.support.float32 import float32_math
from graphlathe_workers import devices, sandbox
from graphlathe_workers.job_folder import Assignment, JobFolder
from graphlathe_workers.launcher import Launcher


def tests(selection: str) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu", "-k", selection]
    ran = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(ran.stdout)
    if ran.returncode:
        raise RuntimeError(ran.stdout.splitlines()[-1])
    return ran.stdout.splitlines()[-1]


def worker_job(format: str, device: str) -> str:
    """What a worker does between taking a job from its queue and storing the result."""
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 4)]
    net, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    options = {"target": device, "format": format, "tuning_seconds": 0}
    if format == "split":
        options["accelerator"] = "cuda" if device == "cuda" else "example-npu"
        options["target"] = "cpu"
    launcher = Launcher(devices.Machine.find([device]).gpu)
    with tempfile.TemporaryDirectory() as root, closing(launcher):
        folder, ticket = JobFolder(Path(root)), Path(root, "ticket")
        folder.work.mkdir()
        torch.export.save(torch.export.export(net, (x,)), folder.program)
        ticket.touch()
        os.utime(ticket, (time.time() + 3600,) * 2)
        order = Assignment(
            folder=folder.root,
            ticket=ticket,
            cache=folder.work,
            options=options,
            limits=Limits(),
            custom_ops=[],
            gpu=device == "cuda",
            confine=True,
            readable=[],
            hidden=[],
        )
        try:
            launcher.run(order, lambda pid: None, lambda: False)
        finally:
            print(folder.log.read_text())
        if folder.problem.exists():
            raise RuntimeError(folder.problem.read_text())
        report = Report.model_validate_json(folder.report.read_bytes())
        if failures := [found.failure for found in report.candidates if found.failure]:
            print(*failures, sep="\n")
        with torch.no_grad(), float32_math(False, False):
            got = graphlathe.load(folder.result)(x.to(options["target"]))
            torch.testing.assert_close(got.cpu(), net(x), rtol=1e-4, atol=1e-4)
    confined = ", ".join(sandbox.available()) or "nothing"
    return f"right, with {len(failures)} candidates out; the sandbox cut off {confined}"
