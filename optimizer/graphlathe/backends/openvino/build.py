"""The back end. Its spellings keep OpenVINO on its fast kernels, and would slow ONNX Runtime."""

from graphlathe.backends.onnx.arrays import MODEL
from graphlathe.backends.onnx.convert import OnnxBackend
from graphlathe.backends.openvino import layouts, plain_attention
from graphlathe.backends.openvino.bench import OnOpenVINO
from graphlathe.backends.openvino.load import hints, start
from graphlathe.bundles.manifest import Details
from graphlathe.catalog import rules
from graphlathe.options import Target
from graphlathe.rewriting.context import Pass, Traits
from graphlathe.rewriting.driver import applying

_SPELLINGS = Pass(
    rules.Openvino.step(),
    applying(layouts.RULES, plain_attention.RULES),
    after=rules.Convolutions.step(),
)


class OpenVino(OnnxBackend):
    start = staticmethod(start)

    def traits(self, target: Target) -> Traits:
        if target != "cpu":
            return super().traits(target)
        return Traits(
            (_SPELLINGS,),
            OnOpenVINO,
            lowers_precision=True,
            bare_norms=True,
            products_on_images=True,
        )

    def ways_to_run(self, device: str, precision: str) -> list[Details]:
        return [{}, {"precision": precision}] if precision in ("bf16", "fp16") else [{}]

    def usage(self, details: Details) -> str:
        return (
            "import openvino\n"
            f"model = openvino.Core().compile_model({MODEL!r}, 'CPU', {hints(details)})\n"
            "results = model(inputs).to_tuple()  # inputs: a list of NumPy arrays\n"
        )
