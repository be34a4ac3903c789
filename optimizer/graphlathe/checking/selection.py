"""Chooses the calls that every result of a job is checked on."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from graphlathe.checking import awkward
from graphlathe.checking.inputs import Inputs, Sizes
from graphlathe.checking.verify import Checker
from graphlathe.errors import InvalidOptions, InvalidProgram, VerificationFailed
from graphlathe.ir.calls import flatten_call
from graphlathe.ir.nodes import all_nodes, is_foreign, is_random, value
from graphlathe.options import Options
from graphlathe.support.aliases import Call

log = logging.getLogger("graphlathe")
_OTHER_SIZES = 3


def add_cases(
    checker: Checker, maker: Inputs, sizes: Sizes, given: Sequence[Call], options: Options
) -> None:
    """The workload first, then the user's inputs, other values, other sizes and awkward values."""
    own = given[1:] if given and maker.sizes_of(given[0]) == sizes else given
    for call in [maker.make(sizes, 0), *(maker.altered(each, lambda _, x: x) for each in own)]:
        try:
            checker.add(call)
        except Exception as error:
            if given or options.shapes:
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
    others = (s for s in maker.other_sizes(sizes) if any(accepts(maker.make(s, v)) for v in (1, 0)))
    list(islice(others, _OTHER_SIZES))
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
