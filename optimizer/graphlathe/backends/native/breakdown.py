"""Times each kernel of a finished bundle, beside the least that this machine could take for it."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphlathe.backends.native.code.builder import Builder
from graphlathe.backends.native.code.machine import Library, object_code
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import POINTER
from graphlathe.backends.native.contents import Kernel
from graphlathe.backends.native.load import opened, weights_memory
from graphlathe.report import Breakdown, KernelTime

_LEAST_CALLS, _SECONDS = 4, 0.3
_CHAINS, _STEPS = 12, 2**19
_MOST_STREAMED = 2**28


def breakdown(folder: Path, inputs: list[Any], isa: InstructionSet) -> Breakdown:
    contents, model, call = opened(folder, {})
    marks, totals, deadline = [], list[float](), time.perf_counter() + _SECONDS
    while len(totals) < _LEAST_CALLS or time.perf_counter() < deadline:
        with model.timing(contents.functions) as own:
            began = time.perf_counter()
            call(list(inputs))
            totals.append(1e3 * (time.perf_counter() - began))
        marks.append(own)
    kernels: list[Kernel | None] = [k for each in contents.functions for k in (*each.kernels, None)]
    flops, bytes_ = _peaks(isa, sum(kernel.bytes for kernel in kernels if kernel))
    timed = [
        KernelTime(
            name=kernel.name,
            module=kernel.module,
            ms=nanoseconds / 1e6,
            floor_ms=1e3 * max(kernel.flops / flops, kernel.bytes / bytes_),
        )
        for kernel, nanoseconds in zip(kernels, np.median(np.diff(marks), 0), strict=False)
        if kernel
    ]
    share = sum(kernel.ms for kernel in timed) / float(np.median(totals))
    return Breakdown(
        kernels=timed,
        share=min(share, 1) if contents.fallbacks else 1,
        fallbacks=contents.fallbacks,
        peak_flops=flops,
        peak_bytes=bytes_,
    )


def _peaks(isa: InstructionSet, size: int) -> tuple[float, float]:
    """Each second, on all threads: multiplications and additions, and bytes read of so many."""
    code, threads = Builder(isa), torch.get_num_threads()
    place = code.parameter(POINTER)
    totals = [code.variable(number, code.vector) for number in range(_CHAINS)]
    x = code.load(place, code.vector)
    with code.loop(0, _STEPS):
        for total in totals:
            total.value = total.value.times_plus(x, x)
    code.store(place, reduce(add, (total.value for total in totals)))
    library = Library(object_code(isa, [code.definition("peak")], code.declarations), ["peak"])
    run = library.function("peak", None, ctypes.c_void_p)
    lines = min(max(size, 2**20), _MOST_STREAMED) // threads // 64
    memory = weights_memory(64 * lines * threads).reshape(threads, -1)
    memory[:] = 0

    def seconds(work: Any) -> float:
        began = time.perf_counter()
        list(pool.map(work, memory))
        return time.perf_counter() - began

    with ThreadPoolExecutor(threads) as pool:
        computing = min(seconds(lambda own: run(own.ctypes.data)) for _ in range(20))
        reading = min(seconds(lambda own: own.view(np.int64).max()) for _ in range(5))
    return 2 * _CHAINS * _STEPS * isa.lanes * threads / computing, memory.size / reading
