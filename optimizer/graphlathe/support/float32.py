"""Whether torch may round float32 products and convolutions. The setting is the whole process's."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_KNOBS = (
    *(_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    *(_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
)


@contextmanager
def float32_math(products: bool, convolutions: bool) -> Iterator[None]:
    """Say which may round to TF32 on a GPU. Torch's default is that only convolutions may.

    Torch has older and newer switches for this, and refuses to read those that disagree.
    """
    newer = [knob.fp32_precision for knob in _KNOBS]
    _set_knobs("ieee", "tf32", "tf32", "ieee", "ieee", "ieee")
    older = torch.get_float32_matmul_precision(), _reads_cudnn()
    try:
        torch.set_float32_matmul_precision("high" if products else "highest")
        _BACKENDS.cudnn.allow_tf32 = convolutions
        _set_knobs(*("tf32" if on else "ieee" for on in (products, *[convolutions] * 2, 0, 0, 0)))
        yield
    finally:
        torch.set_float32_matmul_precision(older[0])
        _BACKENDS.cudnn.allow_tf32 = older[1]
        for knob, setting in zip(_KNOBS, newer, strict=True):
            knob.fp32_precision = "none"  # It may have followed a wider switch.
            if knob.fp32_precision != setting:
                knob.fp32_precision = setting


def _set_knobs(*settings: str) -> None:
    for knob, setting in zip(_KNOBS, settings, strict=True):
        knob.fp32_precision = setting


def _reads_cudnn() -> bool:
    try:
        return bool(_BACKENDS.cudnn.allow_tf32)
    except RuntimeError:  # It disagrees with the newer switches, which are on.
        return False


class _Shared:
    """Overlapping calls share a setting, and one that needs the other waits for them."""

    def __init__(self) -> None:
        self._changed, self._undo = threading.Condition(), ExitStack()
        self._calls, self._tf32 = 0, False

    @contextmanager
    def __call__(self, tf32: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls or self._tf32 == tf32)
            if not self._calls:
                self._undo.enter_context(float32_math(tf32, tf32))
            self._calls, self._tf32 = self._calls + 1, tf32
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                if not self._calls:
                    self._undo.close()
                    self._changed.notify_all()


shared_float32_math = _Shared()
