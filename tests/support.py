import os
import shutil
from functools import cache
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


def list_operators_once():
    """Torch lists all its operators anew for each decomposition: most of a small one's time."""
    from torch.export import decomp_utils, exported_program

    for module in (exported_program, decomp_utils):
        module._collect_all_valid_cia_ops = cache(module._collect_all_valid_cia_ops)
