import inspect
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import graphlathe
from graphlathe import Options, Report
from graphlathe.catalog import rules
from graphlathe_cli.optimize import _parse_shapes, optimize
from tests.dashboard.samples import SPLIT, make_report


@pytest.fixture
def engine(monkeypatch):
    """Stands in for the engine, to give a known `.report` and record each call's options."""
    state = SimpleNamespace(report=make_report(), calls=[])

    def record(program, output, progress, inputs, calibration, custom_ops, **options):
        state.calls.append(options)
        return state

    monkeypatch.setitem(vars(graphlathe), "optimize", record)
    return state


@pytest.fixture
def net(run, exported):
    return Path(shutil.copy(exported.path, "net.pt2"))


def test_optimize_writes_a_result_and_its_reports(run, net, exported):
    files = "-o new/fast.pt2 --report r.json --html r.html --module-map map.json"
    workload = "--shape input=4,3,8,8 --tuning-seconds 0"
    done = run("optimize", net, *files.split(), *workload.split())
    assert done.code == 0, done.err
    x = torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(torch.export.load("new/fast.pt2").module()(x), exported.model(x))
    report = Report.model_validate_json(Path("r.json").read_text())
    assert report.options.shapes == {"input": [4, 3, 8, 8]}
    for line in ("Latency", "Transposes", "Nodes", "FLOPs", "Size", "largest error", "Needs"):
        assert line in done.out
    assert "new/fast.pt2" in Path("r.html").read_text(encoding="utf-8")
    assert "0" in json.loads(Path("map.json").read_text()).values()
    assert run("inspect", "r.json", "--json").json() == report.model_dump(mode="json")


def test_every_option_has_a_flag_and_only_given_ones_are_passed(run, net, engine):
    # Several --shape flags make the workloads.
    assert set(Options.model_fields) - {"workloads"} <= set(inspect.signature(optimize).parameters)
    flags = """--dry-run --accelerator example-npu --unsupported aten.sort --unsupported head
        --tolerance 0 --shape x=2x3 --shape y=[4] --shuffle-input x --partitioner greedy"""
    assert run("optimize", net, *flags.split()).code == 0
    assert engine.calls == [
        {"dry_run": True, "accelerator": "example-npu", "unsupported": ["aten.sort", "head"]}
        | {"tolerance": 0, "shapes": {"x": [2, 3], "y": [4]}, "shuffle_inputs": ["x"]}
        | {"partitioner": "greedy"}
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "-o OUT"),
        ("-o net.pt2", "overlaps the program"),
        ("-o .", "overlaps the program"),
        ("-o out --report symbolic", "overlaps the program"),
        ("-o out --html hard", "overlaps the program"),
        ("-o out --report x --html ./x", "overlaps --html"),
        ("-o out --module-map out/map.json", "overlaps --module-map"),
        ("-o out --inputs old.json --html old.json", "overlaps --inputs"),
        ("-o out --baseline old.json --report old.json", "overlaps --baseline"),
        ("-o out --report papers", "names a folder"),
        ("-o papers", "holds other files"),
        ("-o old.json/out", "cannot write in"),
        ("-o out --shape 1,3,8,8", "INPUT=SIZES"),
        ("-o out --shape x=1 --shape x=2 --shape y=1", "equally often"),
        ("-o out --shape x=1@2 --shape y=1@3", "has the weight 2"),
        ("-o out --shape x=1@often --shape x=2", "weight"),
        ("-o out --disable dead-cod", "did you mean 'dead-code'?"),
        ("-o out --threads 0", "threads"),
        ("-o out --accelerator example-np", "example-npu"),
        ("-o out --tag nightly", "needs --server"),
        ("-o out --max-regression 5", "needs a --baseline"),
        ("-o out --baseline absent.json", "neither a file nor a job"),
        ("-o out --baseline net.pt2", "not a report"),
    ],
)
def test_a_mistake_is_named_before_any_work(run, net, engine, arguments, cause):
    Path("symbolic").symlink_to(net)
    Path("hard").hardlink_to(net)
    Path("old.json").write_text(make_report().model_dump_json())
    Path("papers").mkdir()
    Path("papers/thesis.tex").touch()
    done = run("optimize", net, *arguments.split())
    assert (done.code, engine.calls) == (2, [])
    assert cause in done.err


@pytest.mark.parametrize("command", [["inspect"], ["optimize", "-o", "out.pt2"]])
def test_a_file_that_is_no_program_has_its_own_exit_code(run, command):
    torch.save({"weight": torch.ones(1)}, "weights.pt2")
    done = run(*command, "weights.pt2")
    assert done.code == 4
    assert "torch.export" in done.err


@pytest.mark.parametrize(
    ("baseline", "flags", "miss"),
    [
        ({}, "--min-speedup 2 --max-transposes 2", None),
        ({}, "--min-speedup 2.01", "speed-up 2.000 is under 2.01"),
        ({}, "--max-transposes 0", "2 transposes left"),
        ({"after_ms": 4.6}, "--baseline old.json", None),
        ({"after_ms": 4.6}, "--baseline old.json --max-regression 0", "from 4.6 ms to 5 ms"),
        ({"after_ms": 4.5}, "--baseline old.json", "from 4.5 ms to 5 ms"),
        ({"transposes": 0}, "--baseline old.json", "transposes went from 0 to 2"),
        ({"options": {"target": "cpu"}}, "--baseline old.json --max-regression 0", None),
        ({"timing": None}, "--baseline old.json", "not timed"),
    ],
)
def test_thresholds_set_the_exit_code(run, net, engine, baseline, flags, miss):
    # As PowerShell saves the output of --json.
    Path("old.json").write_text(make_report(**baseline).model_dump_json(), encoding="utf-16")
    done = run("optimize", net, "-o", "out.pt2", "--json", *flags.split())
    assert done.code == (3 if miss else 0)
    assert (miss or "") in done.err
    assert done.json()["timing"]["speedup"] == 2


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        ({"sizes": "16x8x4x4"}, "sizes (16x8x4x4, not 1x8x4x4)"),
        ({"hardware": "CPU B"}, "hardware (CPU B, not CPU A)"),
        ({"options": {"precision": "bf16"}}, "precision (bf16, not the default)"),
    ],
)
def test_an_unlike_baseline_is_a_mistake_and_no_regression(run, net, engine, baseline, cause):
    Path("old.json").write_text(make_report(1, **baseline).model_dump_json())
    done = run("optimize", net, "-o", "out.pt2", "--baseline", "old.json", "--report", "new.json")
    assert (done.code, cause in done.err, "missed" in done.err) == (2, True, False)
    assert "not alike" in run("compare", "old.json", "new.json").out


def test_the_summary_has_the_race_and_the_split_and_keeps_names_as_text(run, net, engine):
    name = "[/red]\x1b]0;title\x07:smile:"
    race = [{"runtime": "aoti", "graph": "optimized", "failure": "no compiler"}]
    engine.report = make_report(module=name, notes=[name], candidates=race, split=SPLIT)
    done = run("optimize", net, "-o", "out.pt2", "--name", name)
    assert "\x1b" not in done.out
    assert done.out.count(r"[/red]\x1b]0;title\x07:smile:") == 4
    for line in ("no compiler", "no kernel for it", "dead-code", "left out: the outputs changed"):
        assert line in done.out


def test_inspect(run, net):
    assert "aten.conv2d.default" in run("inspect", net).out
    [given] = run("inspect", net, "--json").json()["inputs"]
    assert (given["name"], given["shape"][1:]) == ("input", [3, 8, 8])


def test_rules_lists_every_name_that_options_take(run):
    assert set(rules.RULES).union(*rules.RULES.values()) <= set(run("rules").out.split())


def test_compare_takes_report_files(run):
    for name, milliseconds in (("a.json", 4), ("b.json", 5)):
        Path(name).write_text(make_report(milliseconds).model_dump_json())
    assert "4 ms 5 ms +25%" in " ".join(run("compare", "a.json", "b.json").out.split())


def test_repeated_shapes_make_a_weighted_mix():
    flags = ["ids=1,8@3", "mask=1x8", "mask=4,64", "ids=4,64"]
    first, second = Options.parse(_parse_shapes(flags)).workloads
    assert (first.shapes, first.weight) == ({"ids": [1, 8], "mask": [1, 8]}, 3)
    assert (second.shapes, second.weight) == ({"ids": [4, 64], "mask": [4, 64]}, 1)
