"""Marks the input values on which a compiled runtime would give a plausible, wrong answer."""

import math
from collections.abc import Callable

from torch.fx import Node

from graphlathe.bundles.flatten import Flat
from graphlathe.bundles.manifest import Signature
from graphlathe.checking.inputs import readers, user_inputs
from graphlathe.checking.verify import Checker
from graphlathe.ir.families import Family
from graphlathe.ir.lookups import Lookup, lookups
from graphlathe.ir.marks import Flag
from graphlathe.ir.nodes import family, is_tensor, operand, short_name, value

# An input whose values the bundle holds to their range before each call.
CHECKED = Flag("checked")


def with_refusals(
    checker: Checker, signature: Signature, agrees: Callable[[float, int], bool]
) -> Signature:
    """`agrees` tries a NaN or an infinity in a flat input. One that was checked is fine."""

    def mistreated(*numbers: float) -> set[int]:
        return {i for n in numbers for i in checker.unchecked_with(n) if not agrees(n, i)}

    supplied = set(checker.unchecked_with(math.nan)) ^ set(checker.unchecked_with(math.inf))
    above, below = mistreated(math.nan, math.inf) - supplied, mistreated(-math.inf)
    nodes = user_inputs(checker.functional)
    inputs = [
        described.model_copy(
            update={
                "refuses_nan": index in above,
                "refuses_minus_infinity": index in below and not _is_mask(node),
            }
        )
        for index, (described, node) in enumerate(zip(signature.inputs, nodes, strict=True))
    ]
    return signature.model_copy(update={"inputs": inputs})


def _is_mask(node: Node) -> bool:
    """Whether it is only added, or given to attention, where minus infinity hides a score."""
    ends = (reader for _, reader in readers(node) if family(reader) is not Family.VIEW)
    return all(
        short_name(end) in ("add", "scaled_dot_product_attention", "sym_size") for end in ends
    )


def index_range(node: Node) -> tuple[int, int] | None:
    """The least and greatest values in `node` that PyTorch looks up without an error.

    Past them, OpenVINO reads zeros, and all the runtimes count a negative id from the end.
    """
    ranges = [
        (-size if lookup.from_the_end else 0, size - 1)
        for indices, reader in readers(node, whole=True)
        for lookup in lookups(reader)
        if lookup.indices is indices
        and isinstance(size := lookup.length(value(lookup.table)), int)
        and not value(node).is_floating_point()
    ]
    return (max(low for low, _ in ranges), min(high for _, high in ranges)) if ranges else None


def is_checked_by_the_bundle(lookup: Lookup) -> bool:
    """Whether its indices are an input of integers as it came, which `index_range` covers."""
    source = lookup.indices
    while short_name(source) in ("view", "reshape", "unsqueeze", "squeeze", "expand"):
        source = operand(source)
    static = isinstance(lookup.length(value(lookup.table)), int)
    return static and source in CHECKED


def limit_indices(flat: Flat) -> None:
    """Have the bundle check the inputs that are looked up whole."""
    passed = [described for described in flat.signature.inputs if described.kind != "constant"]
    for described, node in zip(passed, user_inputs(flat.program), strict=False):
        if found := is_tensor(node) and index_range(node):
            described.indices = found
            CHECKED.add(node)
