"""Opens any result, with none of the code that builds one."""

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from graphlathe.archive.custom_ops import import_modules
from graphlathe.archive.reader import read
from graphlathe.backends.split import load as split
from graphlathe.bundles.calling import restore
from graphlathe.bundles.machine import require
from graphlathe.bundles.manifest import read_manifest
from graphlathe.catalog.runtimes import RUNTIMES, SPLIT
from graphlathe.errors import InvalidProgram, Unsupported
from graphlathe.limits import Limits
from graphlathe.support.aliases import StrPath
from graphlathe.support.files import MANIFEST


def load(
    path: StrPath, *, custom_ops: Sequence[str] = (), limits: Limits | None = None
) -> Callable[..., Any]:
    """A result (a .pt2 file, a bundle or its zip) as a callable with the original's signature.

    `custom_ops` names modules that register operators.
    A bundle may hold native code, so load only those that you trust.
    """
    path, limits = Path(path), limits or Limits()
    import_modules(custom_ops)
    if path.is_dir():
        return _load_bundle(path)
    if (inside := _bundle_within(path, limits)) is None:
        return read(path, limits=limits, custom_ops=custom_ops).program.module()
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
    manifest = read_manifest(folder)
    name = manifest.details.get("runtime", manifest.format)
    if name != SPLIT and name not in RUNTIMES:
        raise Unsupported(f"{folder} is for the runtime {name!r}, which is unknown here.")
    require(manifest.needs)
    start = split.start if name == SPLIT else resolve_name(RUNTIMES[name].start)
    return restore(start(folder, manifest.details), folder, manifest.signature)


def _bundle_within(path: Path, limits: Limits) -> Path | None:
    """Where a zip keeps its manifest: at the top, or in the folder that was zipped."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (OSError, zipfile.BadZipFile):
        return None  # The archive reader says what such a file is.
    limits.check("entries", len(entries))
    limits.check("expanded_bytes", sum(entry.file_size for entry in entries))
    names = [Path(entry.filename) for entry in entries]
    found = (
        name.parent
        for name in names
        if name.name == MANIFEST and len(name.parts) <= 2 and name.parts[0] not in ("/", "..")
    )
    return next(found, None)
