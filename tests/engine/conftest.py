import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_with_a_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", str(tmp_path / "cache"))
    torch.manual_seed(0)
