"""The part of a report that describes a split."""

from pydantic import BaseModel


class SplitReport(BaseModel):
    accelerator: str
