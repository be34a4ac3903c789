"""What else is worth building for a runtime, the most promising first.

Most regions cannot be timed alone on a runtime that compiles the whole graph. So rules that do not
always pay follow the cost model in the first build, and a variant reverses one rule's guesses.
"""

from collections.abc import Iterator
from dataclasses import replace

from graphlathe.backends.protocol import backend_of
from graphlathe.errors import VerificationFailed
from graphlathe.jobs.entries import Recipe
from graphlathe.jobs.job import Optimization
from graphlathe.jobs.optimized import optimize_graph


def variants(job: Optimization, first: Recipe) -> Iterator[Recipe]:
    assert first.optimized
    runtime = first.runtime
    alone = job.options.format == runtime.format
    own = list(backend_of(runtime).variants(first.optimized.graph, job.device, alone))
    yield from (replace(first, label=v.label, settings=v.settings) for v in own if v.promising)
    yield from _other_graphs(job, first)
    yield from (replace(first, label=v.label, settings=v.settings) for v in own if not v.promising)


def _other_graphs(job: Optimization, first: Recipe) -> Iterator[Recipe]:
    assert first.optimized
    options, guesses = job.options, first.optimized.guesses
    seen = {str(first.optimized.program.graph)}
    for (rule, taken), _ in guesses.most_common():
        switch = "disable" if taken else "enable"
        changed = options.model_copy(update={switch: [*getattr(options, switch), str(rule)]})
        try:
            optimized = optimize_graph(job, first.runtime, options=changed)
        except VerificationFailed:
            continue
        if (code := str(optimized.program.graph)) not in seen:
            seen.add(code)
            word = "without" if taken else "with"
            yield Recipe(first.runtime, optimized, f"{word} {rule}")
