"""What a native bundle's files are, and how its object code is called. No torch here."""

from collections.abc import Iterable

from pydantic import BaseModel, Field

from graphlathe.bundles.manifest import Symbol
from graphlathe.report import Fallback

CODE, WEIGHTS, CONTENTS = "model.o", "weights.bin", "model.json"
HEADER, EXAMPLE, PLAN = "model.h", "example.c", "plan.txt"
WHOLE = "model_run"


class Port(BaseModel):
    """A tensor that a function reads or fills, dense in memory."""

    name: str
    dtype: str
    shape: list[int | str]
    order: list[int] = Field(description="The axes, from the largest stride to the smallest.")


class Kernel(BaseModel):
    name: str
    module: str
    flops: int = Field(description="Of its products as the model states them, at the tuned sizes.")
    bytes: int = Field(description="The weights that it reads.")


class Function(BaseModel):
    """It takes a model, its inputs and outputs, and its sizes."""

    name: str
    sizes: dict[str, Symbol] = Field(description="Each is read off one of the call's values.")
    tuned_sizes: list[int]
    inputs: list[Port | None] = Field(description="None for a number, which only gives a size.")
    outputs: list[Port]
    in_place: dict[int, int] = Field(
        description="Outputs that are left empty, each with the input that is updated instead."
    )
    kernels: list[Kernel]


def exported(functions: Iterable[Function]) -> list[str]:
    """The symbols of the object code."""
    return ["model_create", "model_time_into", "model_destroy", *(each.name for each in functions)]


class Contents(BaseModel):
    instructions: str
    functions: list[Function]
    fallbacks: list[Fallback] = []
    wiring: dict[str, object] | None = Field(
        default=None, description="With fallbacks, the order of the functions and the .pt2 files."
    )
