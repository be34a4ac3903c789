"""How large a program may be. Every default is set well above real use."""

from pydantic import BaseModel, ConfigDict, Field

from graphlathe.errors import LimitExceeded

GIB = 2**30


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    expanded_bytes: int = Field(default=32 * GIB, ge=1, description="bytes in the unpacked archive")
    entries: int = Field(default=100_000, ge=1, description="files in the archive")
    graph_bytes: int = Field(
        default=GIB // 4, ge=1, description="bytes of JSON that describe the graph"
    )
    nodes: int = Field(default=100_000, ge=1, description="nodes in the graph")
    # The JSON parser stops at 200 levels, and a subgraph takes seven of them.
    nesting: int = Field(default=20, ge=1, le=24, description="levels of subgraphs or containers")
    tensor_bytes: int = Field(default=64 * GIB, ge=1, description="bytes in one declared tensor")

    def check(self, name: str, amount: int) -> None:
        """Raise `LimitExceeded` if `amount` is past the limit called `name`."""
        if amount > getattr(self, name):
            raise self.exceeded(name)

    def exceeded(self, name: str) -> LimitExceeded:
        what = Limits.model_fields[name].description
        return LimitExceeded(
            f"The program has more than {getattr(self, name):,} {what} (limit `{name}`)."
        )


# For files that Graphlathe made of an upload, which has met the job's limits already.
ROOMY = Limits(**{name: 2**50 for name in Limits.model_fields if name != "nesting"})
