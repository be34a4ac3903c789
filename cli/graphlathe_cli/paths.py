"""Checks, before the long work, that every output can be written and destroys nothing."""

import tempfile
from itertools import chain, combinations, product
from pathlib import Path

from graphlathe import InvalidOptions
from graphlathe.support.files import check_apart, check_replaceable, replacing


def _check_writable(flag: str, path: Path) -> None:
    if path.is_dir() and flag != "--output":
        raise InvalidOptions(f"{flag} names a folder, {path}. Give it the name of a file.")
    check_replaceable(path)
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidOptions(f"{flag}: cannot write in {folder}: {error.strerror}.") from None


def check_outputs(outputs: dict[str, Path | None], inputs: dict[str, Path | None]) -> None:
    """Both map a flag's name to its path, if it was given."""
    written = [(flag, path) for flag, path in outputs.items() if path]
    read = [(flag, path) for flag, path in inputs.items() if path and path.exists()]
    for (flag, path), (other_flag, other) in chain(
        product(written, read), combinations(written, 2)
    ):
        check_apart(path, other, (flag, other_flag))
    for flag, path in written:
        _check_writable(flag, path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")
