"""What else is worth building for a runtime, the most promising first.

A region cannot be timed alone on a runtime that compiles the whole graph. So rules that do not
always pay follow the cost model in the first build, and a variant reverses one rule's choices.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from graphlathe.catalog import RULES
from graphlathe.cost import flops
from graphlathe.errors import VerificationFailed
from graphlathe.job import Job, Optimized
from graphlathe.nodes import operator_name
from graphlathe.optimized import optimize_graph
from graphlathe.runtimes.entries import Plan

_UNTIMED = "not timed"
_DOUBTFUL = {rule for rules in RULES.values() for rule, text in rules.items() if "(timed)" in text}


def variants(job: Job, first: Plan, runtime: str) -> Iterator[Plan]:
    """Variants of `first`, which ran best on `runtime`."""
    assert first.optimized
    tunes = first.format == "aoti" and (
        job.device == "cuda" or _is_mostly_products(first.optimized)
    )
    if tunes and job.device == "cuda":
        yield _autotuned(first)
    yield from _other_graphs(job, first, runtime)
    if tunes and job.device == "cpu":
        yield _autotuned(first)
    # It hardly ever wins, so it is not worth a compile while other runtimes are in the race.
    if job.options.format == "aoti":
        yield replace(first, label="no freezing", settings={"freezing": False})


def _autotuned(first: Plan) -> Plan:
    return replace(first, label="autotuned", settings={"autotune": True})


def _is_mostly_products(optimized: Optimized) -> bool:
    """On a CPU, Inductor tunes matrix products and leaves convolutions to oneDNN."""
    graph = optimized.graph
    signs = {node: -1 if "conv" in operator_name(node) else 1 for node in graph.nodes}
    return sum(sign * flops(graph, node) for node, sign in signs.items()) > 0


def _other_graphs(job: Job, first: Plan, runtime: str) -> Iterator[Plan]:
    assert first.optimized
    options, passes = job.options, first.optimized.passes
    if runtime == "openvino":  # That pass is written for it.
        passes = [step for step in passes if step.name != "onnx"]
    choices = Counter(
        ("enable", event.rule)
        for step in passes
        for event in step.refusals
        if _UNTIMED in event.detail
    )
    choices.update(
        ("disable", event.rule)
        for step in passes
        for event in step.rewrites
        if event.rule in _DOUBTFUL and not {step.name, event.rule} & set(options.enable)
    )
    seen = {str(first.optimized.program.graph)}
    for (switch, rule), _ in choices.most_common():
        changed = options.model_copy(update={switch: [*getattr(options, switch), rule]})
        try:
            optimized = optimize_graph(job, first.format, options=changed)
        except VerificationFailed:
            continue
        if (code := str(optimized.program.graph)) not in seen:
            seen.add(code)
            word = "with" if switch == "enable" else "without"
            yield Plan(first.format, optimized, f"{word} {rule}")
