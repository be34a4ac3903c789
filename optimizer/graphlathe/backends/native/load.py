"""Links a bundle's object code into this process, and calls it. No torch unless it falls back."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from graphlathe.backends.native.code.machine import Library
from graphlathe.backends.native.contents import (
    CODE,
    CONTENTS,
    WEIGHTS,
    WHOLE,
    Contents,
    Function,
    exported,
)
from graphlathe.bundles.admission import REMEMBERED_SHAPES, size_of
from graphlathe.bundles.manifest import Details
from graphlathe.bundles.runners import ArrayCall, FlatCall, threads_of
from graphlathe.errors import InvalidProgram

_HUGE_PAGE = 2**21
_MODELS: "weakref.WeakSet[Model]" = weakref.WeakSet()


def start(folder: Path, details: Details) -> FlatCall:
    return opened(folder, details)[2]


def opened(folder: Path, details: Details) -> tuple[Contents, "Model", FlatCall]:
    try:
        contents = Contents.model_validate_json((folder / CONTENTS).read_bytes())
    except ValidationError as error:
        raise InvalidProgram(f"{CONTENTS} is damaged: {error}") from None
    library = Library((folder / CODE).read_bytes(), exported(contents.functions))
    weights = weights_memory((folder / WEIGHTS).stat().st_size)
    with (folder / WEIGHTS).open("rb") as file:
        file.readinto(weights.data)
    model = Model(library, weights, threads_of(details))
    calls = {function.name: NativeCall(model, function) for function in contents.functions}
    if contents.wiring is None:
        return contents, model, calls[WHOLE]
    from graphlathe.backends.split.load import Wired
    from graphlathe.bundles.wiring import Wiring

    in_order = {name: call.on_any_strides for name, call in calls.items()}
    return contents, model, Wired(folder, Wiring.model_validate(contents.wiring), in_order)


def weights_memory(size: int) -> np.ndarray:
    """On large pages, since weights are streamed through once in each call."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size > _HUGE_PAGE // 2:
        with suppress(OSError):  # A kernel may have none.
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :][:size]


class Model:
    """Code and weights. Each call at a time borrows a context: an arena, and a pool of threads."""

    def __init__(self, library: Library, weights: np.ndarray, threads: int) -> None:
        self.library, self._weights, self._threads = library, weights, threads
        self._create = library.function("model_create", c_void_p, c_void_p, c_int64)
        self._time_into = library.function("model_time_into", None, c_void_p, c_void_p)
        self.idle: list[int] = []
        destroy = library.function("model_destroy", None, c_void_p)
        weakref.finalize(self, _destroy_all, self.idle, destroy, library)
        _MODELS.add(self)

    def borrow(self) -> int:
        with suppress(IndexError):
            return self.idle.pop()
        if not (context := self._create(self._weights.ctypes.data, self._threads)):
            raise MemoryError
        return int(context)

    @contextmanager
    def timing(self, functions: Sequence[Function]) -> Iterator[np.ndarray]:
        """A call notes the nanosecond at which each kernel starts, and each function ends."""
        marks = np.zeros(sum(len(function.kernels) + 1 for function in functions), np.int64)
        self.idle.append(context := self.borrow())
        self._time_into(context, marks.ctypes.data)
        try:
            yield marks
        finally:
            self._time_into(context, None)


def _destroy_all(
    contexts: list[int], destroy: Callable[[int], None], keeps_the_code: Library
) -> None:
    while contexts:
        destroy(contexts.pop())


def _forget_threads() -> None:
    for model in _MODELS:
        model.idle.clear()


os.register_at_fork(after_in_child=_forget_threads)


class NativeCall(ArrayCall):
    fresh_results = True

    def __init__(self, model: Model, function: Function) -> None:
        self.model, self._function = model, function
        self._entry = model.library.function(function.name, c_int, c_void_p, c_void_p, c_void_p)
        self._tensors = [index for index, port in enumerate(function.inputs) if port]
        self._pointers = c_void_p * (len(self._tensors) + len(function.outputs))
        self._sources = [(s.input, s.axis, s.offset, s.scale) for s in function.sizes.values()]
        # By the sizes: those for the code, and the shape, strides and dtype of each output.
        self._for_tensors: dict[tuple[int, ...], Any] = {}
        self._for_arrays: dict[tuple[int, ...], Any] = {}
        self._empty: Any = None

    def __call__(self, inputs: list[Any]) -> list[Any]:
        key = self._sizes(inputs) if self._sources else ()
        sizes, forms = self._for_tensors.get(key) or self._plan_tensors(key)
        results = [
            self._empty(shape, strides, dtype=kind, device="cpu") for shape, strides, kind in forms
        ]
        addresses = [inputs[index].data_ptr() for index in self._tensors]
        self._run(self._pointers(*addresses, *[x.data_ptr() for x in results]), sizes)
        for output, given in self._function.in_place.items():
            results[output] = inputs[given]
        return results

    def on_arrays(self, inputs: list[Any]) -> list[np.ndarray]:
        key = self._sizes(inputs) if self._sources else ()
        sizes, forms = self._for_arrays.get(key) or self._plan_arrays(key)
        results = [np.ndarray(shape, kind, strides=strides) for shape, strides, kind in forms]
        arrays = [*(inputs[index] for index in self._tensors), *results]
        self._run(self._pointers(*[x.ctypes.data for x in arrays]), sizes)
        return results

    def on_any_strides(self, inputs: list[Any]) -> list[Any]:
        """For tensors that PyTorch has made."""
        from graphlathe.support.strides import arrange

        pairs = zip(inputs, self._function.inputs, strict=True)
        return self([arrange(x, port.order) if port else x for x, port in pairs])

    def _run(self, pointers: Any, sizes: Any) -> None:
        idle = self.model.idle
        try:
            context = idle.pop()
        except IndexError:
            context = self.model.borrow()
        failed = self._entry(context, pointers, sizes)
        idle.append(context)
        if failed:
            raise MemoryError("the model's arena cannot be allocated")

    def _sizes(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            [
                ((inputs[i] if axis is None else inputs[i].shape[axis]) - offset) // scale
                for i, axis, offset, scale in self._sources
            ]
        )

    def _plan_tensors(self, key: tuple[int, ...]) -> Any:
        import torch

        self._empty = torch.empty_strided
        return self._plan(self._for_tensors, key, lambda name: (getattr(torch, name), 1))

    def _plan_arrays(self, key: tuple[int, ...]) -> Any:
        return self._plan(
            self._for_arrays, key, lambda name: (np.dtype(name), np.dtype(name).itemsize)
        )

    def _plan(
        self, plans: dict[Any, Any], key: tuple[int, ...], kind_of: Callable[[str], tuple[Any, int]]
    ) -> Any:
        """`kind_of` gives a dtype, and the stride of one element."""
        symbols, forms = dict(zip(self._function.sizes, key, strict=True)), []
        for port in self._function.outputs:
            shape, (kind, unit) = (
                [int(size_of(size, symbols)) for size in port.shape],
                kind_of(port.dtype),
            )
            faster = [port.order[port.order.index(axis) + 1 :] for axis in range(len(shape))]
            forms.append(
                (
                    shape,
                    [math.prod((max(shape[a], 1) for a in axes), start=unit) for axes in faster],
                    kind,
                )
            )
        if len(plans) >= REMEMBERED_SHAPES:
            plans.clear()
        plan = plans[key] = (ctypes.c_int64 * len(key))(*key), forms
        return plan
