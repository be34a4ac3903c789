"""Runs a .pt2, an ONNX file or a kernel for each partition."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from graphlathe.archive.reader import read
from graphlathe.backends.aoti import load as aoti
from graphlathe.backends.onnxruntime import load as onnxruntime
from graphlathe.bundles import gpu
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import FlatCall
from graphlathe.bundles.wiring import Step, Wiring, form_of, size_value, weights_of
from graphlathe.errors import InvalidProgram
from graphlathe.limits import ROOMY
from graphlathe.support.strides import arrange


def start(folder: Path, details: Details) -> FlatCall:
    try:
        wiring = Wiring.model_validate(details)
    except ValidationError as error:
        raise InvalidProgram(f"the manifest's wiring is damaged: {error}") from None
    call: FlatCall = Wired(folder, wiring)
    if any(step.device == "cuda" for step in wiring.steps):
        call = gpu.on_current_gpu(call, wiring.tf32)
    return call


class Wired:
    def __init__(self, folder: Path, wiring: Wiring, ready: Mapping[str, FlatCall] = {}) -> None:
        """Steps whose names are in `ready` are run by those."""
        self.wiring = wiring
        self.moves = any(step.device != wiring.device for step in wiring.steps)
        folders = {step.kernel.folder for step in wiring.steps if step.kernel}
        kernels = {name: aoti.start(folder / name, {"device": wiring.device}) for name in folders}
        last_reader = {name: step.name for step in wiring.steps for name in step.inputs}
        for name in wiring.results:
            last_reader.pop(name, None)
        self.steps = [
            (
                step,
                ready.get(step.name)
                or (
                    _in_onnx(folder, step)
                    if step.onnx
                    else _in_torch(folder, step, wiring, kernels)
                ),
                [name for name in step.inputs if last_reader.get(name) == step.name],
            )
            for step in wiring.steps
        ]

    def __call__(self, inputs: list[Any]) -> list[Tensor]:
        values = dict(zip(self.wiring.inputs, inputs, strict=True))
        moved: dict[str, Tensor] = {}

        def on(device: str, name: str) -> Tensor:
            """A tensor crosses to the other device once, however many partitions read it there."""
            if values[name].device.type == device:
                return values[name]
            if name not in moved:
                moved[name] = values[name].to(device)
            return moved[name]

        for step, run, finished in self.steps:
            given = [size_value(size, inputs) for size in step.sizes]
            given += [on(step.device, name) if self.moves else values[name] for name in step.inputs]
            values.update(zip(step.outputs, run(given), strict=True))
            for name in finished:
                del values[name]
                moved.pop(name, None)
        home = self.wiring.device
        return [on(home, name) if self.moves else values[name] for name in self.wiring.results]


def _in_onnx(folder: Path, step: Step) -> FlatCall:
    run = onnxruntime.start(folder / str(step.onnx), {})
    return lambda given: [*map(arrange, run(given), step.orders)]


def _in_torch(folder: Path, step: Step, wiring: Wiring, kernels: dict[str, FlatCall]) -> FlatCall:
    program = read(
        folder / step.program, limits=ROOMY, custom_ops=wiring.custom_ops, device=step.device
    ).program
    # The bundle has checked its inputs, so the partition's own checks are skipped.
    forward, weights = program.graph_module.forward, weights_of(program)
    if step.kernel is None:
        return lambda given: forward(*weights, *given)
    kernel, built_for = kernels[step.kernel.folder], step.kernel.inputs
    fitting: set[tuple[Any, ...]] = set()

    def run(given: list[Tensor]) -> Sequence[Tensor]:
        key = tuple((x.shape, x.stride()) for x in given)
        if key not in fitting:
            if form_of(given) != built_for:
                return forward(*weights, *given)
            fitting.add(key)
        return kernel([*weights, *given])

    return run
