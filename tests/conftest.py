import os

import pytest

# Before any test can import these packages itself.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@pytest.fixture(autouse=True, scope="session")
def away_from_the_home_cache(tmp_path_factory):
    os.environ["GRAPHLATHE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cold_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GRAPHLATHE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True, scope="session")
def brief_timing():
    """No test rests on a job's figures, and most of a small job is spent on them."""
    from graphlathe.jobs import job, race

    job._SECONDS = race.SECONDS = race._TIE_BREAK_SECONDS = 0.03
