"""Builds native code for a module, without a job around it."""

import copy
import os
import platform
import subprocess
from pathlib import Path

import pytest
import torch

from graphlathe.backends.conforming import conform
from graphlathe.backends.native.build import Native, write_files
from graphlathe.backends.native.code.targets import SETS, of_this_cpu
from graphlathe.backends.native.contents import CONTENTS, Contents
from graphlathe.bundles.calling import Restored
from graphlathe.bundles.flatten import flatten
from graphlathe.ir.functional import functionalize
from graphlathe.support.hardware import cpu_field
from tests.support import require_program


class Built:
    def __init__(self, program, folder, isa=None, **settings):
        self.folder, self.isa = Path(folder), SETS.get(isa, isa) or of_this_cpu()
        self.flat = flatten(functionalize(program), program)
        conform(self.flat, Native().operators())
        write_files(
            self.flat.program,
            self.folder,
            self.isa,
            {"writes": self.flat.signature.writes(), **settings},
        )
        self.contents = Contents.model_validate_json((self.folder / CONTENTS).read_bytes())
        self.kernels = [k.name for each in self.contents.functions for k in each.kernels]

    def load(self, **details):
        return Restored(Native.start(self.folder, details), self.flat.signature, self.flat.state)

    def from_c(self, *inputs):
        """Through the bundle's own example, with guard pages at either end of every block."""
        foreign = self.isa.machine != platform.machine()
        if not foreign and (lacking := {*self.isa.flags} - {*cpu_field("flags|Features").split()}):
            pytest.skip(f"this CPU has no {min(lacking)}")
        compiler = require_program(f"{self.isa.machine}-linux-gnu-gcc" if foreign else "cc")
        emulator = [require_program(f"qemu-{self.isa.machine}")] if foreign else []
        sources = ["example.c", Path(__file__).with_name("guards.c"), "model.o"]
        wraps = "-Wl,--wrap=aligned_alloc,--wrap=calloc,--wrap=free"
        command = [compiler, "-Wall", "-Werror", *sources, wraps, "-lm", "-lpthread"]
        subprocess.run(command, cwd=self.folder, check=True)
        (function,) = self.contents.functions
        for x, port in zip(inputs, function.inputs, strict=True):
            x.permute(port.order).contiguous().numpy().tofile(self.folder / f"in_{port.name}")
        names = [f"in_{port.name}" for port in function.inputs]
        names += [f"out_{number}" for number in range(len(function.outputs))]
        env = os.environ | {"QEMU_LD_PREFIX": f"/usr/{self.isa.machine}-linux-gnu"}
        for more in ({"GUARD_START": "1"}, {}):
            run = [*emulator, "./a.out", *names]
            subprocess.run(run, cwd=self.folder, env=env | more, check=True, capture_output=True)
        return [self._read(f"out_{n}", port) for n, port in enumerate(function.outputs)]

    def _read(self, name, port):
        data = bytearray((self.folder / name).read_bytes())
        stored = torch.frombuffer(data, dtype=getattr(torch, port.dtype))
        stored = stored.view([port.shape[axis] for axis in port.order])
        return stored.permute([port.order.index(axis) for axis in range(stored.dim())])


def assert_as_exact_as_eager(results, module, inputs, names=None):
    """Against float64, within a few times the error of PyTorch's own float32."""
    with torch.no_grad():
        eager = module(*inputs)
        exact = copy.deepcopy(module).double()(
            *(x.double() if x.is_floating_point() else x for x in inputs)
        )
    if isinstance(eager, torch.Tensor):
        results, eager, exact = [results], [eager], [exact]
    for at, (got, usual, right) in enumerate(zip(results, eager, exact, strict=True)):
        assert got.shape == right.shape
        allowed = 8 * (usual - right).abs().max() + 4e-6 * right.abs().max()
        assert (got - right).abs().max() <= allowed, names and names[at]
