"""The default format: one file for stock PyTorch."""

import re

import torch

from graphlathe.errors import VerificationFailed
from graphlathe.job import Delivery, Job, Optimized
from graphlathe.nodes import all_nodes
from graphlathe.optimized import optimize_graph, unchanged
from graphlathe.torch_private import OpOverload, pytree

_LIBRARIES = {
    "mkldnn": "a PyTorch build with oneDNN, on an x86-64 CPU",
    "torchvision": "`import torchvision` before loading",
    "quantized_decomposed": "`import torch.ao.quantization.fx._decomposed` before loading",
}


def build(job: Job) -> Delivery:
    options = job.options
    requested = bool(
        job.target == "edge"
        or options.enable
        or options.channels_last
        or options.shuffle_inputs
        or options.precision != "original"
    )
    try:
        delivery = _timed(job, optimize_graph(job))
    except VerificationFailed as failure:
        if requested:
            raise
        return _timed(job, unchanged(job, f"no rewritten form passed the check ({failure})"))
    if requested or not _slower(delivery):
        return delivery
    cautious = options.model_copy(update={"disable": [*options.disable, "layout", "kernels"]})
    delivery = _timed(job, optimize_graph(job, options=cautious, timed=False))
    delivery.notes.append("Layout and kernel choices were left out: with them it ran slower.")
    return (
        _timed(job, unchanged(job, "rewriting made it slower")) if _slower(delivery) else delivery
    )


def needs(job: Job, optimized: Optimized) -> list[str]:
    """What stock PyTorch needs in order to load and run the program."""
    program = optimized.program
    targets = {node.target for node in all_nodes(program.graph_module)}
    spaces = {t.namespace for t in targets if isinstance(t, OpOverload)} - {"aten", "prims"}
    found = [f"torch {'.'.join(torch.__version__.split('.')[:2])} or later"]
    found += ["a CUDA device"] if job.device == "cuda" else []
    found += [_LIBRARIES.get(name, f"the {name} operators, registered") for name in sorted(spaces)]
    classes = re.findall(
        r'"type": "([\w.]+)\.\w+"', pytree.treespec_dumps(program.call_spec.out_spec)
    )
    homes = sorted(set(classes) - {"builtins", "collections", "torch"})
    return found + [f"`import {name}` before loading" for name in homes]


def _timed(job: Job, optimized: Optimized) -> Delivery:
    job.progress("measure", 0.8)
    timing = job.time(optimized.module(), optimized.interface)
    return Delivery(
        "pt2", optimized.path, optimized, timing, optimized.verification, needs(job, optimized)
    )


def _slower(delivery: Delivery) -> bool:
    return delivery.timing is not None and delivery.timing.verdict == "slower"
