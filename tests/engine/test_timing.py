"""What is timed, what is chosen by it, and what the report then says."""

import torch
from torch import nn

import graphlathe
from graphlathe.timing import measure, tuning
from tests.engine.harness import Net, Optimized, conv, image, operators


def test_a_slower_result_is_delivered_only_on_request(upload, monkeypatch):
    monkeypatch.setattr("graphlathe.jobs.job.interleave", lambda *_: [[1.0] * 9, [2.0] * 9])
    automatic = graphlathe.optimize(upload, tuning_seconds=0)
    assert operators(automatic.program) == operators(torch.export.load(upload))
    assert any("unchanged" in note for note in automatic.report.notes)
    requested = graphlathe.optimize(upload, tuning_seconds=0, enable=["kernels"]).report
    assert "As requested, it takes 2.00x the upload's time." in requested.notes


def test_choices_are_timed_once_and_then_cached(upload, monkeypatch):
    races = []

    def last_one_wins(calls, *args, **kwargs):
        races.append(len(calls))
        return [[1 / (1 + place)] * 5 for place in range(len(calls))]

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
    assert measure.paired([0.9, 1.1] * 10, [1.0] * 20).verdict == "no gain"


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
