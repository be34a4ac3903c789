"""A .pt2 for each partition, and the wiring between them. `graphlathe.partition` builds it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor
from torch.export import ExportedProgram

from graphlathe.archive.reader import read
from graphlathe.bundle import Manifest
from graphlathe.errors import InvalidProgram
from graphlathe.runtimes import aoti, cuda, onnx
from graphlathe.runtimes.signature import FlatCall, arrange, restore

if TYPE_CHECKING:
    from graphlathe.job import Delivery, Job

Form = list[tuple[list[int], list[int]]]

USAGE = """\
import json, torch
wiring = json.load(open('manifest.json'))['details']
values = dict(zip(wiring['inputs'], inputs))  # inputs: tensors, each dense in its `order`
for step in wiring['steps']:
    sizes = []
    for size in step['sizes']:
        given = inputs[size['input']]
        number = given.shape[size['axis']] if 'axis' in size else given
        sizes.append(number if size['as_number'] else torch.empty(number, 0))
    partition = torch.export.load(step['program']).module()
    outputs = partition(*sizes, *(values[name] for name in step['inputs']))
    values.update(zip(step['outputs'], outputs))
results = [values[name] for name in wiring['results']]
"""


class Size(BaseModel):
    """A dynamic size of the program's inputs that a partition cannot read off its own."""

    input: int
    axis: int | None = Field(default=None, description="None if that input is a number.")
    as_number: bool = Field(description="Otherwise as an empty tensor of shape [size, 0].")


class Kernel(BaseModel):
    """Compiled code, which takes the partition's weights and then its inputs."""

    folder: str
    inputs: Form = Field(description="The shapes and strides that it was built for.")


class Step(BaseModel):
    name: str
    side: Literal["accelerator", "fallback"]
    program: str = Field(description="A .pt2 that takes `sizes`, then `inputs`.")
    device: str
    sizes: list[Size]
    inputs: list[str]
    outputs: list[str]
    orders: list[list[int]] = Field(description="How PyTorch lays out each output's axes.")
    onnx: str | None = Field(default=None, description="A folder with the same in ONNX.")
    kernel: Kernel | None = None


class Wiring(BaseModel):
    """The manifest's `details`. Values go by name from the inputs through the steps."""

    device: str
    inputs: list[str]
    steps: list[Step]
    results: list[str]
    custom_ops: list[str] = []
    tf32: bool = False


def build(job: "Job") -> "Delivery":
    from graphlathe.partition.build import build

    return build(job)


def load(folder: Path, manifest: Manifest) -> Callable[..., Any]:
    try:
        wiring = Wiring.model_validate(manifest.details)
    except ValidationError as error:
        raise InvalidProgram(f"the manifest's wiring is damaged: {error}") from None
    call: FlatCall = _Wired(folder, wiring)
    if any(step.device == "cuda" for step in wiring.steps):
        call = cuda.with_float32_math(call, wiring.tf32)
    return restore(call, folder, manifest.signature)


def weights_of(program: ExportedProgram) -> list[Tensor]:
    """What the program's graph takes ahead of its inputs."""
    stored: dict[str, Any] = {**program.constants, **program.state_dict}
    return [stored[spec.target] for spec in program.graph_signature.input_specs if spec.target]


def size_value(size: Size, inputs: Sequence[Any]) -> Any:
    number = inputs[size.input] if size.axis is None else inputs[size.input].shape[size.axis]
    return number if size.as_number else torch.empty(number, 0)


def form_of(tensors: Iterable[Tensor]) -> Form:
    """Shapes and strides. An axis of one element has no stride that matters."""
    return [
        (list(x.shape), [step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)])
        for x in tensors
    ]


class _Wired:
    def __init__(self, folder: Path, wiring: Wiring) -> None:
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
                _in_onnx(folder, step) if step.onnx else _in_torch(folder, step, wiring, kernels),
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
    run = onnx.start(folder / str(step.onnx), {"runtime": "onnxruntime"})
    return lambda given: [*map(arrange, run(given), step.orders)]


def _in_torch(folder: Path, step: Step, wiring: Wiring, kernels: dict[str, FlatCall]) -> FlatCall:
    program = read(folder / step.program, custom_ops=wiring.custom_ops, device=step.device).program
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
