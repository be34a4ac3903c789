"""Real models through REST, then run by stock torch in a process that cannot import Graphlathe.

    python -m benchmarks.round_trip [--format NAME] [NAME ...]

A bundle is run by `graphlathe.load` instead.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
import transformers
from torch.utils._pytree import tree_leaves

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import ZOO, export_once, exported
from graphlathe.checking.compare import relative_error
from tests.service.processes import Server

PRETRAINED = {
    "timm/resnet18.a1_in1k": lambda name: timm.create_model(f"hf_hub:{name}", pretrained=True),
    "microsoft/resnet-50": transformers.ResNetForImageClassification.from_pretrained,
}
IN_STOCK_TORCH = """
import sys
sys.modules["graphlathe"] = None
import torch
from torch.utils._pytree import tree_leaves
if sys.argv[1].startswith("microsoft"):
    import transformers.modeling_outputs
programs = [torch.export.load(path) for path in sys.argv[2:]]
with torch.no_grad():
    expected, actual = (program.module()(*program.example_inputs[0]) for program in programs)
assert type(expected) is type(actual)
pairs = zip(tree_leaves(expected), tree_leaves(actual), strict=True)
error = max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs)
assert error < 1e-4, error
print(f"{type(actual).__name__}, error {error:.0e}")
"""


def source_of(name: str) -> Path:
    if name not in PRETRAINED:
        return exported(name)
    image = (torch.randn(1, 3, 224, 224),)
    return export_once(
        name.replace("/", "-"), lambda: torch.export.export(PRETRAINED[name](name).eval(), image)
    )


def check(name: str, source: Path, result: Path) -> str:
    if result.is_dir():
        upload = torch.export.load(source)
        with torch.no_grad():
            runs = upload.module(), graphlathe.load(result)
            expected, actual = (tree_leaves(run(*upload.example_inputs[0])) for run in runs)
        error = max(map(relative_error, [name] * len(actual), expected, actual))
        assert error < 1e-4, error
        return f"error {error:.0e}"
    command = [sys.executable, "-c", IN_STOCK_TORCH, name, source, result]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*ZOO, *PRETRAINED])
    parser.add_argument("--format", default="pt2")
    given = parser.parse_args()
    print_header()
    print_columns(["Model", "Upload to download s", "Format", "Speed-up", "Rolled back", "Check"])
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), api_key="") as server:
        client = graphlathe.Client(server.url, (server.data_dir / "api-key").read_text())
        for name in given.names:
            source, result = source_of(name), Path(folder, "result")
            start = time.perf_counter()
            report = client.optimize(source, result, format=given.format).report
            seconds, speedup = f"{time.perf_counter() - start:.0f}", f"{report.timing.speedup:.2f}"
            dropped = ", ".join(step.name for step in report.passes if step.rolled_back) or "none"
            print_row([name, seconds, report.format, speedup, dropped, check(name, source, result)])


if __name__ == "__main__":
    main()
