"""What an accelerator can run."""

from pydantic import BaseModel


class Profile(BaseModel):
    name: str
