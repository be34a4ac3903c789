"""Linear algebra on constant weights: the same function with less arithmetic."""

from graphlathe.passes.algebra import (
    branches,
    cheaper_side,
    features,
    pads,
    parts,
    queries,
    scales,
    slices,
)
from graphlathe.rewriting.driver import applying

algebra = applying(
    scales.RULES,
    pads.RULES,
    branches.RULES,
    cheaper_side.RULES,
    slices.RULES,
    parts.RULES,
    features.RULES,
    queries.RULES,
)
