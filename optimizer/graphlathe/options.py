"""What a user can ask of a job. The library, the CLI and the REST API share this model."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from graphlathe.catalog import runtimes as table
from graphlathe.catalog.rules import RULES
from graphlathe.catalog.runtimes import PLAIN, SPLIT
from graphlathe.errors import InvalidOptions
from graphlathe.profile import Profile, Shipped
from graphlathe.support.wording import dotted, mistakes, suggestion

_RECORDED = "recorded"

Target = Literal["cpu", "cuda", "edge"]
Precision = Literal["original", "bf16", "fp16", "tf32", "int8"]


def _known_format(name: str) -> str:
    if name not in table.formats():
        raise ValueError(f"no format is called {name!r}; {suggestion(name, table.formats())}")
    return name


Format = Annotated[
    str,
    AfterValidator(_known_format),
    WithJsonSchema({"type": "string", "enum": table.formats()}),
]


def _known_converter(name: str) -> str:
    if name not in table.converters():
        raise ValueError(f"no converter is called {name!r}; {suggestion(name, table.converters())}")
    return name


Converter = Annotated[
    str,
    AfterValidator(_known_converter),
    WithJsonSchema({"type": "string", "enum": table.converters()}),
]
Name = Annotated[str, Field(min_length=1, max_length=500, pattern=r"^[^\x00-\x1f]+$")]
Names = Annotated[list[Name], Field(max_length=1000)]
Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=16)]


Shapes = Annotated[dict[Name, Shape], Field(max_length=1000)]


class Workload(BaseModel):
    """Sizes that a result will be called with."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    shapes: Shapes
    weight: float = Field(default=1, gt=0, le=1e12, description="How often, beside the others.")


class Options(BaseModel):
    """The settings of one optimization."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    target: Target | None = Field(None, description="Default: the device of the export.")
    format: Format = Field(
        PLAIN, description="`split` with an accelerator; `fastest` with runtimes."
    )
    converter: Converter | None = Field(
        None, description="What an `edge` result is made for: `litert`, or `executorch`."
    )
    runtimes: Names = Field([], description="Limit the race to these runtimes.")
    enable: Names = Field([], description="Rules to apply even where timing shows no gain.")
    disable: Names = Field([], description="Rules or passes to leave out.")
    portable: bool = Field(False, description="Keep a cpu or cuda result to plain ATen.")
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads to tune for.")
    shapes: Shapes = Field({}, description="Shape to tune for, by the name of a dynamic input.")
    workloads: list[Workload] = Field(
        [], max_length=16, description="A mix of sizes to choose for, each with a `weight`."
    )
    tolerance: float | None = Field(
        None,
        ge=0,
        description="Allowed error, as a share of an output's magnitude (for int8, its norm).",
    )
    tuning_seconds: float = Field(
        30, ge=0, le=86400, description="Time budget for choosing rewrites by timing."
    )
    partitioner: Literal["min-cut", "greedy"] = Field("min-cut", description="The layout solver.")
    channels_last: Names = Field(
        [], description="Inputs, and outputs as `output0`..., to exchange channels-last, or `all`."
    )
    shuffle_inputs: Names = Field([], description="Inputs whose space-to-depth the caller does.")
    strip_source: bool = Field(False, description="Leave source paths out of result and report.")
    precision: Precision = Field("original", description="Lower precision, within `tolerance`.")
    min_cosine: float | None = Field(
        None, gt=0, le=1, description="For int8: the least cosine similarity to float32."
    )
    min_agreement: float | None = Field(
        None, gt=0, le=1, description="For int8: the least share of top-1 answers that stay."
    )
    accelerator: Shipped | Profile | None = Field(
        None, description="A shipped profile's name, or a profile."
    )
    unsupported: Names = Field([], description="Operators or module paths that must fall back.")
    min_partition_size: int = Field(1, ge=1, le=10**6, description="In operators.")
    dry_run: bool = Field(False, description="Report the split without building a result.")

    @field_validator("enable", "disable")
    @classmethod
    def _known_rules(cls, names: list[str]) -> list[str]:
        known = [*RULES, *(rule for rules in RULES.values() for rule in rules)]
        for name in names:
            if name not in known and not table.passes_named(name):
                close = get_close_matches(name, known, 1)
                hint = f"did you mean {close[0]!r}?" if close else "see `graphlathe rules`"
                raise ValueError(f"no rule or pass is called {name!r}; {hint}")
        return names

    @model_validator(mode="before")
    @classmethod
    def _implied_format(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "format" in given:
            return given
        if given.get("runtimes") and isinstance(given["runtimes"], list):
            return {**given, "format": table.FASTEST}
        splits = any(given.get(key) for key in ("accelerator", "unsupported", "dry_run"))
        return {**given, "format": SPLIT} if splits else given

    @model_validator(mode="before")
    @classmethod
    def _implied_target(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("target"):
            return given
        converts = given.get("converter") or table.converter_to(given.get("format"))
        return {**given, "target": "edge"} if converts else given

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        if self.tolerance and self.tolerance > 1 and info.context != _RECORDED:
            raise ValueError("tolerance is a share of an output's magnitude, so at most 1")
        racing = {
            row.name for device in ("cpu", "cuda") for row in table.entrants(self.format, device)
        }
        for name in set(self.runtimes) - racing:
            if name in table.RUNTIMES:
                raise ValueError(f"the runtime {name!r} does not make format {self.format!r}")
            raise ValueError(f"no runtime is called {name!r}; {suggestion(name, table.RUNTIMES)}")
        if self.shapes and self.workloads:
            raise ValueError("give shapes or workloads, not both")
        if both := set(self.enable) & set(self.disable):
            raise ValueError(f"{min(both)!r} is both enabled and disabled")
        if self.format != SPLIT and (self.accelerator or self.unsupported or self.dry_run):
            raise ValueError("accelerator, unsupported and dry_run go with format 'split'")
        if self.target == "edge" and any(row.local for row in table.entrants(self.format, "cpu")):
            raise ValueError(f"format {self.format!r} needs the device at hand: use cpu or cuda")
        if self.precision != "int8" and (self.min_cosine or self.min_agreement):
            raise ValueError("min_cosine and min_agreement go with precision 'int8'")
        if self.precision == "int8" and (self.format == SPLIT or self.target == "cuda"):
            raise ValueError("precision 'int8' goes with neither format 'split' nor target 'cuda'")
        own = table.converter_to(self.format)
        if (own or self.converter) and self.target != "edge":
            raise ValueError(f"{self.converter or self.format!r} goes with target 'edge'")
        if own and self.converter not in (None, own.name):
            raise ValueError(f"format {self.format!r} is made by the converter {own.name!r}")
        return self

    def enables(self, name: object) -> bool:
        return _among(name, self.enable)

    def disables(self, name: object) -> bool:
        return _among(name, self.disable)

    def without(self, *names: object) -> Self:
        return self.model_copy(update={"disable": [*self.disable, *map(str, names)]})

    @property
    def requests_a_rewrite(self) -> bool:
        """Whether the upload as it is would not do, however fast."""
        return bool(self.enable or self.channels_last or self.shuffle_inputs)

    @property
    def made_for(self) -> table.Runtime:
        """The converter that reads the result, if its target is `edge`."""
        return (
            table.converter_to(self.format) or table.RUNTIMES[self.converter or table.LITERT.name]
        )

    @property
    def runs_partitions_on_a_gpu(self) -> bool:
        given = self.accelerator
        return getattr(given, "runtime", given) == "cuda" and not self.dry_run

    @classmethod
    def recorded(cls, given: Any) -> Self:
        """Those of a job that has run, under the limits of its day."""
        return cls.model_validate(given, context=_RECORDED)

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        """Validate, raising `InvalidOptions` with one line for each mistake."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InvalidOptions(mistakes(error, lambda at: dotted(at) or "options")) from None


def _among(name: object, listed: list[str]) -> bool:
    return any(str(name) in (each, *table.passes_named(each)) for each in listed)
