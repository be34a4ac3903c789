"""The families that operators fall into, by their names."""

import re
from enum import Enum
from functools import cache


class Family(Enum):
    """Each value matches the names of its operators, without namespace or outer underscores."""

    CONVOLUTION = r".*convolution.*|conv(_transpose)?\dd"
    PRODUCT = "linear(_pointwise)?|matmul|(add)?mm|b(addb)?mm"
    ATTENTION = ".*attention.*"
    POOL = ".*pool.*"
    RESIZE = "upsample.*"
    # These count channels on axis 1, and the others normalize trailing axes.
    CHANNEL_NORM = ".*(batch|group|instance)_norm.*"
    ROW_NORM = ".*(layer|rms)_norm"
    SOFTMAX = "(log_|safe_)?softmax"
    REDUCTION = (
        "(nan)?(sum|mean)|prod|amax|amin|any|all|(var|std)(_mean)?|logsumexp|linalg_vector_norm"
    )
    VIEW = (
        "(unsafe_)?view|reshape|permute|transpose|t|(un)?squeeze|expand|slice|select|alias|unfold"
        "|split(_with_sizes)?|unbind|diagonal"
    )
    PIXELS = "pixel_(un)?shuffle|grid_sampler.*"
    # Those that torch does not tag as pointwise, though they are.
    POINTWISE = (
        "to(_copy)?|where|masked_fill|floor_divide|rsub|and|x?or|gelu|silu|mish|[sc]?elu|relu6"
        "|leaky_relu|softplus|hard(tanh|swish|sigmoid)|log_sigmoid|prelu_kernel|threshold|square"
    )


SPATIAL = {Family.CONVOLUTION, Family.POOL, Family.RESIZE}
NORMS = {Family.CHANNEL_NORM, Family.ROW_NORM, Family.SOFTMAX}
LAYER_FAMILIES = {Family.CONVOLUTION, Family.PRODUCT, Family.ATTENTION}


@cache
def family_of(name: str) -> Family | None:
    short = name.rpartition(".")[2].strip("_")
    return next((family for family in Family if re.fullmatch(family.value, short)), None)
