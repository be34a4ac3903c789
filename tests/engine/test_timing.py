"""What is timed, what is chosen by it, and what the report then says."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import graphlathe
from graphlathe.jobs import plain
from graphlathe.timing import measure, tuning
from tests.engine.harness import Net, Optimized, conv, image, operators


def test_a_slower_result_is_delivered_only_on_request(upload, monkeypatch):
    monkeypatch.setattr("graphlathe.jobs.job.interleave", lambda *_, **__: [[1.0] * 9, [2.0] * 9])
    automatic = graphlathe.optimize(upload, tuning_seconds=0)
    assert operators(automatic.program) == operators(torch.export.load(upload))
    assert any("unchanged" in note for note in automatic.report.notes)
    requested = graphlathe.optimize(upload, tuning_seconds=0, enable=["kernels"]).report
    assert "As requested, it takes 2.00x the upload's time." in requested.notes


def test_choices_are_timed_once_and_then_cached(upload, monkeypatch):
    races = []

    def last_one_wins(calls, *args, **kwargs):
        races.append(len(calls))
        return [measure.Samples([1 / (1 + place)] * 9) for place in range(len(calls))]

    monkeypatch.setattr(tuning, "interleave", last_one_wins)
    first = graphlathe.optimize(upload, enable=["dead-code"]).report
    count = len(races)
    second = graphlathe.optimize(upload, enable=["dead-code"], tuning_seconds=0).report
    assert count == len(races) > 0
    assert [step.rewrites for step in first.passes] == [step.rewrites for step in second.passes]
    assert "timing shows no gain" in [e.detail for s in first.passes for e in s.refusals]


def test_the_interval_comes_from_the_sign_test():
    timing = measure.paired([float(n) for n in range(1, 21)], [1.0] * 20)
    assert (timing.speedup, timing.interval, timing.before.p90_ms) == (10.5, (6, 15), 18)
    assert measure.paired([0.98, 1.02] * 10, [1.0] * 20).verdict == "no gain"
    assert measure.paired([0.6, 1.1] * 10, [1.0] * 20).verdict == "unclear"


@pytest.fixture
def busy_cores():
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    others = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in range(2 * os.cpu_count())]
    for other in others:
        other.stdout.readline()
    yield
    for other in others:
        other.kill()
        other.communicate()


def test_other_work_on_the_cores_is_noticed(busy_cores):
    def work():
        return sum(range(1_000_000))

    timing = measure.paired(*measure.interleave([work, work], seconds=0.1, warmup=1))
    assert (timing.disturbed, timing.verdict) == (True, "unclear")


def test_sampling_goes_on_while_the_answer_is_open(monkeypatch):
    monkeypatch.setattr(measure, "seconds_without_a_core", lambda: 0)
    found = measure.interleave([int], seconds=9, rounds=(3, 5), is_open=lambda s: len(s[0]) < 12)
    assert len(found[0]) == 12


@pytest.mark.parametrize("disturbed", [True, False])
def test_only_clear_wins_are_taken_and_cached(upload, monkeypatch, cold_cache, disturbed):
    def rivals_lead(calls, *args, **kwargs):
        rival = [0.5] * 9 if disturbed else [0.5, 0.5, 2] * 3
        samples = [measure.Samples(rival if place else [1] * 9) for place in range(len(calls))]
        samples[0].disturbed = disturbed
        return samples

    monkeypatch.setattr(tuning, "interleave", rivals_lead)
    timed, untimed = (
        graphlathe.optimize(upload, enable=["dead-code"], tuning_seconds=seconds).report
        for seconds in (30, 0)
    )
    assert not list(cold_cache.rglob("tuning/*"))
    assert not any(event.rule == "conv-shuffle" for step in timed.passes for event in step.rewrites)
    assert timed.after.flops == untimed.after.flops
    assert not disturbed or any("Other work" in note for note in timed.notes)


def test_a_tuning_folder_that_cannot_be_written_costs_only_the_cache(upload, monkeypatch):
    monkeypatch.setattr(tuning, "clear_winner", lambda samples: 0)
    monkeypatch.setattr(measure, "seconds_without_a_core", lambda: 0)
    # Root writes anywhere else.
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", "/proc")
    monkeypatch.setattr(Path, "mkdir", lambda *_, **__: None)
    assert graphlathe.optimize(upload).report.verification.cases


@pytest.mark.parametrize("faster", [True, False])
def test_a_result_grows_only_to_be_clearly_faster(monkeypatch, faster):
    net = Net(lambda s, x: x + s.w.repeat(200_000).cos(), w=torch.randn(4))
    monkeypatch.setattr(plain, "interleave", lambda *_, **__: [[1.0 + faster] * 9, [1.0] * 9])
    monkeypatch.setattr(plain, "_slower", lambda delivery: False)
    report = graphlathe.optimize(torch.export.export(net, (torch.ones(1),))).report
    assert (report.after.size_bytes > 3e6) == faster
    assert (
        any("for the sake of constant-folding (3.1 MiB)" in note for note in report.notes) == faster
    )


def test_layout_copies_are_those_that_pytorch_executes():
    report = Optimized(Net(lambda s, x: x.mT.contiguous().sin().mT.contiguous()), image()).report
    assert report.before.layout_copies.model_dump() == {"count": 2, "bytes": 2 * 4 * 288}
    assert report.after.layout_copies.count == 0


def test_gathering_windows_is_not_a_transpose(monkeypatch):
    def product_if_offered(self, key, versions, bench=None):
        return "oneDNN matrix product" if "oneDNN matrix product" in versions else None

    monkeypatch.setattr(tuning.Tuner, "choose", product_if_offered)
    done = Optimized(nn.Sequential(conv(4, 64)), image())
    assert done.operators["unfold"] == 2
    assert done.report.after.transposes == done.report.before.transposes
