"""What native code needs of a machine, and whether this machine has it."""

import platform
import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

from graphlathe.bundles.manifest import Needs
from graphlathe.catalog.runtimes import RUNTIMES
from graphlathe.errors import Unsupported
from graphlathe.support.hardware import cpu_field

if TYPE_CHECKING:
    import torch

# The instruction sets that a compiler may use under -march=native, as Linux names them.
_INSTRUCTIONS = re.compile(
    r"avx.*|amx.*|s?sse.*|fma4?|f16c|bmi\d|abm|popcnt|movbe|gfni|asimd.*|fphp|sve.*|i8mm|bf16"
)


def native_needs(device: "torch.device") -> Needs:
    """The needs of code that is compiled on this machine, for this machine."""
    on_gpu = device.type == "cuda"
    return Needs(
        device="cuda" if on_gpu else "cpu",
        torch=_torch_release(),
        platform=this_platform(),
        cpu_features=sorted(cpu_features()),
        gpu_capability=_gpu_capability(device) if on_gpu else None,
    )


def require(needs: Needs) -> None:
    """Refuse with every reason, where native code would crash or compute nonsense."""
    lacks = [
        f"the package {name}" + "".join(_extras(name))
        for name in needs.packages
        if find_spec(name.partition(".")[0]) is None
    ]
    if needs.torch and needs.torch != _torch_release():
        lacks.append(f"torch {needs.torch} (this is {_torch_release()})")
    if needs.platform and needs.platform != this_platform():
        lacks.append(f"{needs.platform} (this is {this_platform()})")
    elif missing := set(needs.cpu_features) - cpu_features():
        lacks.append(f"a CPU with {', '.join(sorted(missing))}")
    if needs.device == "cuda" and not _gpu_capability(None):
        lacks.append("a CUDA device")
    elif needs.gpu_capability and needs.gpu_capability != (here := _gpu_capability(None)):
        lacks.append(f"a GPU of compute capability {needs.gpu_capability} (this one is {here})")
    if lacks:
        raise Unsupported(
            f"This result does not fit this machine. It needs {'; '.join(lacks)}. "
            "Use a machine that has that, or optimize the original program again here."
        )


def cpu_features() -> set[str]:
    return set(filter(_INSTRUCTIONS.fullmatch, cpu_field("flags|Features").split()))


def _torch_release() -> str:
    import torch

    return torch.__version__.partition("+")[0]


def this_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def _gpu_capability(device: "torch.device | None") -> str | None:
    """None without a GPU."""
    import torch

    if not torch.cuda.is_available():
        return None
    return "{}.{}".format(*torch.cuda.get_device_capability(device))


def _extras(module: str) -> set[str]:
    rows = (row for row in RUNTIMES.values() if module in row.modules)
    return {f" (install Graphlathe's `{row.extra}` extra)" for row in rows}
