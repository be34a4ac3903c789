"""What a pass knows of the job, and where it records what it did."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.fx import Node

from graphlathe.catalog.rules import RuleName
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import module_path
from graphlathe.options import Options
from graphlathe.report import Event, InterfaceChange, PassReport, Verification
from graphlathe.timing.tuning import Bench, Tuner


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph, "Context"], None]
    applies: Callable[["Context"], object] = lambda context: True
    # For a back end's own pass, the shared one that it follows.
    after: str = ""
    # It keeps a promise to the caller: it sees only the top-level graph, and is never left out.
    required: bool = False
    # It decides how fast earlier passes' regions run, so those are timed after it.
    lowers: bool = False
    # Its rewrites cost the same alone as in a compiled graph, so they can be timed for one.
    local: bool = False


@dataclass(frozen=True)
class Converter:
    """How a converter reads a graph."""

    # Otherwise it keeps images channels-last between convolutions itself, as they are written.
    cancels_permutes: bool
    # One matrix times a stack of them needs no copies of the one.
    broadcasts_products: bool


@dataclass(frozen=True)
class Integers:
    """How a back end computes in 8 bits."""

    # Over how many words its sums stay in 16 bits, if they do: see `quantizing.lanes`.
    span: int | None = None
    # A longer one that is faster still, and leaves the weights less room.
    faster_span: int | None = None
    # It finds a grid for each row of a linear layer's input as it runs.
    scales_rows: bool = False
    # Any elementwise operator joins its layers' kernels, and their results may be floats.
    own_kernels: bool = False


@dataclass(frozen=True)
class Traits:
    """What a back end asks of the passes. They never learn its name."""

    passes: tuple[Pass, ...] = ()
    # Runs regions as the back end would, if that can be done.
    bench: type[Bench] | None = None
    # PyTorch runs the result operator by operator, on the device at hand.
    eager: bool = False
    # A converter reads it, and pays for each transpose.
    converter: Converter | None = None
    # An accelerator may yet take parts of it.
    shared: bool = False
    on_gpu: bool = False
    # It takes a float32 graph, whatever precision it then computes in.
    lowers_precision: bool = False
    # Its layer norm is faster without weights.
    bare_norms: bool = False
    # It keeps images channels-last through matrix products, which Winograd's rule relies on.
    products_on_images: bool = False
    # Its kernels do Winograd's filtering themselves, and read views where they lie.
    own_kernels: bool = False

    @property
    def wants_layout(self) -> bool:
        return self.eager or self.converter is not None

    @property
    def runs_whole(self) -> bool:
        return self.eager and not self.shared


@dataclass
class Context:
    options: Options
    traits: Traits
    tuner: Tuner | None = None
    # Makes a region of an earlier pass what it would be in the result, for timing.
    finish: Callable[[Graph, "Context"], None] | None = None
    # Checks a variant of the top-level graph against the upload.
    check: Callable[[Graph], Verification] | None = None
    report: PassReport = field(default_factory=lambda: PassReport(name=""))
    interface: list[InterfaceChange] = field(default_factory=list)
    # How often each rule was taken, or left, on the cost model's word alone.
    guesses: Counter[tuple[RuleName, bool]] = field(default_factory=Counter)
    # The bytes of weights that each rule has added.
    growth: Counter[RuleName] = field(default_factory=Counter)
    # What the graph computes in, which sets its error budget.
    precision: str = "original"
    refused: set[tuple[RuleName, Node]] = field(default_factory=set)

    def allows(self, name: RuleName | str) -> bool:
        return not self.options.disables(name)

    def forces(self, rule: RuleName) -> bool:
        return self.options.enables(rule) or self.options.enables(self.report.name)

    def record(self, rule: RuleName | str, node: Node, detail: str = "") -> None:
        self.report.rewrites.append(Event(rule=str(rule), module=module_path(node), detail=detail))

    def refuse(self, rule: RuleName, node: Node, reason: str) -> None:
        if (rule, node) not in self.refused:
            self.refused.add((rule, node))
            event = Event(rule=str(rule), module=module_path(node), detail=reason)
            self.report.refusals.append(event)
