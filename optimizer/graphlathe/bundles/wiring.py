"""How the partitions of a bundle hand values to each other."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.export import ExportedProgram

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
Form = list[tuple[list[int], list[int]]]


class SizeSource(BaseModel):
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
    sizes: list[SizeSource]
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


def weights_of(program: ExportedProgram) -> list[Tensor]:
    """What the program's graph takes ahead of its inputs."""
    stored: dict[str, Any] = {**program.constants, **program.state_dict}
    return [stored[spec.target] for spec in program.graph_signature.input_specs if spec.target]


def size_value(size: SizeSource, inputs: Sequence[Any]) -> Any:
    number = inputs[size.input] if size.axis is None else inputs[size.input].shape[size.axis]
    return number if size.as_number else torch.empty(number, 0)


def form_of(tensors: Iterable[Tensor]) -> Form:
    """Shapes and strides. An axis of one element has no stride that matters."""
    return [
        (list(x.shape), [step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)])
        for x in tensors
    ]
