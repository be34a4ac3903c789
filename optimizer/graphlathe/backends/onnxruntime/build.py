"""The back end."""

from graphlathe.backends.onnx.arrays import MODEL
from graphlathe.backends.onnx.convert import OnnxBackend
from graphlathe.backends.onnxruntime.load import providers, start
from graphlathe.bundles.manifest import Details


class OnnxRuntime(OnnxBackend):
    start = staticmethod(start)

    def usage(self, details: Details) -> str:
        return (
            "import onnxruntime\n"
            f"session = onnxruntime.InferenceSession({MODEL!r}, providers={providers(details)})\n"
            "names = [given.name for given in session.get_inputs()]\n"
            "results = session.run(None, dict(zip(names, inputs)))  # a list of NumPy arrays\n"
        )
