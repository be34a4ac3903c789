"""The part of a report that describes a split. Counts are at the tuned sizes."""

from typing import Literal

from pydantic import BaseModel, Field


class Share(BaseModel):
    covered: int
    total: int

    @property
    def fraction(self) -> float:
        return self.covered / self.total if self.total else 1.0


class Partition(BaseModel):
    name: str
    side: Literal["accelerator", "fallback"] = Field(description="A fusion group is the former.")
    nodes: int
    flops: int
    weight_bytes: int


class Fallback(BaseModel):
    """An operator that stays in PyTorch."""

    node: str
    operator: str
    module: str
    reason: str
    flops: int


class Boundary(BaseModel):
    """The tensors that one partition hands to another."""

    source: str
    target: str
    tensors: int
    bytes: int


class NonTensor(BaseModel):
    """A value other than a tensor that is needed on the far side of a boundary."""

    node: str
    type: str
    source: str
    target: str
    handling: Literal["passed", "recomputed"]


class MissingOperator(BaseModel):
    """What the accelerator would gain by running this operator too."""

    operator: str
    nodes: int
    flops: int
    partitions_saved: int
    bytes_saved: int


class Decomposition(BaseModel):
    """An unsupported operator that was replaced by supported ones."""

    operator: str
    module: str
    into: list[str]


class FusionGroup(BaseModel):
    name: str
    kind: Literal["elementwise", "reduction", "reduction-to-size", "normalization"]
    operators: list[str]
    module: str
    kernel: str = Field(description="Identical groups share one.")
    bytes_saved: int = Field(description="Memory traffic that running them one by one would add.")


class SplitReport(BaseModel):
    accelerator: str
    nodes: Share = Field(description="Operators on the accelerator, or in fusion groups.")
    flops: Share
    partitions: list[Partition] = Field(description="In the order in which they run.")
    boundary_bytes: int = Field(description="The sum over `boundaries`.")
    boundaries: list[Boundary] = []
    fallbacks: list[Fallback] = []
    non_tensors: list[NonTensor] = []
    missing_operators: list[MissingOperator] = Field(default=[], description="Largest gain first.")
    decompositions: list[Decomposition] = []
    groups: list[FusionGroup] = []
