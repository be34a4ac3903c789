"""The table of back ends. It feeds the options, loading, worker discovery and job routing."""

import os
import shutil
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from graphlathe.catalog import rules
from graphlathe.errors import Unsupported

# The formats that no runtime has to itself: one file for stock PyTorch, and two that mix runtimes.
PLAIN, SPLIT, FASTEST = "pt2", "split", "fastest"


@dataclass(frozen=True)
class Runtime:
    name: str
    # Runtimes of one format read the same files.
    format: str
    # Its `Backend` class and its `start` function, as `module:name`. Loading needs only the second.
    backend: str
    start: str
    devices: tuple[str, ...] = ("cpu",)
    # What building for it takes: Python modules, the extra that installs them, a C++ compiler.
    modules: tuple[str, ...] = ()
    extra: str = ""
    compiles_cpp: bool = False
    # The distribution that provides its module on a GPU, if that is another.
    gpu_package: str = ""
    # Whether its results are tied to the machine that built them.
    local: bool = False
    # Whether it has a pool of threads apart from torch's.
    own_threads: bool = False
    # Its kernels are ours. It is built first, and only from the one graph that is made for it.
    leads: bool = False
    # It makes one file for a phone, and is in no race with others.
    converts: bool = False
    # The package that converts for it, if its pins need an environment of its own.
    kept_apart: str = ""
    passes: tuple[type[rules.RuleName], ...] = ()

    @property
    def variable(self) -> str:
        return f"GRAPHLATHE_{self.name.upper()}_ENV"

    @property
    def python(self) -> Path:
        """That of the environment which holds `kept_apart`."""
        folder = os.environ.get(self.variable) or Path(sys.prefix, self.name)
        return Path(folder, "bin", "python").absolute()

    def lacks(self, device: str = "cpu") -> str | None:
        """Why this machine cannot build for it."""
        if self.compiles_cpp and not shutil.which(compiler := os.environ.get("CXX", "g++")):
            return f"{self.name} needs a C++ compiler, and {compiler} is not on PATH"
        if device == "cuda" and self.gpu_package and not any(distributions(name=self.gpu_package)):
            return f"{self.name} needs the package {self.gpu_package} to use a GPU"
        if self.kept_apart and not self.python.exists():
            return (
                f"{self.name} needs {self.kept_apart} in an environment of its own: make one at "
                f"{self.python.parents[1]}, or name one in {self.variable}"
            )
        missing = next((name for name in self.modules if find_spec(name) is None), None)
        return missing and f"{missing} is missing: install Graphlathe's `{self.extra}` extra"

    def require(self, device: str = "cpu") -> None:
        if reason := self.lacks(device):
            raise Unsupported(reason)


RUNTIMES: dict[str, Runtime] = {}


def register(runtime: Runtime) -> Runtime:
    RUNTIMES[runtime.name] = runtime
    return runtime


def _built_in(name: str, format: str, folder: str, **more: object) -> Runtime:
    home = f"graphlathe.backends.{folder.lower()}"
    return register(Runtime(name, format, f"{home}.build:{folder}", f"{home}.load:start", **more))  # type: ignore[arg-type]


_BOTH = ("cpu", "cuda")
TORCH = _built_in("torch", PLAIN, "Eager", devices=_BOTH, passes=(rules.Kernels, rules.Memory))
AOTI = _built_in("aoti", "aoti", "Aoti", devices=_BOTH, compiles_cpp=True, local=True)
ONNXRUNTIME = _built_in(
    "onnxruntime",
    "onnx",
    "OnnxRuntime",
    devices=_BOTH,
    modules=("onnxscript", "onnxruntime"),
    extra="onnx",
    gpu_package="onnxruntime-gpu",
    own_threads=True,
)
_built_in(
    "openvino",
    "onnx",
    "OpenVino",
    modules=("onnxscript", "openvino"),
    extra="onnx",
    own_threads=True,
    passes=(rules.Openvino,),
)
NATIVE = _built_in("native", "native", "Native", local=True, own_threads=True, leads=True)
LITERT = _built_in(
    "litert",
    "tflite",
    "LiteRt",
    modules=("ai_edge_litert",),
    extra="tflite",
    own_threads=True,
    converts=True,
    kept_apart="litert-torch",
)
_built_in(
    "executorch",
    "pte",
    "ExecuTorch",
    modules=("executorch",),
    extra="pte",
    own_threads=True,
    converts=True,
)


def formats() -> list[str]:
    return [*dict.fromkeys(runtime.format for runtime in RUNTIMES.values()), SPLIT, FASTEST]


def entrants(format: str, device: str) -> list[Runtime]:
    """The runtimes that compete for a result in this format."""
    rows = (row for row in RUNTIMES.values() if device in row.devices)
    return [row for row in rows if row.format == format or (format == FASTEST and not row.converts)]


def converters() -> list[str]:
    return [row.name for row in RUNTIMES.values() if row.converts]


def converter_to(format: object) -> Runtime | None:
    return next((row for row in RUNTIMES.values() if row.converts and row.format == format), None)


def buildable(device: str) -> list[str]:
    """The formats that this machine can build for a device."""
    ready = (name for name in formats() if any(not r.lacks(device) for r in entrants(name, device)))
    return [*ready, SPLIT]


def passes_named(name: str) -> list[str]:
    """A format's name stands for the passes of its runtimes."""
    return [step.step() for row in RUNTIMES.values() if row.format == name for step in row.passes]


def offered(devices: Collection[str]) -> list[str]:
    """What a worker says that it builds. A format for only one of its devices is `onnx (cpu)`."""
    able = {device: buildable(device) for device in devices}
    common = [name for name in formats() if all(name in own for own in able.values())]
    return common + [f"{n} ({device})" for device in able for n in able[device] if n not in common]


def queues(devices: Collection[str], offers: Collection[str]) -> list[tuple[str, str]]:
    """The devices and formats of the jobs that a worker takes."""
    pairs = ((device, name) for device in devices for name in formats())
    return [(device, name) for device, name in pairs if {name, f"{name} ({device})"} & {*offers}]
