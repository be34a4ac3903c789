"""The README's and the library page's examples run, and links between pages lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import graphlathe
from graphlathe.catalog.runtimes import LITERT
from graphlathe_cli.main import main
from tests.support import require_program

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_commands(text):
    for line in text.splitlines():
        name, *arguments = line.split()
        with pytest.raises(SystemExit) as ending:
            main([*arguments, "--tuning-seconds", "0"])
        assert (name, ending.value.code) == ("graphlathe", 0)


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", str(tmp_path / "cache"))
    exec(blocks("docs/library.md", "python")[0], {})
    exec(blocks("README.md", "python")[0], example := {})
    run_commands(blocks("README.md", "sh")[1])
    image = torch.randn(1, 3, 224, 224)
    files = [torch.export.load(name).module() for name in ("fast.pt2", "edge.pt2")]
    for result in (run(image) for run in (*files, graphlathe.load("model.fast"))):
        torch.testing.assert_close(result, example["model"](image), rtol=1e-4, atol=1e-4)


def test_the_recipe_for_phones_runs(tmp_path, monkeypatch):
    require_program(str(LITERT.python))
    monkeypatch.chdir(tmp_path)
    export, run = blocks("docs/edge.md", "python")
    exec(export, example := {})
    run_commands(blocks("docs/edge.md", "sh")[0])
    exec(run, example)
    expected = example["model"](example["image"]).detach()
    for result in (torch.from_numpy(example["from_litert"]), example["from_executorch"]):
        assert (result - expected).abs().max() < 1e-4 * expected.abs().max()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
