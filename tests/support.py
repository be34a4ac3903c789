import os
import shutil
from pathlib import Path

import pytest


def require_program(name):
    """The path of a program that a test needs. Without it the test skips, or fails in CI."""
    # Debian keeps the Postgres server programs off PATH.
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    strict = os.environ.get("GRAPHLATHE_REQUIRE_PROGRAMS") == "1"
    return (pytest.fail if strict else pytest.skip)(f"{name} is not installed")
