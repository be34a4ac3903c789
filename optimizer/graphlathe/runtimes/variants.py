"""What else is worth building for a runtime, the most promising first.

Most regions cannot be timed alone on a runtime that compiles the whole graph. So rules that do not
always pay follow the cost model in the first build, and a variant reverses one rule's guesses.
"""

from collections.abc import Iterator
from dataclasses import replace

from graphlathe.cost import flops
from graphlathe.errors import VerificationFailed
from graphlathe.job import Job, Optimized
from graphlathe.nodes import operator_name
from graphlathe.optimized import optimize_graph
from graphlathe.runtimes.entries import Plan


def variants(job: Job, first: Plan) -> Iterator[Plan]:
    assert first.optimized
    tunes = first.format == "aoti" and (
        job.device == "cuda" or _is_mostly_products(first.optimized)
    )
    if tunes and job.device == "cuda":
        yield _autotuned(first)
    yield from _other_graphs(job, first)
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


def _other_graphs(job: Job, first: Plan) -> Iterator[Plan]:
    assert first.optimized
    options, guesses = job.options, first.optimized.guesses
    seen = {str(first.optimized.program.graph)}
    for (rule, taken), _ in guesses.most_common():
        switch = "disable" if taken else "enable"
        changed = options.model_copy(update={switch: [*getattr(options, switch), rule]})
        try:
            optimized = optimize_graph(job, first.runtimes[0], options=changed)
        except VerificationFailed:
            continue
        if (code := str(optimized.program.graph)) not in seen:
            seen.add(code)
            word = "without" if taken else "with"
            yield Plan(first.runtimes, optimized, f"{word} {rule}")
