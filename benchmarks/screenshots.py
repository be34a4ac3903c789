"""Retake the README's picture: a zoo model's job page, from a run on this machine."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import print_header
from benchmarks.models import ZOO, exported
from graphlathe import Client
from graphlathe.display.units import verdict
from tests.dashboard.browser import chromium, sign_in
from tests.service.processes import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="shufflenet_v2", choices=ZOO)
    parser.add_argument("--output", type=Path, default=Path("docs/images/job.png"))
    arguments = parser.parse_args()
    print_header()
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        with Client(server.url, server.key) as client:
            options = {"model_name": arguments.model, "format": "native"}
            result = client.optimize(exported(arguments.model), **options)
        with chromium() as browser:
            size = {"width": 1280, "height": 900}
            page = browser.new_page(viewport=size, device_scale_factor=1.5)
            sign_in(page, server)
            page.goto(f"{server.url}/jobs/{result.job.id}")
            last = page.locator(".columns:has(.passes)").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1280, "height": last["y"] + last["height"] + 13}
            page.screenshot(path=arguments.output, full_page=True, clip=clip)
    print(f"{arguments.output}: {arguments.model}, {verdict(result.report.timing)}")


if __name__ == "__main__":
    main()
