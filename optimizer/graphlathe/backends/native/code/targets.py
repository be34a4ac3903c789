"""The instruction sets that kernels are compiled for."""

import os
import platform
from dataclasses import dataclass, replace
from typing import Any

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
    # Whether products may be in bfloat16, and LLVM's name for its instruction for them, if any.
    halves: bool = False
    half_dots: str = ""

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


def _with(name: str, flag: str, feature: str, **more: Any) -> InstructionSet:
    base = SETS[name]
    features = f"{base.features},+{feature}"
    return replace(base, flags=(*base.flags, flag), features=features, **more)


# Only a program with such layers is tied to these.
WITH_DOTS = {
    "avx512": _with("avx512", "avx512_vnni", "avx512vnni", dots="vnni"),
    "avx2": _with("avx2", "avx_vnni", "avxvnni", dots="vnni"),
    "neon": _with("neon", "asimddp", "dotprod", dots="sdot"),
}
WITH_HALF_DOTS = {
    name: _with(name, flag, feature, halves=True, half_dots=f"llvm.{instruction}")
    for name, flag, feature, instruction in (
        ("avx512", "avx512_bf16", "avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
        ("neon", "bf16", "bf16", "aarch64.neon.bfdot.v4f32.v8bf16"),
    )
}


def of_this_cpu(integers: bool = False, halves: bool = False) -> InstructionSet:
    """The best that it has, unless torch's own `ATEN_CPU_CAPABILITY` names a lesser one."""
    flags = set(cpu_field("flags|Features").split())
    able = [s for s in SETS.values() if s.machine == platform.machine() and flags >= set(s.flags)]
    if not able:
        raise Unsupported("native code needs Linux, and a CPU with AVX2 or NEON")
    asked = os.environ.get("ATEN_CPU_CAPABILITY")
    named = next((each for each in able if each.name == asked), None)
    more = (WITH_DOTS if integers else WITH_HALF_DOTS if halves else {}).get(able[0].name)
    best = named or (more if more and flags >= set(more.flags) else able[0])
    return replace(best, halves=halves)


def has_spare_adders() -> bool:
    """AMD's cores add in units of their own, beside those that multiply and add."""
    return cpu_field("vendor_id") == "AuthenticAMD"
