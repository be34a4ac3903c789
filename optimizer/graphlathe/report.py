"""The evidence that comes with a result."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from graphlathe.options import Options, Target

Verdict = Literal["faster", "no gain", "slower", "unclear"]


class Traffic(BaseModel):
    count: int = 0
    bytes: int = 0


class Figures(BaseModel):
    """One program, counted at the tuned sizes."""

    nodes: int
    flops: int
    size_bytes: int
    transposes: Traffic = Field(
        description="Those in a converted file, or else what a channels-last backend needs."
    )
    layout_copies: Traffic = Field(description="Copies into another order that PyTorch executes.")


class Latency(BaseModel):
    median_ms: float
    p90_ms: float
    samples_ms: list[float]


class Timing(BaseModel):
    """Paired, interleaved calls of the upload and the result."""

    before: Latency
    after: Latency
    speedup: float = Field(description="The median of the paired ratios.")
    interval: tuple[float, float] = Field(description="95% interval of `speedup`.")
    verdict: Verdict
    disturbed: bool = Field(default=False, description="Other work took the cores meanwhile.")


class TimedWorkload(BaseModel):
    sizes: str
    share: float = Field(description="Of the calls in the mix; 0 for a size that was only tried.")
    timing: Timing


class Verification(BaseModel):
    cases: int
    sizes: list[str] = Field(description="The distinct input sizes that were checked.")
    max_error: float = Field(description="As a share of the output's largest magnitude.")
    bound: float = Field(description="What the output with that error was allowed.")
    method: Literal["outputs", "regions"] = "outputs"


class Event(BaseModel):
    """A rewrite, or a refusal with its reason as the detail."""

    rule: str
    module: str
    detail: str = ""


class PassReport(BaseModel):
    name: str
    seconds: float = 0
    nodes_before: int = 0
    nodes_after: int = 0
    rewrites: list[Event] = []
    refusals: list[Event] = []
    rolled_back: str | None = Field(default=None, description="Why the pass was left out.")


class Transpose(BaseModel):
    """A transpose that remains in the result."""

    node: str
    bytes: int
    forced_by: str
    module: str
    source: str | None = None


class ModuleTime(BaseModel):
    """Time in the module's own operators, without its children's."""

    module: str
    before_ms: float
    after_ms: float


class GraphNode(BaseModel):
    """An input or an operator. Weights are left out."""

    name: str
    operator: str
    module: str = Field(description="The dotted attribute path; empty at the top level.")
    inputs: list[str]
    shape: str = ""
    layout: Literal["channels-first", "channels-last", "other"] = "other"
    transpose: int = Field(0, description="How many of the transposes it forces.")
    group: str | None = Field(None, description="Its partition or fusion group.")


class Graphs(BaseModel):
    before: list[GraphNode] = []
    after: list[GraphNode] = []


class Candidate(BaseModel):
    """One entry in the race between runtimes."""

    runtime: str
    graph: Literal["uploaded", "optimized"]
    settings: str = ""
    latency: Latency | None = None
    max_error: float | None = None
    peak_memory_bytes: int | None = None
    build_seconds: float | None = None
    failure: str | None = None
    delivered: bool = False


class InterfaceChange(BaseModel):
    """A requested change to how a tensor is passed. `graphlathe.interface` applies it."""

    tensor: str
    kind: Literal["channels-last", "space-to-depth"]
    shape: list[int | str] = Field(description="The new shape; dynamic sizes by name.")
    permutation: list[int] | None = Field(None, description="new = old.permute(permutation)")
    block: list[int] | None = Field(None, description="Block size on each spatial axis.")
    padding: list[tuple[int, int]] | None = Field(None, description="Zeros added first, by axis.")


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
    """An operator that stays in PyTorch, or outside the delegates."""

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


class KernelTime(BaseModel):
    name: str
    module: str
    ms: float
    floor_ms: float = Field(description="For its plain products, or its weights, at the peaks.")


class Breakdown(BaseModel):
    """Where a call of a `native` result spends its time."""

    kernels: list[KernelTime] = Field(description="In the order in which they run.")
    share: float = Field(description="Of a call's time that is in the kernels.")
    fallbacks: list[Fallback]
    peak_flops: float = Field(description="Measured, for each second.")
    peak_bytes: float = Field(description="Measured for each second, on as many as the weights.")


class Inventory(BaseModel):
    """What is in a .tflite or .pte file."""

    size_bytes: int
    delegates: int = Field(description="The parts that XNNPACK runs.")
    transposes: list[Transpose]
    outside: list[Fallback] = Field(description="The operators that are in no delegate.")

    @property
    def traffic(self) -> Traffic:
        return Traffic(count=len(self.transposes), bytes=sum(x.bytes for x in self.transposes))


class Converted(BaseModel):
    before: Inventory | None = Field(description="The upload's own conversion, if there is one.")
    after: Inventory


class Accuracy(BaseModel):
    """Against the upload's outputs, for the worst of them."""

    error: float = Field(description="The L2 distance, as a share of the L2 norm.")
    cosine: float = Field(description="The mean cosine similarity of rows.")
    agreement: float = Field(description="The share of rows with the same largest entry.")


class LayerError(BaseModel):
    module: str
    error: float = Field(description="Estimated for the outputs, were it the only layer in int8.")
    quantized: bool


class Quantization(BaseModel):
    calibrated_on: int = Field(description="Calls.")
    measured_on: int = Field(description="Calls that calibration did not see.")
    accuracy: Accuracy
    budget: Accuracy
    over_float32: float | None = Field(description="Its speed over our float32 result's.")
    layers: list[LayerError] = Field(description="The worst first.")


class Environment(BaseModel):
    hardware: str = Field(description="The CPU or GPU model that was timed.")
    threads: int
    torch: str
    exported_with: str | None = Field(description="The torch version that wrote the upload.")
    graphlathe: str


class Report(BaseModel):
    version: int = 1
    target: Target
    format: str = Field(description="What was delivered; `fastest` names its winner's format.")
    options: Annotated[Options, BeforeValidator(Options.recorded)]
    environment: Environment
    before: Figures
    after: Figures
    timing: Timing | None = Field(description="None for a dry run.")
    verification: Verification | None = Field(description="None for a dry run.")
    workloads: list[TimedWorkload] = Field(
        default=[], description="With several sizes, each of them. The first is that of `timing`."
    )
    passes: list[PassReport]
    needs: list[str] = Field(description="What the result needs in order to run.")
    notes: list[str] = []
    interface: list[InterfaceChange] = []
    transposes: list[Transpose] = []
    missing_handlers: list[str] = []
    modules: list[ModuleTime] = []
    candidates: list[Candidate] = []
    split: SplitReport | None = None
    breakdown: Breakdown | None = None
    converted: Converted | None = None
    quantization: Quantization | None = None
    graphs: Graphs = Graphs()
    seconds: float = 0
