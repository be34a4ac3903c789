"""AOTInductor, ONNX Runtime and OpenVINO on the uploaded program, through their own APIs.

What they compile is kept beside the export, since it does not depend on Graphlathe.
"""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

os.environ["NNCF_CI"] = os.environ["ORT_DISABLE_TELEMETRY"] = os.environ[
    "OPENVINO_TELEMETRY_OPTOUT"
] = "1"

import torch
from torch.export import ExportedProgram

from graphlathe.archive.reader import read
from graphlathe.backends.aoti.build import Aoti
from graphlathe.bundles.flatten import flatten
from graphlathe.ir.functional import functionalize
from graphlathe.ir.program import Program
from graphlathe.support.hardware import cpu_name
from graphlathe.support.wording import root_cause

DTYPES = {"original": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Takes a call's flat tensors, and gives the call with nothing left to convert.
Rival = Callable[[list[torch.Tensor]], Callable[[], Any]]


class Autocast(torch.nn.Module):
    """The usual way to give AOTInductor a program at a lower precision."""

    def __init__(self, module: torch.fx.GraphModule, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        # Export asserts each cast's source type, which autocast changes.
        asserts = torch.ops.aten._assert_tensor_metadata.default
        for node in module.graph.find_nodes(op="call_function", target=asserts):
            module.graph.erase_node(node)
        module.recompile()
        self.inner, self.autocast = module, partial(torch.autocast, device, dtype)

    def forward(self, *inputs: torch.Tensor) -> Any:
        with self.autocast():
            return self.inner(*inputs)


def flat_program(source: Path) -> ExportedProgram:
    return flatten(read(source).program).program


def _package(source: Path, path: Path, precision: str, autotune: bool) -> None:
    program = flat_program(source)
    with torch.no_grad():
        if precision != "original":
            module = Autocast(program.module(), "cpu", DTYPES[precision])
            program = torch.export.export(module, program.example_inputs[0])
        configs = {"freezing": True, "max_autotune": autotune}
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs=configs
        )


def to_onnx(source: Path, path: Path) -> None:
    logging.disable(logging.WARNING)
    exported = torch.onnx.export(flat_program(source), dynamo=True, verbose=False)
    exported.save(path, external_data=True)


def built(source: Path, name: str, build: Callable[..., None], *settings: Any) -> Path | None:
    """Built in another process, so that a crash costs only this rival."""
    machine = f"{cpu_name()} {torch.__version__} {os.environ.get('ATEN_CPU_CAPABILITY', '')}"
    path = source.parent / "rivals" / "".join(filter(str.isalnum, machine)) / source.stem / name
    failure = path.with_suffix(".failed")
    if not path.exists() and not failure.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                fresh.submit(build, source, path, *settings).result()
        except Exception as error:
            failure.write_text(root_cause(error))
    if failure.exists():
        print(f"<!-- {source.stem}, {name}: {failure.read_text()[:200]} -->")
    return None if failure.exists() else path


def on_aoti(package: Path) -> Rival:
    loader = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", False, 1, -1)
    return lambda inputs: partial(loader.run, inputs)


def on_onnxruntime(model: Path) -> Rival:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: partial(
        session.run, None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    )


def on_openvino(model: Any, precision: str = "original") -> Rival:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": {"original": "f32", "fp16": "f16"}.get(precision, precision),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

    def call(arrays: list[Any]) -> Any:
        return request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return lambda inputs: partial(call, [x.numpy() for x in inputs])


def rivals(
    source: Path, precision: str = "original", tunes: bool = True
) -> Iterator[tuple[str, Rival]]:
    """Each peer by its short name, once for each of its settings that could be the best."""
    # On a CPU, only matrix products are autotuned, so it is tried where they are most work.
    graph = Program.open(functionalize(read(source).program), {}).graph if tunes else None
    for autotune in (False, True)[: 1 + bool(graph and any(Aoti().variants(graph, "cpu", False)))]:
        name = f"{precision}{'-autotuned' * autotune}.pt2"
        if package := built(source, name, _package, precision, autotune):
            yield "AOTI", on_aoti(package)
    if model := built(source, "model.onnx", to_onnx):
        for name, start in (
            ("ORT", on_onnxruntime),
            ("OV", partial(on_openvino, precision=precision)),
        ):
            try:
                yield name, start(model)
            except Exception as error:
                print(f"<!-- {source.stem}, {name}: {root_cause(error)[:200]} -->")
