"""Spellings that keep OpenVINO on its fast kernels. ONNX Runtime is slower with them."""

from graphlathe.passes.openvino import attention, layouts
from graphlathe.rewrite import applying

for_openvino = applying(layouts.RULES, attention.RULES)
