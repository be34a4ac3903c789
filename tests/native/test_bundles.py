"""Native results as their users get them."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphlathe
from graphlathe.backends.native import tuning
from graphlathe.bundles import machine
from graphlathe.bundles.admission import InvalidInputs
from tests.engine.harness import Net, network
from tests.native.support import Built, assert_as_exact_as_eager

NETWORK = network()


def images(batch):
    return torch.randn(batch, 4, 6, 6)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    sizes = ({0: torch.export.Dim("batch", max=512)},)
    program = torch.export.export(NETWORK, (images(16),), dynamic_shapes=sizes)
    return graphlathe.optimize(program, tmp_path_factory.mktemp("native") / "out", format="native")


def test_the_report_times_each_kernel_and_a_few_sizes(result):
    report = result.report
    assert report.breakdown.share == 1 and not report.breakdown.fallbacks
    assert {"0", "3", "5"} <= {kernel.module for kernel in report.breakdown.kernels}
    assert all(kernel.ms > 0 for kernel in report.breakdown.kernels)
    plan = (result.path / "plan.txt").read_text()
    assert all(f"{kernel.name} ({kernel.module})" in plan for kernel in report.breakdown.kernels)
    sizes = [(each.sizes.partition("x")[0], each.share) for each in report.workloads]
    assert sizes == [("16", 1), ("2", 0), ("64", 0)]


def test_it_runs_on_arrays_without_torch(result):
    x = images(3)
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'scipy', 'sympy', 'httpx', 'jinja2']))\n"
        "import graphlathe, numpy\n"
        f"x = numpy.array({x.tolist()}, 'float32', order='F')\n"
        f"print(graphlathe.load({str(result.path)!r}, threads=2)(x).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert_as_exact_as_eager(torch.tensor(eval(printed)), NETWORK, [x])
    with pytest.raises(InvalidInputs, match="must be float32, not float64"):
        graphlathe.load(result.path)(np.zeros((1, 4, 6, 6)))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_calls_side_by_side_do_not_mix(result, threads):
    run, batches = graphlathe.load(result.path, threads=threads), [images(n) for n in (1, 200, 37)]
    expected = [run(x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        for at, got in enumerate(pool.map(run, batches * 20)):
            torch.testing.assert_close(got, expected[at % 3])
    assert_as_exact_as_eager(expected[1], NETWORK, [batches[1]])


def test_idle_threads_sleep_and_a_fork_goes_on(result):
    run, x = graphlathe.load(result.path, threads=4), images(200).numpy()
    others = set(Path("/proc/self/task").iterdir())
    expected = run(x)
    pool = set(Path("/proc/self/task").iterdir()) - others
    assert len(pool) == 3
    deadline = time.monotonic() + 60
    while not all("(sleeping)" in (thread / "status").read_text() for thread in pool):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(run(x), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_cpu_without_its_instructions_is_refused(result, monkeypatch):
    monkeypatch.setattr(machine, "cpu_field", lambda name: "sse2")
    with pytest.raises(graphlathe.Unsupported, match=r"fma|asimd"):
        graphlathe.load(result.path)


def test_what_has_no_kernel_runs_in_pytorch_and_is_named():
    net = Net(lambda s, x: s.b(s.a(x).sort().values), a=nn.Linear(8, 8), b=nn.Linear(8, 2))
    x = torch.randn(3, 8)
    done = graphlathe.optimize(torch.export.export(net, (x,)), format="native", tuning_seconds=0)
    assert [found.operator for found in done.report.breakdown.fallbacks] == ["aten.sort"]
    assert 0 < done.report.breakdown.share < 1
    assert_as_exact_as_eager(done.module()(x), net, [x])


def test_timed_choices_are_remembered(tmp_path, monkeypatch):
    builds = []

    def the_second_is_fastest(portions, own):
        builds.append(len(own))
        return [
            dict.fromkeys(own[0][0].sites, np.ones(3) / (1 + (at == 1))) for at in range(len(own))
        ]

    monkeypatch.setattr(tuning, "_times", the_second_is_fastest)
    program = torch.export.export(nn.Linear(64, 64), (torch.randn(40, 64),))
    plain, timed, again = (Built(program, tmp_path, autotune=seconds) for seconds in (0, 60, 60))
    assert plain.kernels != timed.kernels == again.kernels and len(builds) == 1


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1003, 24)
        self.register_buffer("keys", torch.zeros(1, 2, 20, 12))

    def forward(self, ids, places):
        x = self.table(ids).unflatten(2, (2, 12)).transpose(1, 2)
        self.keys.index_copy_(2, places.clamp(max=99), x)
        seen = torch.arange(20) <= places[:, None]
        mixed = F.scaled_dot_product_attention(x, self.keys, self.keys, seen)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.table.weight)


@torch.no_grad()
def test_a_cache_is_filled_in_place_and_a_tied_table_is_stored_once(tmp_path):
    decoder, length = Decoder(), torch.export.Dim("length", max=19)
    given = torch.randint(1003, (1, 5)), torch.arange(5)
    built = Built(
        torch.export.export(decoder, given, dynamic_shapes=({1: length}, {0: length})), tmp_path
    )
    assert "scatter" in built.kernels
    assert (tmp_path / "weights.bin").stat().st_size < 1.1 * decoder.table.weight.nbytes
    run = built.load()
    for places in (range(11), [11], [12, 13], [25], [-1], [14]):
        given = torch.randint(1003, (1, len(places))), torch.tensor(places)
        if places[0] in range(20):
            torch.testing.assert_close(run(*given), decoder(*given), rtol=1e-4, atol=1e-4)
        else:
            with pytest.raises(InvalidInputs, match="outside its table"):
                run(*given)
        assert torch.equal(run.state[0], decoder.keys)


@torch.no_grad()
def test_a_cache_whose_old_values_are_returned_is_not_overwritten(tmp_path):
    class Remembers(Decoder):
        def forward(self, new, places):
            old = self.keys.clone()
            self.keys.index_copy_(2, places, new)
            return old

    given = torch.ones(1, 2, 2, 12), torch.arange(2)
    run = Built(torch.export.export(Remembers(), given), tmp_path).load()
    assert [run(*given).sum() for _ in range(2)] == [0, 48]


def test_a_floor_counts_neither_an_embedding_nor_a_transposed_convolutions_zeros():
    def forward(s, ids):
        return s.up(s.table(ids).permute(0, 3, 1, 2))

    net = Net(forward, table=nn.Embedding(50000, 16), up=nn.ConvTranspose2d(16, 8, 2, 2))
    program = torch.export.export(net, (torch.randint(99, (1, 6, 6)),))
    result = graphlathe.optimize(program, format="native", tuning_seconds=0)
    (function,) = json.loads((result.path / "model.json").read_text())["functions"]
    assert sum(kernel["flops"] for kernel in function["kernels"]) == 2 * 36 * 16 * 8 * 4
    assert sum(kernel["bytes"] for kernel in function["kernels"]) < 10000
