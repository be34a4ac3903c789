"""The passes, in the order in which they run."""

from graphlathe.catalog import rules
from graphlathe.ir.graph import Graph
from graphlathe.ir.pins import lower_pins
from graphlathe.passes.algebra import algebra
from graphlathe.passes.channel_shuffle import fold_channel_shuffles
from graphlathe.passes.convolutions import convolutions
from graphlathe.passes.cuda import cuda_rules
from graphlathe.passes.exchange import change_interface
from graphlathe.passes.fusion import fusion
from graphlathe.passes.layout import layout
from graphlathe.passes.precision import lower_precision
from graphlathe.passes.siblings import merge_siblings
from graphlathe.passes.simplify import simplify
from graphlathe.rewriting.context import Context, Pass, Traits


def _changes_interface(context: Context) -> bool:
    return bool(context.options.channels_last or context.options.shuffle_inputs)


SHARED = [
    Pass("interface", change_interface, _changes_interface, required=True),
    Pass(rules.Simplify.step(), simplify),
    Pass(rules.Fusion.step(), fusion),
    Pass(rules.Algebra.step(), algebra),
    Pass(rules.ChannelShuffle.step(), fold_channel_shuffles),
    Pass(rules.Siblings.step(), merge_siblings),
    Pass(rules.Convolutions.step(), convolutions, local=True),
    Pass(rules.SETTLE, simplify),
    Pass(
        rules.Precision.step(),
        lower_precision,
        lambda c: c.options.precision != "original",
        required=True,
    ),
    Pass(rules.Cuda.step(), cuda_rules, lambda c: c.traits.on_gpu),
    Pass(rules.Layout.step(), layout, lambda c: c.traits.wants_layout, lowers=True),
    Pass(rules.TIDY, simplify, lowers=True),
]


def pipeline(traits: Traits) -> list[Pass]:
    """The shared passes, with the back end's own among them."""
    own = traits.passes
    return [
        step for first in SHARED for step in (first, *(p for p in own if p.after == first.name))
    ]


def finish_region(region: Graph, context: Context) -> None:
    """Lower a region as the passes after the running one would, by their cost models."""
    untimed = Context(context.options.model_copy(update={"enable": []}), context.traits)
    steps = pipeline(context.traits)
    for step in steps[[step.name for step in steps].index(context.report.name) + 1 :]:
        if step.lowers and untimed.allows(step.name) and step.applies(untimed):
            step.run(region, untimed)
    lower_pins(region)
