"""Writes the results that a release made, to `results/` beside this file.

Run it with that release's packages on PYTHONPATH. The files here are from commit 09f11b1.
"""

import shutil
from pathlib import Path

import torch

import graphlathe

FOLDER = Path(__file__).parent / "results"
JOBS = {
    "plain.pt2": {"enable": ["dead-code"]},
    "edge.pt2": {"target": "edge"},
    "onnx": {"format": "onnx", "disable": ["onnx"]},
    "split": {"accelerator": "onnxruntime", "unsupported": ["aten.relu"]},
}


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, *, gain):
        self.calls.add_(1)
        rows = self.table(ids).relu()
        return {"scores": self.head(rows) * gain + self.calls, "first": rows[:, 0]}


def call(batch):
    return (torch.arange(batch * 2).reshape(batch, 2) % 9,), {"gain": torch.arange(3.0)}


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    sizes = {"ids": {0: torch.export.Dim("batch", max=8)}, "gain": None}
    program = torch.export.export(Counting(), *call(2), dynamic_shapes=sizes)
    for name, options in JOBS.items():
        done = graphlathe.optimize(
            program, FOLDER / name, strip_source=True, tuning_seconds=0, **options
        )
        (FOLDER / f"{name}.json").write_text(done.report.model_dump_json())
