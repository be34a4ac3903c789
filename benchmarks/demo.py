"""Starts the service, sends a ResNet through REST and prints the before and after."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision

from benchmarks.common import print_header
from tests.service.processes import GRAPHLATHE, Server


def main() -> None:
    print_header()
    with tempfile.TemporaryDirectory(prefix="graphlathe-demo-") as name:
        folder = Path(name)
        print("Exporting ResNet-18 and starting the service...", flush=True)
        with Server(folder, api_key="") as server:
            model = torchvision.models.resnet18().eval()
            program = torch.export.export(model, (torch.randn(1, 3, 224, 224),))
            torch.export.save(program, folder / "resnet18.pt2")
            command = ["optimize", "resnet18.pt2", "-o", "resnet18.fast", "--format", "fastest"]
            command += ["--server", server.url]
            print("$ graphlathe", *command, flush=True)
            env = os.environ | {"GRAPHLATHE_API_KEY": (server.data_dir / "api-key").read_text()}
            status = subprocess.run([*GRAPHLATHE, *command], cwd=folder, env=env).returncode
    sys.exit(status)


if __name__ == "__main__":
    main()
