"""Our int8 against NNCF on OpenVINO and ONNX Runtime's quantizer, on pretrained models.

    python -m benchmarks.int8 [--peers-only] [NAME ...]

All get the same 64 calibration inputs, and errors are measured on 32 others. Each peer is tried
with several settings. Our budget is the least error among them all, and our speed is compared with
the fastest among them all.
"""

import argparse
import logging
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import graphlathe
from benchmarks import rivals
from benchmarks.common import print_columns, print_header, print_row
from benchmarks.pretrained import MODELS, with_inputs
from graphlathe.archive.reader import read
from graphlathe.quantizing.accuracy import accuracy
from graphlathe.timing.turns import take_turns

CALIBRATING, TESTING = 64, 32


def _nncf(_: Path, path: Path, model: Path, inputs: list, attends: bool, careful: bool) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    more = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    quantized = nncf.quantize(
        openvino.Core().read_model(model),
        nncf.Dataset(inputs),
        subset_size=len(inputs),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
        preset=nncf.QuantizationPreset.MIXED if careful else None,
        advanced_parameters=more if careful else None,
    )
    openvino.save_model(quantized, path, compress_to_fp16=False)


def _ort(_: Path, path: Path, model: Path, inputs: list, attends: bool, careful: bool) -> None:
    """As its documentation advises: dynamic for transformers, and static for the others."""
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    loaded, settings = onnx.load(model), {"per_channel": True, "reduce_range": careful}
    del loaded.graph.value_info[:]
    if attends:
        types = ["MatMul", "Gemm"]
        return quantization.quantize_dynamic(loaded, path, types, **settings)
    feeds = ({loaded.graph.input[0].name: x} for x in inputs)
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    unsigned = quantization.QuantType.QUInt8
    return quantization.quantize_static(loaded, path, reader, activation_type=unsigned, **settings)


def peers(
    name: str, source: Path, inputs: list[torch.Tensor]
) -> Iterator[tuple[str, rivals.Rival]]:
    """The careful settings keep sums from saturating on CPUs without VNNI."""
    model = rivals.built(source, "model.onnx", rivals.to_onnx)
    given = model, [x.numpy() for x in inputs], "resnet" not in name
    for careful in (False, True):
        if path := rivals.built(source, f"nncf-{careful}.xml", _nncf, *given, careful):
            yield "NNCF", rivals.on_openvino(path)
        if path := rivals.built(source, f"ort-{careful}.onnx", _ort, *given, careful):
            yield "ORT", rivals.on_onnxruntime(path)


def _as_rival(run, inputs: list[torch.Tensor]):
    return lambda: [run(*inputs)]


def compare(name: str, peers_only: bool) -> list[float]:
    source, inputs = with_inputs(name, CALIBRATING + TESTING)
    typical, others = inputs[:CALIBRATING], inputs[CALIBRATING:]
    field = list(peers(name, source, typical))
    if peers_only:
        return []
    upload = read(source).program.module()
    expected = [[upload(x)] for x in others]

    def error(rival: rivals.Rival) -> float:
        actual = [[torch.as_tensor(rival([x])()[0]).clone()] for x in others]
        return accuracy(expected, actual).error

    errors = [error(rival) for _, rival in field]
    shares = []
    for budget in (min(errors), None):
        calls = [((x,), {}) for x in typical]
        settings = {"format": "native", "precision": "int8", "tolerance": budget}
        result = graphlathe.optimize(source, calibration=calls, **settings)
        run, found = result.module(), result.report.quantization
        field.append(("ours", partial(_as_rival, run)))
        errors.append(error(field[-1][1]))
        layers = [layer.quantized for layer in found.layers] if found else []
        gain = f"{found.over_float32:.2f}" if found else "float32"
        shares.append(f"{sum(layers)}/{len(layers)}, {gain}, {result.report.seconds:.0f} s")
    samples = take_turns([rival(others[:1]) for _, rival in field], "cpu", 4, least=9)
    times = [statistics.median(own) for own in samples]
    ratios = [min(times[:-2]) / own for own in times[-2:]]

    def best(peer: str) -> str:
        own = [at for at, (each, _) in enumerate(field) if each == peer]
        return own and f"{min(times[at] for at in own):.1f}, {min(errors[at] for at in own):.3f}"

    ours = [
        cell
        for at in (-2, -1)
        for cell in (f"{times[at]:.1f}, {errors[at]:.3f}", f"**{ratios[at]:.2f}**", shares[at])
    ]
    print_row([name.partition("/")[2], best("NNCF"), best("ORT"), *ours])
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the models' names")
    parser.add_argument("--peers-only", action="store_true", help="only build the peers' files")
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    print_header()
    ours = ["Over the faster peer", "Layers in int8, over our float32, job"]
    print_columns(
        ["Model", "NNCF ms, error", "ORT", "Ours at their error", *ours, "At the default", *ours]
    )
    names = [name for name in MODELS if any(part in name for part in given.names)]
    found = [compare(name, given.peers_only) for name in names]
    if not given.peers_only:
        first, second = (
            f"**{statistics.geometric_mean(x):.2f}**" for x in zip(*found, strict=True)
        )
        print_row(["Geometric mean", "", "", "", first, "", "", second, ""])


if __name__ == "__main__":
    main()
