"""The passes, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass

from graphlathe.graph import Graph
from graphlathe.passes.cuda import cuda_rules
from graphlathe.passes.interface import channels_last_interface
from graphlathe.passes.layout import layout
from graphlathe.passes.precision import lower_precision
from graphlathe.passes.simplify import simplify
from graphlathe.pins import lower_pins
from graphlathe.rewrite import Context


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph, Context], None]
    applies: Callable[[Context], object] = lambda context: True
    # It changes the interface: it sees only the top-level graph, and is never left out.
    required: bool = False
    # It decides how fast earlier passes' regions run, so those are timed after it.
    lowers: bool = False


PIPELINE = [
    Pass("interface", channels_last_interface, lambda c: c.options.channels_last, required=True),
    Pass("simplify", simplify),
    Pass("precision", lower_precision, lambda c: c.options.precision != "original", required=True),
    Pass("cuda", cuda_rules, lambda c: c.target == "cuda"),
    Pass("layout", layout, lambda c: c.eager or c.target == "edge", lowers=True),
    Pass("tidy", simplify, lowers=True),
]


def finish_region(region: Graph, context: Context) -> None:
    """Lower a region as the passes after the running one would, by their cost models."""
    untimed = Context(context.options.model_copy(update={"enable": []}), context.target)
    names = [step.name for step in PIPELINE]
    for step in PIPELINE[names.index(context.report.name) + 1 :]:
        if step.lowers and untimed.allows(step.name) and step.applies(untimed):
            step.run(region, untimed)
    lower_pins(region)
