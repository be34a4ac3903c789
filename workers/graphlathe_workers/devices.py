"""Finds what this host can run."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from graphlathe.catalog.runtimes import RUNTIMES, offered
from graphlathe.errors import InvalidOptions, Unsupported
from graphlathe.support.hardware import cpu_name

log = logging.getLogger(__name__)

_PACKAGES = ["graphlathe", "torch", "onnx", "triton"]
_PACKAGES += [name for row in RUNTIMES.values() for name in (*row.modules, row.gpu_package) if name]
_DRIVER_FILES = [Path("/dev/nvidiactl"), Path("/dev/dxg")]
_LIST_GPUS = """
import json, torch
found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([(gpu.name, str(gpu.uuid)) for gpu in found]))
"""


@dataclass(frozen=True)
class Machine:
    devices: dict[str, str]  # The kinds of job that it takes, and the model of each device.
    gpu: str | None  # Its UUID.
    cpus: list[int]
    formats: list[str]
    versions: dict[str, str]

    @classmethod
    def find(cls, only: Sequence[str] = (), gpu_index: int | None = None) -> "Machine":
        """This process's CPUs and at most one GPU. `only` narrows the kinds of job."""
        insists = "cuda" in only or gpu_index is not None
        try:
            gpus = _gpus() if not only or "cuda" in only else []
        except Unsupported as error:
            if insists:
                raise
            log.warning("Only CPU jobs are taken, since %s", error)
            gpus = []
        if insists and (gpu_index or 0) >= len(gpus):
            raise Unsupported(f"There is no CUDA device {gpu_index or 0}: torch sees {len(gpus)}.")
        devices, uuid = {"cpu": cpu_name()}, None
        if gpus:
            devices["cuda"], uuid = gpus[gpu_index or 0]
        versions = {}
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        if "torch" not in versions:
            raise Unsupported("A worker needs torch, which is not installed here.")
        wanted = {kind: model for kind, model in devices.items() if not only or kind in only}
        return cls(wanted, uuid, _own_cpus(), offered(wanted), versions)

    @property
    def parts(self) -> set[str]:
        """Names for its physical cores and its GPU, which every worker of the host agrees on."""
        return {*map(_core, self.cpus), *filter(None, [self.gpu])}


def pin_to(cpus: str) -> None:
    """Keep this process and its jobs to CPUs given as in `0-7,16-23`."""
    allowed, chosen = set(_own_cpus()), set[int]()
    for part in cpus.split(","):
        first, _, last = (bound.strip() for bound in part.partition("-"))
        bounds = [int(bound) if bound.isdecimal() else -1 for bound in (first, last or first)]
        if not allowed.issuperset(bounds) or bounds[0] > bounds[1]:
            raise InvalidOptions(
                f"--cpus takes a list such as 0-3,8 of CPUs from {min(allowed)} to "
                f"{max(allowed)}, and {part.strip()!r} is not part of one."
            )
        chosen.update(range(bounds[0], bounds[1] + 1))
    os.sched_setaffinity(0, chosen)


def _own_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _core(cpu: int) -> str:
    """Hyperthreads of one core slow each other, so they share a name."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return f"cpu-{siblings.read_text().strip() if siblings.exists() else cpu}"


def _gpus() -> list[tuple[str, str]]:
    if not any(path.exists() for path in _DRIVER_FILES):
        return []
    # In another process, so that the worker itself never loads torch or holds GPU memory.
    probe = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise Unsupported(f"torch cannot list this host's GPUs: {cause}")
    # CUDA_VISIBLE_DEVICES knows a slice of a GPU by another prefix.
    found = json.loads(probe.stdout.splitlines()[-1])
    return [(name, f"{'MIG' if ' MIG ' in name else 'GPU'}-{uuid}") for name, uuid in found]
