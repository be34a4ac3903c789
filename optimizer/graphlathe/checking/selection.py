"""Chooses the calls that every result of a job is checked on."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from graphlathe.checking import awkward
from graphlathe.checking.inputs import Inputs, Sizes
from graphlathe.checking.verify import Checker
from graphlathe.errors import InvalidOptions, InvalidProgram, VerificationFailed
from graphlathe.ir.calls import flatten_call
from graphlathe.ir.nodes import all_nodes, is_foreign, is_random, value
from graphlathe.options import Options, Workload
from graphlathe.support.aliases import Call

log = logging.getLogger("graphlathe")
_OTHER_SIZES = 3


class Load(NamedTuple):
    """A call that results are timed on. With no `share` of the mix, they only must not lose."""

    call: Call
    share: float


def asked_sizes(maker: Inputs, options: Options) -> list[tuple[Sizes, float]]:
    """Each with its share of the calls. The first has the most elements, and is tuned for."""
    asked = options.workloads or [Workload(shapes=options.shapes)]
    total = sum(each.weight for each in asked)
    shares = [(maker.sizes_for(each.shapes), each.weight / total) for each in asked]
    return sorted(shares, key=lambda pair: -pair[1] * maker.elements(pair[0]))


def add_cases(
    checker: Checker,
    maker: Inputs,
    mix: Sequence[tuple[Sizes, float]],
    given: Sequence[Call],
    options: Options,
) -> list[Load]:
    """The workloads first, then the user's inputs, other values, other sizes and awkward values."""
    sizes, loads = mix[0][0], [Load(maker.make(each, 0), share) for each, share in mix]
    own = given[1:] if given and maker.sizes_of(given[0]) == sizes else given
    for call in [*(x.call for x in loads), *(maker.altered(each, lambda _, x: x) for each in own)]:
        try:
            checker.add(call)
        except Exception as error:
            if given or options.shapes or options.workloads:
                raise InvalidOptions(f"the program refuses these inputs: {error}") from error
            raise InvalidProgram(
                f"the program does not run on its sample inputs, or on made-up ones if it has "
                f"none; supply inputs that it accepts. It says: {error}"
            ) from error

    def accepts(call: Call, is_awkward: bool = False) -> bool:
        try:
            checker.add(call, is_awkward)
        except Exception as error:
            log.debug("the upload refuses a made-up input: %s", error)
            return False
        return True

    for variety in (1, 2):
        accepts(maker.make(sizes, variety))
    spans = not (options.shapes or options.workloads or options.target == "edge")
    ends = maker.far_sizes(sizes) if spans else []
    for end in ends:
        loads += [Load(call, 0)] if accepts(call := maker.make(end, 0)) else []
    others = (s for s in maker.other_sizes(sizes) if s not in ends)
    taken = (s for s in others if any(accepts(maker.make(s, v)) for v in (1, 0)))
    list(islice(taken, _OTHER_SIZES))
    if not checker.proves_something():
        raise VerificationFailed(
            "an output of the upload is all NaN on every input tried, so no result can be "
            "checked against it; supply inputs on which it gives numbers"
        )
    first, fragile = checker.cases[0].call, _may_not_survive(checker)
    harsh = awkward.HARSH if options.precision == "original" and not fragile else []
    changes: list[Any] = [partial(awkward.floats, change) for change in (*awkward.MILD, *harsh)]
    for change in changes if fragile else [*changes, awkward.large_integers]:
        call = maker.altered(first, change)
        pairs = zip(*(flatten_call(checker.upload, each)[0] for each in (first, call)), strict=True)
        if any(isinstance(old, torch.Tensor) and not torch.equal(old, new) for old, new in pairs):
            accepts(call, is_awkward=True)
    return loads


def _may_not_survive(checker: Checker) -> bool:
    """Whether a huge value could become a size, a loop's length or a custom kernel's address."""
    for node in all_nodes(checker.functional.graph_module):
        name = getattr(node.target, "__name__", "")
        number = name.startswith(("item", "_local_scalar")) and isinstance(
            value(node), torch.SymInt
        )
        unknown = is_foreign(node) and name != "cond"
        if (
            number
            or unknown
            or is_random(node)
            or name.startswith(("repeat_interleave.T", "bincount"))
        ):
            return True
    return False
