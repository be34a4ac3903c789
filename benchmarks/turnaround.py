"""A whole CLI job against a bare process that loads, functionalizes and saves the same file.

python -m benchmarks.turnaround [NAME ...]

Besides zoo models, a name may be `nodes-N` (a chain of N operators) or `gigabytes-N`.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import export_once, exported
from tests.service.processes import GRAPHLATHE

DEFAULT = ["squeezenet1_1", "resnet50", "swin_tiny", "diffusion_unet", "gigabytes-2"]
DEFAULT += ["nodes-5000", "nodes-50000"]
BARE = (
    "import sys, torch.export as e; e.save(e.load(sys.argv[1]).run_decompositions({}), sys.argv[2])"
)


class Chain(nn.Module):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.layer, self.steps = nn.Conv2d(8, 8, 1), nodes // 5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.steps):
            x = (self.layer(x).relu() + x).tanh().sin()
        return x


def source_of(name: str) -> Path:
    kind, _, count = name.partition("-")

    def program() -> torch.export.ExportedProgram:
        if kind == "nodes":
            return torch.export.export(Chain(int(count)), (torch.randn(1, 8, 8, 8),))
        pairs = [(nn.Linear(4096, 4096), nn.ReLU()) for _ in range(15 * int(count))]
        model = nn.Sequential(*(layer for pair in pairs for layer in pair))
        return torch.export.export(model, (torch.randn(8, 4096),))

    return export_once(name, program) if count else exported(name)


def run(command: list) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    print_header()
    print_columns(["Model", "File MB", "Bare s", "edge", "cpu", "edge peak MB", "cpu peak MB"])
    for name in sys.argv[1:] or DEFAULT:
        # In a process of its own, since a child's peak memory starts from its parent's.
        export = f"from benchmarks.turnaround import source_of; print(source_of({name!r}))"
        source = Path(subprocess.check_output([sys.executable, "-c", export], text=True).strip())
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "result.pt2")
            bare, _ = run([sys.executable, "-W", "ignore", "-c", BARE, source, output])
            command = [*GRAPHLATHE, "optimize", source, "-o", output, "--target"]
            jobs = [run([*command, target]) for target in ("edge", "cpu")]
        ratios = [f"{seconds / bare:.1f}x" for seconds, _ in jobs]
        peaks = [peak // 10**6 for _, peak in jobs]
        print_row([name, source.stat().st_size // 10**6, f"{bare:.1f}", *ratios, *peaks])


if __name__ == "__main__":
    main()
