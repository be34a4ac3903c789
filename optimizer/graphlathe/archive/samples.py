"""Read inputs that `torch.save` wrote: tensors, scalars and plain containers.

An object, such as a tokenizer's output or a cache, is read as a dict. Its class is never imported.
"""

import io
import pickle
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from graphlathe.archive import grammar
from graphlathe.archive.container import ZIP_ERRORS, ZIP_MAGIC
from graphlathe.errors import InvalidOptions, InvalidProgram
from graphlathe.limits import Limits
from graphlathe.support.aliases import Call, StrPath

_MAX_VALUES, _MAX_CLASSES = 1_000_000, 64
# Torch has one list of allowed classes for the process.
_ONE_AT_A_TIME = threading.Lock()


def read_samples(data: bytearray, limits: Limits, location: Any) -> Call:
    """The sample inputs inside an archive."""
    try:
        samples = _load(io.BytesIO(data), limits, location)
        if not _is_call(samples):
            raise ValueError("they are not (args, kwargs)")
    except ValueError as error:
        raise InvalidProgram(
            f"The program's sample inputs cannot be loaded: {error}. Export with tensors in "
            "tuples, lists and dicts, or set `program.example_inputs = None` before saving."
        ) from error
    return tuple(samples[0]), dict(samples[1])


def load_inputs(path: StrPath, limits: Limits | None = None) -> list[Call]:
    """Users' verification inputs, on the CPU.

    The file holds a tensor, a tuple of arguments, a dict of keyword arguments or
    `(args, kwargs)`, or a list of those.
    """
    try:
        with Path(path).open("rb") as file:
            saved = _load(file, limits or Limits(), "cpu")
        if isinstance(saved, list) and not saved:
            raise ValueError("the list is empty")
        return [_as_call(item) for item in (saved if isinstance(saved, list) else [saved])]
    except (OSError, ValueError) as error:
        raise InvalidOptions(
            f"Cannot read the inputs file: {getattr(error, 'strerror', error)}. "
            'Save inputs with torch.save([(args, kwargs), ...], "inputs.pt").'
        ) from error


def _is_call(value: Any) -> bool:
    match value:
        case (tuple() | list(), dict()):
            return True
    return False


def _as_call(value: Any) -> Call:
    if isinstance(value, torch.Tensor):
        return (value,), {}
    if isinstance(value, dict):
        return (), dict(value)
    if _is_call(value):
        return tuple(value[0]), dict(value[1])
    if isinstance(value, tuple | list):
        return tuple(value), {}
    raise ValueError(f"it holds a bare {type(value).__name__}")


def _load(file: IO[bytes], limits: Limits, location: Any) -> Any:
    """Raises `ValueError` with the reason."""
    if file.read(4) != ZIP_MAGIC:
        raise ValueError("the data was not written by torch.save")
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except ZIP_ERRORS as error:
        raise ValueError("the data is truncated or damaged") from error
    limits.check("expanded_bytes", sum(entry.file_size for entry in entries))
    if any(entry.filename.endswith("constants.pkl") for entry in entries):
        raise ValueError("the data is a TorchScript file")
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            file.seek(0)
            inert = [(type(name, (_Inert,), {}), name) for name in names[:_MAX_CLASSES]]
            with _ONE_AT_A_TIME, torch.serialization.safe_globals([*inert]):
                value = torch.load(file, map_location=location, weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S{1,200})", str(error))
        what = f"a {named[1]}" if named else "an object"
        raise ValueError(f"the data holds {what}, which only unsafe unpickling reads") from error
    except MemoryError:
        raise
    except Exception as error:  # torch raises many kinds for damaged bytes
        raise ValueError(f"the data is damaged ({str(error)[:200]})") from error
    _check_plain(value, limits)
    return _without_objects(value)


class _Inert:
    """What a pickle gets for any class or function that it names. It only keeps its attributes."""

    def __init__(self, *given: Any) -> None:
        raise pickle.UnpicklingError(f"GLOBAL {type(self).__name__}")

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _fields(found: Any) -> dict[str, Any]:
    """An object as the dict that stands for it among a program's inputs."""
    name = type(found).__name__
    match name.rpartition(".")[2], getattr(found, "state", None):
        case "BatchEncoding" | "BatchFeature", {"data": dict(data)}:
            return data
        case "DynamicCache", {"layers": list(layers)}:
            states = (getattr(layer, "state", None) for layer in layers)
            layers = [state for state in states if isinstance(state, dict)]
            return {
                key: [layer[own] for layer in layers if layer.get(own) is not None]
                for key, own in (("key_cache", "keys"), ("value_cache", "values"))
            }
        case _, dict(state):
            return state
    raise ValueError(f"the data holds a {name[:200]}, which only unsafe unpickling reads")


def _without_objects(value: Any) -> Any:
    value = _fields(value) if isinstance(value, _Inert) else value
    if isinstance(value, dict):
        return type(value)((key, _without_objects(item)) for key, item in value.items())
    return type(value)(map(_without_objects, value)) if type(value) in (tuple, list) else value


def _check_plain(root: Any, limits: Limits) -> None:
    pending: list[tuple[Any, int]] = [(root, 0)]
    # A pickle can name one list many times, so its size does not bound the walk.
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        limits.check("nesting", depth)
        if isinstance(value, _Inert):
            pending.append((_fields(value), depth))
            continue
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter, OrderedDict):
            vars(value).clear()  # a pickle can set attributes, and so hide methods
        if kind in (torch.Tensor, torch.nn.Parameter):
            if value.layout != torch.strided or value.is_meta or value.is_nested:
                raise ValueError("the data holds a sparse, nested or meta tensor")
            limits.check("tensor_bytes", value.numel() * value.element_size())
        elif kind in (dict, OrderedDict):
            pending += [(item, depth + 1) for pair in value.items() for item in pair]
            if any(type(key) not in (str, int, bool) for key in value):
                raise ValueError("the data has keys that are not strings or integers")
        elif kind in (tuple, list, torch.Size):
            pending += [(item, depth + 1) for item in value]
        elif kind is str:
            grammar.plain(value)
        elif kind not in (int, float, bool, type(None)):
            raise ValueError(f"the data holds a {kind.__name__}")
    raise ValueError(f"the data holds more than {_MAX_VALUES:,} values")
