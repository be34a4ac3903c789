import os

import pytest
import torch

from graphlathe.archive.writer import write
from graphlathe.catalog.runtimes import TORCH
from graphlathe.jobs import workshop
from graphlathe.support.warm import warm_server

FAULTY = """
import os, signal, time, torch

@torch.library.custom_op("faulty::act", mutates_args=())
def act(x: torch.Tensor) -> torch.Tensor:
    if x[0] == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if x[0] == 2:
        time.sleep(60)
    if x[0] == 3:
        return torch.ones(50_000_000)[:1].clone()
    raise ValueError("no such case")

act.register_fake(torch.empty_like)
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("faulty")

    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.ops.faulty.act(x)

    write(torch.export.export(Net(), (torch.ones(1),)), tmp_path / "net.pt2")
    return tmp_path / "net.pt2"


def test_a_crash_a_hang_or_an_error_costs_one_candidate(faulty, tmp_path, monkeypatch):
    monkeypatch.setattr(workshop, "STEP_SECONDS", 10)
    orders, eager = [], TORCH.backend
    for case in (2, 1, 3, 4):
        inputs, folder = tmp_path / f"{case}.inputs", tmp_path / str(case)
        torch.save([torch.full((1,), float(case))], inputs)
        given = {"program": faulty, "inputs": inputs, "folder": folder}
        orders.append(workshop.Conversion(backend=eager, runs=[{}], **given))
    (hung,), (killed,), (fine,), (failed,) = workshop.fulfil(orders, ["faulty"])
    assert hung.failure == "its first run hung for 10 s"
    assert killed.failure == "its first run was killed by SIGKILL"
    assert failed.failure == "ValueError: no such case"
    assert fine.failure is None
    assert 200e6 < fine.peak_memory_bytes < 600e6


def test_the_server_is_kept_until_a_setting_that_it_has_read_changes():
    def serving(**env):
        with warm_server(workshop.__name__, os.environ | env) as server:
            return server

    first = serving()
    assert serving(GRAPHLATHE_CACHE_DIR="elsewhere") is first and first.alive
    second = serving(CXX="another-compiler")
    assert second is not first and not first.alive
    with pytest.raises(KeyboardInterrupt), warm_server(workshop.__name__, os.environ) as third:
        raise KeyboardInterrupt
    assert not second.alive and not third.alive
