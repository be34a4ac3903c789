"""A bundle as one file: the model, then a zip of the rest, which its runtime never reads."""

import shutil
import zipfile
from pathlib import Path

from graphlathe.errors import InvalidProgram
from graphlathe.limits import Limits
from graphlathe.support.files import MANIFEST

MODEL = "model"


def join(folder: Path, path: Path) -> Path:
    shutil.copyfile(folder / MODEL, path)
    with zipfile.ZipFile(path, "a") as rest:
        for file in sorted({*folder.iterdir()} - {folder / MODEL}):
            rest.writestr(zipfile.ZipInfo(file.name), file.read_bytes())
    return path


def unpack(path: Path, folder: Path) -> Path:
    """Also for a plain zip, which has nothing ahead of its entries."""
    try:
        shutil.unpack_archive(path, folder, "zip")
    except zipfile.BadZipFile as error:
        raise InvalidProgram(f"{path} is damaged: {error}") from None
    with zipfile.ZipFile(path) as rest:
        size = min(entry.header_offset for entry in rest.infolist())
    if size and not (folder / MODEL).exists():
        with shutil.copyfile(path, folder / MODEL).open("r+b") as model:
            model.truncate(size)
    return folder


def bundle_within(path: Path, limits: Limits) -> Path | None:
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
