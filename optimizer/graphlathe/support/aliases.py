"""Type names that the library, the client and the CLI share."""

import os
from collections.abc import Callable
from typing import Any

# Positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]
# Told the stage, and the share of the work that is done.
Progress = Callable[[str, float], None]
StrPath = str | os.PathLike[str]
