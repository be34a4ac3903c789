import pytest
import torch

from tests.engine.harness import image, network


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def upload(tmp_path):
    torch.export.save(torch.export.export(network(), (image(),)), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"
