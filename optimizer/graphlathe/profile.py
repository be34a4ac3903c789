"""What an accelerator can run. Plain data, so that the API can check a profile without torch."""

import json
import re
import tomllib
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from graphlathe.archive.schema import DTYPES
from graphlathe.errors import InvalidOptions
from graphlathe.support.aliases import StrPath
from graphlathe.support.wording import cause, suggestion

Shipped = Literal["cuda", "onnxruntime", "example-npu", "fuser"]
_MAX_FILE_BYTES = 1 << 20
_DTYPE_NAMES = [name for name, _ in DTYPES.values()]
_DTYPE_ALIASES = {
    **dict.fromkeys(["float", "fp32"], "float32"),
    **dict.fromkeys(["half", "fp16"], "float16"),
    **dict.fromkeys(["double", "fp64"], "float64"),
    "bf16": "bfloat16",
    "long": "int64",
}


def _dtype(given: str) -> str:
    name = given.lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _DTYPE_NAMES:
        raise ValueError(f"{given!r} is not a dtype; {suggestion(name, _DTYPE_NAMES)}")
    return name


def _unquoted(given: Any) -> Any:
    """No operator takes "1" or "true" as text."""
    with suppress(AttributeError, ValueError, RecursionError):
        if isinstance(value := json.loads(given.lower()), bool | int | float):
            return value
    return given


Text = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Operators = Annotated[list[Text], Field(max_length=10_000)]
Dtypes = Annotated[list[Annotated[Text, AfterValidator(_dtype)]], Field(max_length=100)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Counts = Annotated[list[Count], Field(max_length=64)]


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key)[:200], cls.model_fields)
                raise ValueError(f"there is no setting {str(key)[:200]!r} here; {hint}")
        return given


class ArgumentLimit(_Table):
    """For a list, such as a stride, the limit holds for each item."""

    min: float | None = None
    max: float | None = None
    one_of: (
        Annotated[
            list[Annotated[bool | float | Text, BeforeValidator(_unquoted)]], Field(max_length=1000)
        ]
        | None
    ) = None
    max_shape: Counts | None = Field(default=None, description="A tensor's trailing axes.")
    constant: bool = Field(default=False, description="Must not depend on the inputs.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}); swap them")
        return self


class OperatorLimits(_Table):
    dtypes: Dtypes | None = Field(default=None, description="In place of the profile's.")
    ranks: Counts | None = Field(default=None, description="Of the first tensor argument.")
    arguments: Annotated[dict[Text, ArgumentLimit], Field(max_length=100)] = {}


class Profile(_Table):
    """An operator's name covers its overloads and its in-place form."""

    version: Literal[1] = 1
    name: Text
    runtime: Literal["torch", "cuda", "onnxruntime"] = Field(
        default="torch", description="What runs its partitions; `torch` is PyTorch on the CPU."
    )
    operators: Operators | None = Field(default=None, description="Default: all that it runs.")
    unsupported: Operators = []
    dtypes: Dtypes | None = None
    max_rank: Count | None = None
    dynamic_shapes: bool = True
    boundary: Annotated[list[Literal["tensor", "scalar", "sequence"]], Field(max_length=3)] = Field(
        default=["tensor"], description="The kinds of value that may enter or leave a partition."
    )
    min_partition_size: int = Field(default=1, ge=1, le=10**6)
    limits: Annotated[dict[Text, OperatorLimits], Field(max_length=10_000)] = {}

    @field_validator("limits", mode="before")
    @classmethod
    def _join_dotted_names(cls, given: Any) -> Any:
        """TOML reads an unquoted `[limits.aten.conv2d]` as a table within a table."""
        if not isinstance(given, dict) or not isinstance(given.get("aten"), dict):
            return given
        nested = {f"aten.{name}": limits for name, limits in given["aten"].items()}
        if twice := nested.keys() & given.keys():
            raise ValueError(f"{min(twice)!r} is given twice; keep one")
        return {**{name: given[name] for name in given if name != "aten"}, **nested}


def read_profile(name_or_path: StrPath) -> Shipped | Profile:
    """A value for `Options.accelerator`: a shipped name as it is, or a TOML or JSON file's."""
    if name_or_path in get_args(Shipped):
        return name_or_path  # type: ignore[return-value]
    path = Path(name_or_path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InvalidOptions(
            f"{str(path)!r} is neither a file nor a shipped accelerator; "
            + suggestion(str(path), get_args(Shipped))
        ) from None
    except OSError as error:
        raise InvalidOptions(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidOptions(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_FILE_BYTES:
        raise InvalidOptions(f"{path} is larger than 1 MiB, the limit for a profile")
    return _parse(text, path)


def shipped_profile(name: str) -> Profile:
    source = files("graphlathe") / "profiles" / f"{name}.toml"
    return _parse(source.read_text(encoding="utf-8"), Path(source.name))


def _parse(text: str, path: Path) -> Profile:
    is_json = path.suffix.lower() == ".json"
    try:
        fields = json.loads(text, object_pairs_hook=_once) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        language = "JSON" if is_json else "TOML (or JSON, if named .json)"
        raise InvalidOptions(f"{path} is not valid {language}: {error}") from None
    if not isinstance(fields, dict) or not fields:
        raise InvalidOptions(f"{path} holds no settings; start with `operators`")
    try:
        return Profile.model_validate({"name": path.stem, **fields})
    except ValidationError as error:
        raise InvalidOptions(
            "\n".join(_explain(item, text, path) for item in error.errors()[:20])
        ) from None


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def _explain(mistake: Any, text: str, path: Path) -> str:
    message = cause(mistake)
    keys = [part for part in mistake["loc"] if isinstance(part, str)]
    culprit = re.findall(r"^(?:there is no setting )?'([^']+)'", message)
    if mistake["type"] == "literal_error" and isinstance(mistake["input"], str):
        choices = re.findall(r"'([^']+)'", message) or ["1"]
        message = f"{mistake['input']!r} is not allowed; {suggestion(mistake['input'], choices)}"
    # Neither parser keeps positions, so follow the keys through the text.
    uncommented, position = re.sub(r"(?m)^\s*?#.*", lambda m: "\n" * m[0].count("\n"), text), 0
    for word in keys + culprit:
        if found := re.compile(rf"(?<!\w){re.escape(word)}(?!\w)").search(uncommented, position):
            position = found.start()
    line = uncommented.count("\n", 0, position) + 1
    return f"{path}, line {line}: " + ": ".join(filter(None, [".".join(keys), message]))
