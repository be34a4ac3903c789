"""The zip around a program: which entries it may hold, and what a wrong file really is."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphlathe.errors import InvalidProgram
from graphlathe.limits import Limits
from graphlathe.support.aliases import StrPath

HOW_TO_EXPORT = (
    "Export the model with torch 2.9 or later: "
    'torch.export.save(torch.export.export(model.eval(), example_args), "model.pt2")'
)
ZIP_MAGIC = b"PK\x03\x04"
# What zipfile raises for damaged bytes. Bad offsets come out as OSError or ValueError.
ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)
_CHUNK = 1 << 20
_DIRECTORY_BYTES_PER_ENTRY = 400

_KNOWN = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)"
    r"|models/[^/]+\.json|data/sample_inputs/[^/]+\.pt|extra/.+"
    r"|data/weights/(weight_\d+|[^/]+_weights_config\.json)"
    r"|data/constants/(tensor_\d+|[^/]+_constants_config\.json)"
)
_DESKTOP_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$|Thumbs\.db$)")

_OLD = "a program saved by torch 2.8 or earlier, in a layout that needs pickle"
_BY_ENTRY = {
    r"(^|/)data/aotinductor/": "an AOTInductor package, which holds compiled code",
    r"(^|/)data/(weights|constants)/[^/]+\.pt$|^serialized_exported_program\.json$": _OLD,
    r"(^|/)data/constants/(custom|opaque)_obj_": "a program with pickled custom objects",
    r"^[^/]+/constants\.pkl$": "a TorchScript file (torch.jit.save)",
    r"^[^/]+/data\.pkl$": "a checkpoint (torch.save), which has weights but no graph",
    r"^([^/]+/)?manifest\.json$": "a bundle of results; give the original program instead",
    r"^(?!.*(^|/)extra/).*\.pt2$": "a zip file with a .pt2 inside; unpack it first",
}
_BY_START = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the real file",
    rb'.{4}\0{4}\{\s*"': "a safetensors file, which has weights but no graph",
    rb"\x80[\x02-\x05]": "a pickle or an old checkpoint (torch.save), which has no graph",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model",
    rb"GGUF": "a GGUF file",
    rb".{4}TFL3": "a LiteRT (TensorFlow Lite) model",
    rb".{4}ET\d\d": "an ExecuTorch program",
    rb"\x89HDF": "an HDF5 (Keras) file",
    rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd|7z\xbc\xaf": "a compressed file; unpack it first",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, probably from a failed download",
}


def _wrong_kind(kind: str) -> InvalidProgram:
    return InvalidProgram(f"This file is {kind}. {HOW_TO_EXPORT}")


def _damaged(cause: object) -> InvalidProgram:
    return InvalidProgram(
        f"This file is truncated or damaged ({str(cause)[:200]}). Copy or export it again."
    )


class Container:
    """The entries of an archive, named relative to its root folder."""

    def __init__(self, archive: zipfile.ZipFile, limits: Limits) -> None:
        self._zip = archive
        listed = archive.infolist()
        limits.check("entries", len(listed))
        limits.check("expanded_bytes", sum(entry.file_size for entry in listed))
        if min((entry.header_offset for entry in listed), default=1) != 0:
            # A file cut short can end with the zip of its sample inputs, which then opens.
            raise _damaged("its table of contents is missing")

        entries: dict[str, zipfile.ZipInfo] = {}
        for entry in listed:
            name = entry.orig_filename.replace("\\", "/")  # as some Windows tools write it
            if name.endswith("/") or _DESKTOP_LITTER.search(name):
                continue
            if name in entries:
                raise InvalidProgram(f"The archive holds {name[:200]!r} twice.")
            _check_entry(name, entry)
            entries[name] = entry

        roots = [name for name in entries if name.rpartition("/")[2] == "archive_format"]
        root = min(roots, key=len, default="").removesuffix("archive_format")
        unknown = [
            name
            for name in entries
            if not (name.startswith(root) and _KNOWN.fullmatch(name[len(root) :]))
        ]
        for pattern, kind in _BY_ENTRY.items():
            if any(re.search(pattern, name) for name in unknown):
                raise _wrong_kind(kind)
        if not roots:
            raise _wrong_kind("a zip file, but not a torch.export program")
        if unknown:
            raise InvalidProgram(
                f"The archive holds {unknown[0][:200]!r}, which is no part of a program."
            )
        self.entries = {name[len(root) :]: entry for name, entry in entries.items()}

    def size(self, name: str) -> int:
        if name not in self.entries:
            raise _damaged(f"{name} is missing")
        return self.entries[name].file_size

    def read(self, name: str) -> bytearray:
        data = bytearray(self.size(name))
        self.read_into(name, memoryview(data))
        return data

    def read_into(self, name: str, buffer: memoryview) -> None:
        """Fill `buffer`, which has the entry's size, checking the entry's CRC."""
        filled = 0
        try:
            # Before Python 3.12.9, opening seeks from wherever another thread has left the file.
            with self._zip._lock:  # type: ignore[attr-defined]
                stream = self._zip.open(self.entries[name])
            with stream:
                while chunk := stream.read(_CHUNK):
                    buffer[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
        except ZIP_ERRORS as error:
            raise _damaged(error) from error
        if filled != len(buffer):
            raise _damaged(f"{name} is cut short")


def _check_entry(name: str, entry: zipfile.ZipInfo) -> None:
    if name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise InvalidProgram(f"The archive entry {name[:200]!r} points outside the archive.")
    if entry.flag_bits & 1:
        raise InvalidProgram("The archive is encrypted. Save it without a password.")
    # zipfile bounds its memory only for these two methods.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InvalidProgram(
            "The archive uses an unusual compression method. Zip it with deflate, or not at all."
        )
    if entry.compress_type == zipfile.ZIP_STORED and entry.compress_size != entry.file_size:
        raise _damaged(f"{name} has two sizes")


class _CappedFile(io.BufferedReader):
    """zipfile reads and parses the table of contents whole, before anyone can count entries."""

    limits: Limits

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > max(self.limits.entries * _DIRECTORY_BYTES_PER_ENTRY, 2 * _CHUNK):
            raise self.limits.exceeded("entries")
        return super().read(size)


@contextmanager
def open_container(path: StrPath, limits: Limits) -> Iterator[Container]:
    if Path(path).is_dir():
        raise _wrong_kind("a folder, not a .pt2 file")
    try:
        file = _CappedFile(io.FileIO(path))
    except OSError as error:
        raise InvalidProgram(f"Cannot read {path}: {error.strerror}.") from error
    file.limits = limits
    with file:
        start = file.read(64)
        if not start.startswith(ZIP_MAGIC):
            kinds = (kind for magic, kind in _BY_START.items() if re.match(magic, start, re.S))
            raise _wrong_kind(next(kinds, "not a torch.export program"))
        try:
            archive = zipfile.ZipFile(file)
        except ZIP_ERRORS as error:
            raise _damaged("its table of contents is missing or unreadable") from error
        with archive:
            yield Container(archive, limits)
