"""The passes, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass

from graphlathe.graph import Graph
from graphlathe.passes.algebra import algebra
from graphlathe.passes.channel_shuffle import fold_channel_shuffles
from graphlathe.passes.convolutions import convolutions
from graphlathe.passes.cuda import cuda_rules
from graphlathe.passes.edge import for_converters
from graphlathe.passes.fusion import fusion
from graphlathe.passes.interface import change_interface
from graphlathe.passes.kernels import select_kernels
from graphlathe.passes.layout import layout
from graphlathe.passes.memory import refuse_gradients, reuse_memory
from graphlathe.passes.openvino import for_openvino
from graphlathe.passes.precision import lower_precision
from graphlathe.passes.siblings import merge_siblings
from graphlathe.passes.simplify import simplify
from graphlathe.pins import lower_pins
from graphlathe.rewrite import Context


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph, Context], None]
    applies: Callable[[Context], object] = lambda context: True
    # It keeps a promise to the caller: it sees only the top-level graph, and is never left out.
    required: bool = False
    # It decides how fast earlier passes' regions run, so those are timed after it.
    lowers: bool = False
    # Its rewrites cost the same alone as in a compiled graph, so they can be timed for one.
    local: bool = False


def _changes_interface(context: Context) -> bool:
    return bool(context.options.channels_last or context.options.shuffle_inputs)


PIPELINE = [
    Pass("interface", change_interface, _changes_interface, required=True),
    Pass("simplify", simplify),
    Pass("fusion", fusion),
    Pass("algebra", algebra),
    Pass("channel-shuffle", fold_channel_shuffles),
    Pass("siblings", merge_siblings),
    Pass("convolutions", convolutions, local=True),
    Pass("edge", for_converters, lambda c: c.target == "edge"),
    Pass("onnx", for_openvino, lambda c: c.on_openvino),
    Pass("settle", simplify),
    Pass("precision", lower_precision, lambda c: c.options.precision != "original", required=True),
    Pass("cuda", cuda_rules, lambda c: c.target == "cuda"),
    Pass("layout", layout, lambda c: c.eager or c.target == "edge", lowers=True),
    Pass("tidy", simplify, lowers=True),
    Pass("kernels", select_kernels, lambda c: c.eager and c.target == "cpu", lowers=True),
    Pass("memory", reuse_memory, lambda c: c.runs_whole, lowers=True),
    Pass("no-gradients", refuse_gradients, lambda c: c.runs_whole, required=True),
]


def finish_region(region: Graph, context: Context) -> None:
    """Lower a region as the passes after the running one would, by their cost models."""
    options = context.options.model_copy(update={"enable": []})
    untimed = Context(options, context.target, context.runtime)
    names = [step.name for step in PIPELINE]
    for step in PIPELINE[names.index(context.report.name) + 1 :]:
        if step.lowers and untimed.allows(step.name) and step.applies(untimed):
            step.run(region, untimed)
    lower_pins(region)
