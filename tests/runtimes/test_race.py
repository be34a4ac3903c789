import math
import subprocess
import sys
import threading
import time

import pytest
import torch

import graphlathe
from graphlathe import Unsupported, interface
from graphlathe.bundles.manifest import (
    read_manifest,
)
from graphlathe.jobs import fastest
from graphlathe.timing import turns
from tests.engine.harness import Net
from tests.runtimes.support import (
    Small,
    assert_behaves_like,
    export_case,
    small_call,
    small_program,
)
from tests.support import require_program


def by_name(report):
    return {(found.runtime, found.graph): found for found in report.candidates}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    require_program("g++")
    output = tmp_path_factory.mktemp("aoti") / "result"
    return graphlathe.optimize(small_program(), output, format="aoti", tuning_seconds=0)


def test_aoti_runs_like_the_original_at_other_sizes(compiled):
    for batch in (1, 7):
        assert_behaves_like(graphlathe.load(compiled.path), Small(), *small_call(batch))
    args, kwargs = small_call(9)
    with pytest.raises(ValueError, match="axis 0 of x must be at most 8"):
        graphlathe.load(compiled.path)(*args, **kwargs)


def test_the_report_has_the_upload_beside_our_graph(compiled):
    found = by_name(compiled.report)
    assert set(found) == {("torch", "uploaded"), ("aoti", "uploaded"), ("aoti", "optimized")}
    for graph in ("uploaded", "optimized"):
        candidate = found["aoti", graph]
        assert candidate.max_error < 1e-5
        assert candidate.latency.samples_ms and candidate.peak_memory_bytes
        assert candidate.build_seconds
    assert sum(candidate.delivered for candidate in found.values()) == 1
    assert f"torch {torch.__version__.partition('+')[0]}" in compiled.report.needs


def test_the_aoti_usage_works_without_graphlathe(compiled):
    script = (
        "import sys, torch\n"
        "sys.modules['graphlathe'] = None\n"
        "inputs = [torch.zeros(3, 3, 8, 8), torch.zeros(4), torch.zeros(())]\n"
        f"{read_manifest(compiled.path).usage}"
        "print(results[0].item(), list(results[1].shape))\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=compiled.path, text=True)
    assert printed.strip() == "1.0 [3, 4]"


def test_fastest_goes_on_without_a_compiler_or_a_right_answer(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    program = export_case("half_precision_round_trip_in_elementwise_chain")
    result = graphlathe.optimize(program, format="fastest", tuning_seconds=0)
    found = by_name(result.report)
    assert "needs a C++ compiler" in found["aoti", "optimized"].failure
    # OpenVINO drops the cast to half precision.
    assert "differs" in found["openvino", "optimized"].failure
    assert found["onnxruntime", "uploaded"].latency and found["torch", "optimized"].latency
    assert_behaves_like(result.module(), program.module(), *program.example_inputs)


def test_a_format_that_cannot_be_built_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Unsupported, match="no-such-compiler is not on PATH"):
        graphlathe.optimize(export_case("pixel_shuffle_between_convs"), format="aoti")


def test_a_requested_interface_is_delivered_without_source_paths():
    program = export_case("strided_stems_on_indivisible_sizes")
    options = {"channels_last": ["x"], "strip_source": True, "tuning_seconds": 0}
    result = graphlathe.optimize(program, format="onnx", **options)
    (x,), _ = program.example_inputs
    outputs = result.module()(interface.apply(result.report.interface[0], x))
    torch.testing.assert_close(outputs, program.module()(x), rtol=1e-4, atol=1e-4)
    assert b"hard_cases.py" not in (result.path / "model.onnx").read_bytes()
    assert set(read_manifest(result.path).files) == {"model.onnx", "model.onnx.data"}


def test_a_turn_starts_only_when_the_last_runtimes_threads_are_idle(monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST_WAIT", 5)
    # A clock that runs while a pool spins; the real one would depend on the machine's load.
    pools, overlaps = [], []
    spinning = lambda: any(pool.is_alive() for pool in pools)  # noqa: E731
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "process_time", lambda: next(ticks) if spinning() else 10**7)

    def leaves_a_pool_spinning():
        pools.append(threading.Timer(0.05, int))
        pools[-1].start()

    calls = [leaves_a_pool_spinning, lambda: overlaps.append(spinning())]
    samples = turns.take_turns(calls, "cpu", seconds=0, least=2)
    assert min(map(len, samples)) >= 2
    assert overlaps and not any(overlaps)


def test_a_variant_reverses_a_guess_of_the_cost_model():
    net = Net(lambda s, x: s.a(x) * s.b(x), a=torch.nn.Linear(6, 6), b=torch.nn.Linear(6, 6))
    program = torch.export.export(net, (torch.randn(3, 6),))
    report = graphlathe.optimize(program, format="onnx").report
    variants = [found for found in report.candidates if found.settings == "with merge-siblings"]
    assert variants and all(found.latency for found in variants)


def test_fastest_falls_back_to_fusion_groups_where_aotinductor_cannot_compile():
    require_program("g++")
    net = Net(lambda s, x, count: (x.sin() * x).tanh()[:count])
    sizes = ((None, torch.export.Dim.DYNAMIC),)
    program = torch.export.export(net, (torch.randn(9, 64), 4), dynamic_shapes=sizes)
    found = by_name(graphlathe.optimize(program, runtimes=["aoti"], format="fastest").report)
    assert "dynamic number" in found["aoti", "optimized"].failure
    assert found["fuser", "optimized"].latency


def test_nothing_else_is_built_once_native_is_at_its_floor(monkeypatch):
    monkeypatch.setattr(fastest, "_OUT_OF_REACH", math.inf)
    program = torch.export.export(torch.nn.Linear(64, 64), (torch.randn(64, 64),))
    report = graphlathe.optimize(program, format="fastest", tuning_seconds=0).report
    found = by_name(report)
    assert report.format == "native" and "not built" in found["aoti", "optimized"].failure


def test_slow_builds_are_skipped_once_native_is_clearly_ahead(monkeypatch):
    monkeypatch.setattr(fastest, "_OUT_OF_REACH", 0)
    monkeypatch.setattr(fastest, "_CLEAR_LEAD", 0)
    program = torch.export.export(torch.nn.Linear(64, 64), (torch.randn(64, 64),))
    found = by_name(graphlathe.optimize(program, format="fastest", tuning_seconds=0).report)
    assert "as fast as the next" in found["aoti", "optimized"].failure
    assert found["openvino", "optimized"].latency and ("openvino", "uploaded") not in found


def test_an_onnx_bundle_loads_on_either_runtime_and_a_mix_is_timed():
    mix = [{"shapes": {"input": [1, 6]}, "weight": 3}, {"shapes": {"input": [40, 6]}}]
    layer, sizes = torch.nn.Linear(6, 6), ({0: torch.export.Dim("batch")},)
    program = torch.export.export(layer, (torch.randn(3, 6),), dynamic_shapes=sizes)
    result = graphlathe.optimize(program, format="onnx", workloads=mix, tuning_seconds=0)
    assert [(x.sizes, x.share) for x in result.report.workloads] == [("40x6", 0.25), ("1x6", 0.75)]
    x = torch.randn(5, 6)
    for runtime in ("onnxruntime", "openvino"):
        run = graphlathe.load(result.path, runtime=runtime, threads=1)
        torch.testing.assert_close(torch.from_numpy(run(x.numpy())), layer(x).detach())
    with pytest.raises(graphlathe.InvalidOptions, match="not on native"):
        graphlathe.load(result.path, runtime="native")
