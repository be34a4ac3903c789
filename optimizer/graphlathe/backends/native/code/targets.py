"""The instruction sets that kernels are compiled for."""

import os
import platform
from dataclasses import dataclass, replace

from graphlathe.errors import Unsupported
from graphlathe.support.hardware import cpu_field


@dataclass(frozen=True)
class InstructionSet:
    name: str
    machine: str
    # What it needs of a CPU, as Linux names it, and the same for LLVM.
    flags: tuple[str, ...]
    features: str
    # Floats in a vector, and vector registers.
    lanes: int
    registers: int
    # Whether a load or store of some lanes is as fast as one of all.
    cheap_masks: bool = False
    # Its instruction for sums of products of bytes, if it has one.
    dots: str = ""

    @property
    def triple(self) -> str:
        return f"{self.machine}-unknown-linux-gnu"


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# From the best down.
SETS = {
    each.name: each
    for each in (
        InstructionSet(
            "avx512", "x86_64", _AVX512, ",".join(f"+{f}" for f in _AVX512), 16, 32, True
        ),
        InstructionSet("avx2", "x86_64", _AVX2, ",".join(f"+{f}" for f in _AVX2), 8, 16),
        InstructionSet("neon", "aarch64", ("asimd",), "+neon,-outline-atomics", 4, 32),
    )
}


def _with_dots(name: str, flag: str, feature: str, dots: str) -> InstructionSet:
    base = SETS[name]
    features = f"{base.features},+{feature}"
    return replace(base, flags=(*base.flags, flag), features=features, dots=dots)


# Only a program with integer layers is tied to these.
WITH_DOTS = {
    "avx512": _with_dots("avx512", "avx512_vnni", "avx512vnni", "vnni"),
    "avx2": _with_dots("avx2", "avx_vnni", "avxvnni", "vnni"),
    "neon": _with_dots("neon", "asimddp", "dotprod", "sdot"),
}


def of_this_cpu(integers: bool = False) -> InstructionSet:
    """The best that it has, unless torch's own `ATEN_CPU_CAPABILITY` names a lesser one."""
    flags = set(cpu_field("flags|Features").split())
    able = [s for s in SETS.values() if s.machine == platform.machine() and flags >= set(s.flags)]
    if not able:
        raise Unsupported("native code needs Linux, and a CPU with AVX2 or NEON")
    asked = os.environ.get("ATEN_CPU_CAPABILITY")
    if named := next((each for each in able if each.name == asked), None):
        return named
    more = WITH_DOTS[able[0].name]
    return more if integers and flags >= set(more.flags) else able[0]


def has_spare_adders() -> bool:
    """AMD's cores add in units of their own, beside those that multiply and add."""
    return cpu_field("vendor_id") == "AuthenticAMD"
