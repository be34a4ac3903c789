"""A bundle: a folder of standard files, and a manifest that says how to run them. No torch here."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from graphlathe import __version__
from graphlathe.errors import InvalidProgram, Unsupported
from graphlathe.support.files import MANIFEST, sha256_of
from graphlathe.support.wording import mistakes

VERSION = 2
# A back end's own settings.
Details = Mapping[str, Any]


class _Part(BaseModel):
    # Programs take and return infinite floats, which plain JSON would turn into null.
    model_config = ConfigDict(ser_json_inf_nan="constants")


class File(_Part):
    bytes: int
    sha256: str


class Needs(_Part):
    """What a machine must have. An empty field asks for nothing."""

    device: Literal["cpu", "cuda"] = "cpu"
    packages: list[str] = Field(default=[], description="Python modules that must be installed.")
    torch: str | None = Field(
        default=None, description="The release that native code was built against."
    )
    platform: str | None = Field(default=None, description="Operating system and architecture.")
    cpu_features: list[str] = []
    gpu_capability: str | None = None

    def lines(self) -> list[str]:
        """The same in words, for the report."""
        wanted = [
            self.torch and f"torch {self.torch}",
            *self.packages,
            self.platform,
            self.cpu_features and f"a CPU with {', '.join(self.cpu_features)}",
            self.device == "cuda" and "a CUDA device",
            self.gpu_capability and f"compute capability {self.gpu_capability}",
        ]
        return [line for line in wanted if isinstance(line, str)]


class Input(_Part):
    """One leaf of the original's arguments. The files take all but the constants, in order."""

    name: str
    kind: Literal["tensor", "number", "constant"]
    dtype: str | None = None
    device: str | None = None
    shape: list[int | str] = Field(
        default=[], description="Dynamic sizes are expressions of `symbols`."
    )
    order: list[int] = Field(
        default=[], description="The axes, from the largest stride to the smallest."
    )
    value: Any = Field(default=None, description="A constant's value, or a number's expression.")
    refuses_nan: bool = Field(
        default=False, description="The runtime would treat a NaN in it unlike the original."
    )
    refuses_minus_infinity: bool = False
    indices: tuple[int, int] | None = Field(
        default=None, description="The least and greatest values that the original can look up."
    )


class Symbol(_Part):
    """A dynamic size: (`inputs[input]`, or its size on `axis`, minus `offset`) / `scale`."""

    input: int
    axis: int | None
    scale: int = 1
    offset: int = 0
    min: int | None = None
    max: int | None = None


class Value(_Part):
    """Where a value comes from: a leaf of the inputs, a buffer, or a result of the files.

    A `number` is a result read as a Python number, and `torch` names a dtype or the like.
    """

    source: Literal["input", "state", "result", "number", "constant", "torch"]
    index: int = 0
    value: Any = None


class View(_Part):
    """An ATen view operator, applied to the value so far."""

    operator: str
    args: list[Value | list[Value]] = []
    kwargs: dict[str, Value] = {}
    item: int | None = Field(
        default=None, description="Which one, if the operator gives several views."
    )


class Output(Value):
    """One leaf of what the original returns."""

    views: list[View] = []


class Result(_Part):
    """One tensor that the files return."""

    name: str
    dtype: str
    device: str
    shape: list[int | str]
    order: list[int] = Field(description="The original's axes, from the largest stride down.")
    strides: list[int] | None = Field(description="The original's strides, if they are static.")
    writes: Value | None = Field(default=None, description="The input or buffer to copy it into.")


class Signature(_Part):
    """How the original's arguments and outputs map to the flat tensors of the files."""

    inputs: list[Input]
    state: list[str] = Field(
        default=[], description="Written buffers, in state.pt; passed after inputs."
    )
    results: list[Result]
    outputs: list[Output]
    checks: list[str] = Field(
        default=[], description="If any, the files also return a flag for each: set, it has failed."
    )
    symbols: dict[str, Symbol] = {}
    guards: list[str] = Field(
        default=[], description="Further conditions, in Python, on `L['inputs']`."
    )
    argument_names: list[str] = []
    input_tree: str = Field(description="A serialized torch pytree of (args, kwargs).")
    output_tree: str
    named_tuples: dict[str, list[str]] = Field(
        default={}, description="Their fields, by type name."
    )

    def place_of(self, written: Value) -> int:
        """Where an input or a buffer stands among what the files take."""
        buffers = written.index if written.source == "state" else 0
        before = self.inputs if written.source == "state" else self.inputs[: written.index]
        return sum(each.kind != "constant" for each in before) + buffers

    def writes(self) -> list[tuple[int, int]]:
        """Each result that replaces something that the files take, and its place."""
        return [(at, self.place_of(x.writes)) for at, x in enumerate(self.results) if x.writes]


class Manifest(_Part):
    version: int = VERSION
    graphlathe: str = __version__
    format: str
    files: dict[str, File] = Field(default={}, description="Filled in by `write_manifest`.")
    needs: Needs = Needs()
    usage: str = Field(description="How to run the files without Graphlathe.")
    signature: Signature
    details: dict[str, Any] = Field(default={}, description="The format's own settings.")


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Record every file in `folder`, and write the manifest beside them."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {
        path.relative_to(folder).as_posix(): _describe(path)
        for path in paths
        if path != folder / MANIFEST
    }
    complete = manifest.model_copy(update={"files": files})
    (folder / MANIFEST).write_text(complete.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return complete


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a bundle whose files are all there and unchanged."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise InvalidProgram(f"{folder} is not a bundle: it has no {MANIFEST}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidProgram(f"{folder / MANIFEST} is not valid JSON: {error}") from None
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise Unsupported(
            f"{folder} is a version {version} bundle, and this Graphlathe reads up to version "
            f"{VERSION}. Upgrade Graphlathe."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = mistakes(error).partition("\n")[0]
        raise InvalidProgram(
            f"{folder / MANIFEST} is not a Graphlathe manifest ({first})"
        ) from None
    for name, recorded in manifest.files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidProgram(f"the manifest names a file outside the bundle: {name}")
        if not (folder / name).is_file():
            raise InvalidProgram(f"{name} is missing from the bundle {folder}")
        if _describe(folder / name) != recorded:
            raise InvalidProgram(f"{name} in {folder} is damaged: its checksum does not match")
    return manifest


def _describe(path: Path) -> File:
    return File(bytes=path.stat().st_size, sha256=sha256_of(path))
