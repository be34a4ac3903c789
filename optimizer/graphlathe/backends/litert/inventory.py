"""Counts in a .tflite file."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from graphlathe.report import Fallback, Inventory, Transpose

_DELEGATE = "DELEGATE"


def debug_name(module: str, node: str) -> str:
    return f"{module}#{node}"


def inventory(path: Path) -> Inventory:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    tensors = {each["index"]: each for each in interpreter.get_tensor_details()}
    # After the file's own operators come the delegates that have taken their place.
    operators = interpreter._get_ops_details()
    makers = {made: each for each in operators for made in each["outputs"]}
    pending = [each["index"] for each in interpreter.get_output_details()]
    running: dict[int, Any] = {}
    for tensor in pending:
        if (maker := makers.get(tensor)) and maker["index"] not in running:
            running[maker["index"]] = maker
            pending += [*maker["inputs"]]
    readers = {read: each for each in reversed(operators) for read in each["inputs"]}

    def origin(operator: Any) -> tuple[str, str]:
        """What the converter adds has no name of ours, and is a neighbour's."""
        made, read = operator["outputs"][0], operator["inputs"][0]
        near = [made, *(readers[made]["outputs"] if made in readers else ()), read]
        for index in [*near, *(makers[read]["inputs"] if read in makers else ())]:
            if found := re.findall(r"([^;/#]*)#(\w+);", tensors.get(index, {}).get("name", "")):
                return found[-1]
        return "", ""

    transposes, outside = [], []
    for operator in operators:
        name, made = operator["op_name"], tensors.get(operator["outputs"][0])
        if name == _DELEGATE or made is None:
            continue
        module, node = origin(operator)
        if name == "TRANSPOSE":
            size = math.prod(map(int, made["shape"])) * np.dtype(made["dtype"]).itemsize
            transposes.append(Transpose(node=node, bytes=size, forced_by="", module=module))
        if operator["index"] in running:
            reason = "XNNPACK does not take it"
            outside.append(
                Fallback(node=node, operator=name, module=module, reason=reason, flops=0)
            )
    return Inventory(
        size_bytes=path.stat().st_size,
        delegates=sum(each["op_name"] == _DELEGATE for each in running.values()),
        transposes=transposes,
        outside=outside,
    )
