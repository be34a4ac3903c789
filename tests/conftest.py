import gc
import os

import pytest

# Before any test can import these packages itself.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# No test rests on the speed of AOTInductor's glue, whose compilation is most of a small build.
os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"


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


@pytest.fixture(autouse=True, scope="session")
def operators_listed_once():
    from tests.support import list_operators_once

    list_operators_once()


def pytest_collection_finish():
    """Every full collection would otherwise walk all that the tests have imported."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()
