"""Files of results. One is replaced in one step, so that a failure never costs the earlier one."""

import ctypes
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphlathe.errors import InvalidOptions
from graphlathe.support.aliases import StrPath

MANIFEST = "manifest.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _bundle_files(folder: Path) -> set[str] | None:
    """None unless Graphlathe wrote this folder. Other tools write a manifest.json too."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return {MANIFEST, *manifest.get("files", ())} if "graphlathe" in manifest else None
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def check_replaceable(path: StrPath) -> None:
    """Raise `InvalidOptions` if writing to `path` would destroy something that is no result."""
    path = Path(path)
    if path.is_dir():
        ours = _bundle_files(path)
        if ours is None and any(path.iterdir()):
            raise InvalidOptions(
                f"{path} is a folder that holds other files, not an earlier Graphlathe bundle. "
                "Choose a new name for the output."
            )
        for file in path.rglob("*"):
            name = file.relative_to(path).as_posix()
            if not file.is_dir() and name not in (ours or ()) and file.name != ".DS_Store":
                raise InvalidOptions(
                    f"Replacing the bundle {path} would delete {name}, which is no part of it. "
                    "Move that file, or choose a new name for the output."
                )
    elif path.exists() and not path.is_file():
        raise InvalidOptions(f"{path} is not a regular file. Choose a new name for the output.")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a path that does not exist yet. The file or folder made there replaces `path`."""
    check_replaceable(path)
    final = Path(path).resolve()  # a symbolic link keeps pointing at the result
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".graphlathe-", dir=final.parent))
    except OSError as error:
        raise InvalidOptions(f"Cannot write to {final.parent}: {error.strerror}.") from error
    try:
        new = staging / final.name
        yield new
        check_replaceable(final)
        _flush(new)
        if final.exists() and (final.is_dir() or new.is_dir()):
            _swap(new, final)
        else:
            new.replace(final)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the new name on unwritten data."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def _swap(new: Path, final: Path) -> None:
    """A plain rename cannot replace a folder. Linux can exchange two names in one step."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and not exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(final), _RENAME_EXCHANGE):
        return
    earlier = final.rename(new.with_name(f"~{new.name[:100]}"))
    try:
        new.rename(final)
    except BaseException:
        earlier.rename(final)
        raise


def check_apart(output: StrPath, other: StrPath, names: tuple[str, str]) -> None:
    """Raise `InvalidOptions` if one path is, holds or lies in the other, through links either."""
    first, second = Path(output).resolve(), Path(other).resolve()
    linked = first.exists() and second.exists() and first.samefile(second)
    if linked or first.is_relative_to(second) or second.is_relative_to(first):
        raise InvalidOptions(
            f"{names[0]} ({output}) overlaps {names[1]} ({other}), so one would be lost. "
            f"Choose another path for {names[0]}."
        )


def check_output(output: StrPath, sources: Iterable[object]) -> None:
    """Raise `InvalidOptions` if a result at `output` would cost a source or another file."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            check_apart(output, source, ("the output", "an input"))
    check_replaceable(output)
