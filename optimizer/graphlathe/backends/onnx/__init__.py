"""What the ONNX runtimes share: the conversion, and calls through NumPy."""

import os

# Both report usage by default, OpenVINO as soon as it is imported. The exporter may import either.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
