"""Real models through REST, then run by stock torch in a process that cannot import Graphlathe.

python -m benchmarks.round_trip [NAME ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
import transformers

import graphlathe
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.models import ZOO, export_once, exported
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


def main() -> None:
    print_header()
    print_columns(["Model", "Upload to download s", "Speed-up", "Rolled back", "In stock torch"])
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), api_key="") as server:
        client = graphlathe.Client(server.url, (server.data_dir / "api-key").read_text())
        for name in sys.argv[1:] or [*ZOO, *PRETRAINED]:
            source, result = source_of(name), Path(folder, "result.pt2")
            start = time.perf_counter()
            report = client.optimize(source, result).report
            seconds = time.perf_counter() - start
            command = [sys.executable, "-c", IN_STOCK_TORCH, name, source, result]
            seen = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            dropped = ", ".join(step.name for step in report.passes if step.rolled_back)
            speedup = f"{report.timing.speedup:.2f}"
            print_row([name, f"{seconds:.0f}", speedup, dropped or "none", seen.strip()])


if __name__ == "__main__":
    main()
