"""Picks the kernel that runs each layer in eager PyTorch on this CPU."""

from graphlathe.passes.kernels import layers
from graphlathe.rewrite import applying

select_kernels = applying(layers.RULES)
