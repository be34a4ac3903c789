"""What a back end's `start` gives: a function of flat tensors. No torch here."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphlathe.bundles.manifest import Details
from graphlathe.errors import Unsupported

if TYPE_CHECKING:
    from torch import Tensor

# It leaves its inputs alone, unless it returns one as the result that would be copied into it.
FlatCall = Callable[[list[Any]], Sequence["Tensor"]]


class ArrayCall:
    """A `FlatCall` that also runs on NumPy arrays, without torch."""

    # Whether each result is sure to have memory of its own, and strides that the inputs' sizes fix.
    fresh_results = False

    def on_arrays(self, inputs: list[Any]) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def __call__(self, inputs: list[Any]) -> Sequence["Tensor"]:
        import torch

        def array(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if leaf.dtype == torch.bfloat16:
                raise Unsupported("this runtime is called through NumPy, without bfloat16")
            return leaf.numpy()

        return [torch.from_numpy(x) for x in self.on_arrays([array(leaf) for leaf in inputs])]


def threads_of(details: Details) -> int:
    """As many as were asked for, or as torch uses now, or else one for each core."""
    torch = sys.modules.get("torch")
    usual = torch.get_num_threads() if torch else len(os.sched_getaffinity(0))
    return int(details.get("threads") or usual)
