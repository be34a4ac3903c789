"""Runs the regions that tuning compares on OpenVINO."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphlathe.backends.onnx.convert import write_onnx
from graphlathe.backends.openvino.load import start
from graphlathe.ir.graph import Graph
from graphlathe.timing.tuning import Bench, runnable


class _ChannelsLast(nn.Module):
    """Within a model OpenVINO keeps images channels-last, so a region takes and gives them so."""

    def __init__(self, region: nn.Module) -> None:
        super().__init__()
        self.region = region

    def forward(self, *inputs: Any) -> list[Tensor]:
        results = self.region(*(_moved(x, -1, 1) for x in inputs))
        return [_moved(result, 1, -1) for result in results]


class _Sum(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return rows.sum(1)


class OnOpenVINO(Bench):
    def __init__(self, crowd: Tensor) -> None:
        super().__init__(crowd)
        self._read_crowd: Callable[[], object] | None = None

    def prepare(self, region: Graph) -> partial[Any]:
        module, inputs = runnable(region)
        return _compiled(_ChannelsLast(module), [_moved(x, 1, -1) for x in inputs])

    def disturb(self, call: partial[Any]) -> None:
        # On OpenVINO's own threads, since torch's would go on spinning beside them.
        self._read_crowd = self._read_crowd or _compiled(_Sum(), [self.crowd])
        self._read_crowd()


def _moved(x: Any, source: int, destination: int) -> Any:
    return x.movedim(source, destination) if isinstance(x, Tensor) and x.dim() > 2 else x


def _compiled(module: nn.Module, inputs: list[Any]) -> partial[Any]:
    inputs = [x.contiguous() if isinstance(x, Tensor) else x for x in inputs]
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(torch.export.export(module, tuple(inputs)), Path(folder))
        call = start(Path(folder), {})
    return partial(call, [x for x in inputs if isinstance(x, Tensor)])
