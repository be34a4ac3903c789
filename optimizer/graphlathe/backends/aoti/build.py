"""Compiles with AOTInductor. Every use of Inductor's private API by a bundle is in this folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.export import ExportedProgram

from graphlathe.backends.aoti.load import MODEL, start
from graphlathe.backends.protocol import Backend, Variant
from graphlathe.bundles.machine import native_needs
from graphlathe.bundles.manifest import Details, Needs
from graphlathe.errors import Unsupported
from graphlathe.ir.cost import flops
from graphlathe.ir.families import Family
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import family
from graphlathe.support.float32 import float32_math


class Aoti(Backend):
    start = staticmethod(start)

    def prepare(self) -> None:
        """Probing the compiler takes seconds."""
        from torch._inductor import compile_fx, cpu_vec_isa  # noqa: F401

        cpu_vec_isa.pick_vec_isa()

    def convert(self, program: ExportedProgram, folder: Path, settings: Details) -> None:
        """`settings` may hold `freezing` and `autotune`."""
        self.prepare()
        if not all(isinstance(leaf, torch.Tensor) for leaf in program.example_inputs[0]):
            raise Unsupported("AOTInductor cannot take a dynamic number as an input")
        precision = settings.get("precision", "original")
        configs = {
            "freezing": settings.get("freezing", True),
            "max_autotune": settings.get("autotune", False),
            # Inductor otherwise draws other random numbers, and skips casts when it fuses.
            "fallback_random": True,
            "emulate_precision_casts": precision not in ("bf16", "fp16"),
        }
        on_gpu = any(leaf.is_cuda for leaf in program.example_inputs[0])
        splits = on_gpu and configs["max_autotune"] and precision == "original"
        with (
            torch.no_grad(),
            float32_math(*[precision == "tf32"] * 2),
            _three_pass_products() if splits else nullcontext(),
        ):
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(folder / MODEL), inductor_configs=configs
            )

    def ways_to_run(self, device: str, precision: str) -> list[Details]:
        return [{}, {"cuda_graph": True, "label": "CUDA graph"}] if device == "cuda" else [{}]

    def variants(self, graph: Graph, device: str, alone: bool) -> Iterator[Variant]:
        # On a CPU, Inductor tunes matrix products and leaves convolutions to oneDNN.
        signs = {node: -1 if family(node) is Family.CONVOLUTION else 1 for node in graph.nodes}
        if device == "cuda" or sum(sign * flops(graph, node) for node, sign in signs.items()) > 0:
            yield Variant("autotuned", {"autotune": True}, promising=device == "cuda")
        # It hardly ever wins, so it is not worth a compile while other runtimes are in the race.
        if alone:
            yield Variant("no freezing", {"freezing": False})

    def needs(self, details: Details, device: torch.device) -> Needs:
        return native_needs(device)

    def usage(self, details: Details) -> str:
        tf32 = details.get("precision") == "tf32"
        flags = (
            f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {tf32}\n"
        )
        return (
            "import os, torch._inductor\n"
            "os.environ['AOTI_RUNTIME_CHECK_INPUTS'] = '1'\n"
            f"{flags if details.get('device') == 'cuda' else ''}"
            f"model = torch._inductor.aoti_load_package({MODEL!r})\n"
            "results = model(*inputs)  # inputs: tensors, each dense in its `order`\n"
        )


@contextmanager
def _three_pass_products() -> Iterator[None]:
    """Triton then multiplies float32 on tensor cores, as three TF32 products of split operands.

    That is about as accurate as plain float32. Autotuning picks it only where it is faster.
    """
    from torch._inductor.utils import fresh_cache
    from triton import knobs

    # Inductor's caches do not know the setting, and would hand these kernels to other programs.
    with knobs.language.scope(), fresh_cache():
        if torch.cuda.get_device_capability() >= (8, 0):
            knobs.language.fp32_default = "tf32x3"
        yield
