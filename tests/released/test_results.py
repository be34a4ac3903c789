"""What a release wrote still opens, and computes what it did."""

import json

import pytest
import torch

import graphlathe
from tests.released.make_results import FOLDER, JOBS, Counting, call


@pytest.mark.parametrize("name", JOBS)
def test_a_result_runs(name):
    loaded, original = graphlathe.load(FOLDER / name), Counting()
    for batch in (1, 5):
        args, kwargs = call(batch)
        with torch.no_grad():
            torch.testing.assert_close(loaded(*args, **kwargs), original(*args, **kwargs))


@pytest.mark.parametrize("name", JOBS)
def test_a_report_opens_whole(name):
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    opened = graphlathe.Report.model_validate(stored).model_dump(mode="json", exclude_unset=True)
    assert opened == stored


def test_a_bundle_still_refuses_ids_outside_its_table():
    with pytest.raises(ValueError, match="must hold 0 to 8"):
        graphlathe.load(FOLDER / "onnx")(torch.tensor([[9, 0]]), gain=torch.ones(3))
