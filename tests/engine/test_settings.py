"""Torch's process-wide settings, which a job or a bundle must leave as it found them."""

import subprocess
import sys
import threading

import pytest
import torch

from graphlathe.support.float32 import shared_float32_math

SCRIPT = """
import torch, graphlathe
backends = torch.backends

def state():
    knobs = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    found = [knob.fp32_precision for knob in knobs]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found

program = torch.export.export(torch.nn.Linear(64, 64), (torch.randn(64, 64),))
for setting in {settings!r}:
    exec(setting)
    before = state()
    report = graphlathe.optimize(program, tuning_seconds=0, target="edge").report
    assert report.verification.max_error < 1e-5
    assert state() == before, (setting, before, state())
"""


def test_a_job_works_under_any_precision_switches_and_puts_them_back():
    settings = [
        "pass",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cudnn.allow_tf32 = False",
    ]
    subprocess.run([sys.executable, "-c", SCRIPT.format(settings=settings)], check=True)


@pytest.mark.parametrize("second", [False, True])
def test_overlapping_calls_each_keep_their_setting(second):
    before, inside, seen = torch.backends.cudnn.allow_tf32, threading.Event(), []
    first_done = threading.Event()

    def later():
        with shared_float32_math(second):
            inside.set()
            first_done.wait()
            seen.append(torch.backends.cudnn.allow_tf32)

    with shared_float32_math(False):
        (thread := threading.Thread(target=later)).start()
        assert inside.wait(0.2 if second else 60) is not second
        seen.append(torch.backends.cudnn.allow_tf32)
    first_done.set()
    thread.join()
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False, second], before)
