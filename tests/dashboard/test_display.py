import re
import shutil
import sys
from datetime import UTC, datetime

import pytest
import torch
from pytest import approx

import graphlathe
from graphlathe.display import charts, html, likeness, tables, units
from graphlathe.display.modules import module_tree
from graphlathe.display.split import split_tables
from graphlathe.display.usage import usage
from graphlathe.report import ModuleTime
from tests.dashboard.samples import SPLIT, make_report
from tests.released.make_results import FOLDER, Counting, call

MINUS = "\N{MINUS SIGN}"


@pytest.mark.parametrize(
    ("spell", "values", "expected"),
    [
        (units.size, [0], "0 B"),
        (units.size, [999_600], "1 MB"),
        (units.size, [2.5e15], "2,500 TB"),
        (units.milliseconds, [0.04321], "43.2 \N{MICRO SIGN}s"),
        (units.milliseconds, [999.7], "1 s"),
        (units.seconds, [150], "2.5 min"),
        (units.count, [1200], "1,200"),
        (units.change, [8, 0], f"{MINUS}100%"),
        (units.change, [1000, 1], f"{MINUS}99%"),
        (units.change, [100_000, 100_001], "+0.1%"),
        (units.change, [0, 3], "new"),
        (units.plain, ["a\x1b[2J\r\u202eé\n"], "a\\x1b[2J\\r\\u202eé\n"),
    ],
)
def test_units(spell, values, expected):
    assert spell(*values) == expected


def test_a_difference_within_the_noise_is_not_shown_as_a_gain():
    report = make_report(9.7)
    report.timing.verdict = "no gain"
    latency = tables.measures(report)[0]
    assert (units.verdict(report.timing), latency.change, latency.tone) == (
        "No gain",
        "noise",
        "neutral",
    )
    assert units.verdict(make_report(20).timing) == f"2.00{units.TIMES} slower"


def test_module_times_add_up_the_tree():
    own = {"net.a.conv": (4, 1), "net.a.norm": (2, 0), "net.a": (1, 1), "net.b.0.fc": (3, 3)}
    root = module_tree([ModuleTime(module=m, before_ms=b, after_ms=a) for m, (b, a) in own.items()])
    assert (root.name, root.before_ms, root.after_ms) == ("net", 10, 5)
    assert [(c.name, c.before_ms, c.after_ms) for c in root.children] == [
        ("b.0.fc", 3, 3),
        ("a", 7, 2),
    ]
    assert [c.name for c in root.children[1].children] == ["conv", "(own operators)", "norm"]


def test_many_or_deep_modules_stay_bounded_and_keep_their_time():
    paths = [*map(str, range(500)), ".".join("x" * 3000)]
    root = module_tree([ModuleTime(module=path, before_ms=2, after_ms=1) for path in paths])
    assert len(root.children) == 61
    assert sum(child.after_ms for child in root.children) == approx(501)


def test_the_histogram_holds_every_call_even_an_outlier():
    timing = make_report().timing
    timing.before.samples_ms.append(5000)
    chart = charts.latency_histogram(timing)
    for side, calls in (("Before", 22), ("After", 21)):
        assert sum(map(int, re.findall(rf"{side}: (\d+) call", chart))) == calls
    assert " s<" not in chart


def test_a_chart_of_one_zero_has_its_point():
    point = charts.Point(datetime(2026, 1, 1, tzinfo=UTC), 0, "none left")
    assert charts.over_time("Transposes", [[point]], units.count).count("<circle") == 1


def test_the_chart_library_leaves_no_broken_import_hook():
    assert all(hasattr(hook, "find_spec") for hook in sys.meta_path)


def test_coverage_never_rounds_up_to_everything():
    assert "99.9% of the FLOPs" in split_tables(make_report(split=SPLIT))[0].caption


def test_a_dry_run_has_a_page_without_timings():
    report = make_report(timing=None, verification=None, format="split", split=SPLIT)
    page = html.report_page(report, "net")
    assert "Dry run" in page
    assert "no kernel for it" in page
    assert "Verified" not in page


@pytest.mark.parametrize(
    ("changes", "unlike"),
    [
        ({"options": {"target": "cpu", "threads": 2, "strip_source": True}}, []),
        ({"options": {"shapes": {"x": [1, 8, 4, 4]}, "precision": "original"}}, []),
        ({"format": "onnx"}, []),
        ({"sizes": "16x8x4x4"}, ["sizes"]),
        ({"hardware": "CPU B", "threads": 1}, ["hardware", "threads"]),
        ({"options": {"precision": "bf16", "format": "onnx"}}, ["format", "precision"]),
        ({"target": "edge"}, ["target"]),
    ],
)
def test_results_are_alike_by_what_ran_and_not_by_how_it_was_asked_for(changes, unlike):
    first, second = make_report(), make_report(**changes)
    assert likeness.differences(first, second) == unlike
    assert (likeness.setup_id(first) == likeness.setup_id(second)) == (not unlike)


def test_the_id_of_a_setup_is_the_one_that_services_have_stored():
    for names in (["layout", "fusion"], ["fusion", "layout", "fusion"]):
        assert likeness.setup_id(make_report(options={"disable": names})) == "bbc680e1571e9de6"


def test_the_snippet_loads_the_download_and_converts_a_changed_interface(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, x = torch.nn.Conv2d(3, 4, 3, stride=2, padding=1).eval(), torch.randn(1, 3, 8, 10)
    options = {"channels_last": ["all"], "shuffle_inputs": ["input"], "tuning_seconds": 0}
    program = torch.export.export(net, (x,))
    done = graphlathe.optimize(program, "org_net_v1.optimized.pt2", target="edge", **options)
    exec(usage(done.report, "org/net:v1", None), made := {})
    found = made["restore_output0"](made["model"](made["prepare_input"](x)))
    torch.testing.assert_close(found, net(x))


def test_a_bundles_snippet_loads_the_zip_as_it_was_downloaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.make_archive("net.optimized", "zip", FOLDER / "onnx")
    exec(usage(make_report(format="onnx"), "net", None), made := {})
    args, kwargs = call(2)
    torch.testing.assert_close(made["model"](*args, **kwargs), Counting()(*args, **kwargs))
