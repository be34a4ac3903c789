"""A whole job against a bare process that loads, functionalizes and saves the same file.

python -m benchmarks.turnaround [--only library|CLI|REST] [NAME ...]

Besides zoo models, a name may be `nodes-N` (a chain of N operators) or `gigabytes-N`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import export_once, exported
from tests.service.processes import GRAPHLATHE, Server, until

DEFAULT = ["squeezenet1_1", "resnet50", "swin_tiny", "gigabytes-2"]
INTERFACES, TARGETS = ["library", "CLI", "REST"], ["edge", "cpu"]
LIBRARY = "import sys, graphlathe; graphlathe.optimize(*sys.argv[1:3], target=sys.argv[3])"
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


def in_a_process(interface: str, source: Path, output: Path, target: str) -> tuple[float, int]:
    if interface == "library":
        return run([sys.executable, "-c", LIBRARY, source, output, target])
    return run([*GRAPHLATHE, "optimize", source, "-o", output, "--target", target])


def through_rest(source: Path, output: Path, target: str) -> tuple[float, None]:
    """From upload to download, on an empty service whose worker has started."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        client = graphlathe.Client(server.url, server.key)
        until(client.workers)
        start = time.perf_counter()
        client.optimize(source, output, target=target)
        return time.perf_counter() - start, None


def measure(name: str, interfaces: list[str]) -> None:
    # In a process of its own, since a child's peak memory starts from its parent's.
    export = f"from benchmarks.turnaround import source_of; print(source_of({name!r}))"
    source = Path(subprocess.check_output([sys.executable, "-c", export], text=True).strip())
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.pt2")
        bare, _ = run([sys.executable, "-W", "ignore", "-c", BARE, source, output])
        cells, peaks = [], []
        for interface in interfaces:
            os.environ["GRAPHLATHE_CACHE_DIR"] = f"{folder}/{interface}"
            job = through_rest if interface == "REST" else partial(in_a_process, interface)
            for target in TARGETS:
                seconds, peak = job(source, output, target)
                cells.append(f"{seconds / bare:.1f}x")
                peaks += [peak // 10**6] if peak else []
    print_row([name, source.stat().st_size // 10**6, f"{bare:.1f}", *cells, max(peaks, default="")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT)
    parser.add_argument("--only", choices=INTERFACES, help="one interface")
    given = parser.parse_args()
    interfaces = [given.only] if given.only else INTERFACES
    print_header()
    jobs = [f"{interface} {target}" for interface in interfaces for target in TARGETS]
    print_columns(["Model", "File MB", "Bare s", *jobs, "Peak MB"])
    for name in given.names:
        measure(name, interfaces)


if __name__ == "__main__":
    main()
