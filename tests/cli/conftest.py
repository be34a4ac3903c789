import json
from types import SimpleNamespace

import pytest
import torch

from graphlathe_cli import terminal
from graphlathe_cli.main import main
from tests.service.fixtures import embedded  # noqa: F401


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs `graphlathe` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", str(tmp_path / ".cache"))
    monkeypatch.setattr(terminal.out, "width", 140)

    def command(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([*map(str, arguments)])
        out, err = capsys.readouterr()
        return SimpleNamespace(
            code=ending.value.code, out=out, err=err, json=lambda: json.loads(out)
        )

    return command


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A small network with a dynamic batch, as `.model` and saved at `.path`."""
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    shapes = ({0: torch.export.Dim("batch", max=64)},)
    program = torch.export.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=shapes)
    path = tmp_path_factory.mktemp("cli") / "net.pt2"
    torch.export.save(program, path)
    return SimpleNamespace(model=model, path=path)
