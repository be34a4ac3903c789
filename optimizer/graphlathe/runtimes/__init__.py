"""Opens any result. Each format is a module with `build(job)` and `load(folder, manifest)`."""

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from graphlathe import bundle
from graphlathe.aliases import StrPath
from graphlathe.errors import InvalidProgram


def load(path: StrPath) -> Callable[..., Any]:
    """A result (a .pt2 file, a bundle or its zip) as a callable with the original's signature.

    A bundle may hold native code, so load only those that you trust.
    """
    path = Path(path)
    if path.is_dir():
        return _load_bundle(path)
    if (inside := _bundle_within(path)) is None:
        from graphlathe.archive.reader import read

        return read(path).program.module()
    folder = Path(tempfile.mkdtemp(prefix="graphlathe-"))
    try:
        shutil.unpack_archive(path, folder, "zip")
        loaded = _load_bundle(folder / inside)
    except BaseException as error:
        shutil.rmtree(folder)
        if isinstance(error, zipfile.BadZipFile):
            raise InvalidProgram(f"{path} is damaged: {error}") from None
        raise
    # Runtimes may map their weights from the files.
    weakref.finalize(loaded, shutil.rmtree, folder, ignore_errors=True)
    return loaded


def _load_bundle(folder: Path) -> Callable[..., Any]:
    from graphlathe.runtimes.machine import require

    manifest = bundle.read(folder)
    require(manifest.needs)
    runtime = import_module(f"graphlathe.runtimes.{manifest.format}")
    return runtime.load(folder, manifest)


def _bundle_within(path: Path) -> Path | None:
    """Where a zip keeps its manifest: at the top, or in the folder that was zipped."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [Path(name) for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return None  # The archive reader says what such a file is.
    found = (
        name.parent
        for name in names
        if name.name == bundle.MANIFEST
        and len(name.parts) <= 2
        and name.parts[0] not in ("/", "..")
    )
    return next(found, None)
