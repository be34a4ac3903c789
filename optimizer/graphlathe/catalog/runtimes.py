"""The table of back ends. It feeds the options, loading, worker discovery and job routing."""

import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec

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
    # Whether its results are tied to the machine that built them.
    local: bool = False
    passes: tuple[type[rules.RuleName], ...] = ()

    def lacks(self) -> str | None:
        """Why this machine cannot build for it."""
        if self.compiles_cpp and not shutil.which(compiler := os.environ.get("CXX", "g++")):
            return f"{self.name} needs a C++ compiler, and {compiler} is not on PATH"
        missing = next((name for name in self.modules if find_spec(name) is None), None)
        return missing and f"{missing} is missing: install Graphlathe's `{self.extra}` extra"

    def require(self) -> None:
        if reason := self.lacks():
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
)
_built_in(
    "openvino",
    "onnx",
    "OpenVino",
    modules=("onnxscript", "openvino"),
    extra="onnx",
    passes=(rules.Openvino,),
)


def formats() -> list[str]:
    return [*dict.fromkeys(runtime.format for runtime in RUNTIMES.values()), SPLIT, FASTEST]


def entrants(format: str, device: str) -> list[Runtime]:
    """The runtimes that compete for a result in this format."""
    rows = RUNTIMES.values()
    return [row for row in rows if format in (row.format, FASTEST) and device in row.devices]


def buildable(device: str) -> list[str]:
    """The formats that this machine can build for a device."""
    ready = (name for name in formats() if any(not r.lacks() for r in entrants(name, device)))
    return [*ready, SPLIT]


def passes_named(name: str) -> list[str]:
    """A format's name stands for the passes of its runtimes."""
    return [step.step() for row in RUNTIMES.values() if row.format == name for step in row.passes]
