"""Opens any result, with none of the code that builds one, and with torch only if it needs it."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from graphlathe.bundles.loaded import Bundle
from graphlathe.bundles.machine import require
from graphlathe.bundles.manifest import read_manifest
from graphlathe.bundles.single_file import bundle_within, unpack
from graphlathe.catalog.runtimes import RUNTIMES, SPLIT, TORCH
from graphlathe.errors import InvalidOptions, Unsupported
from graphlathe.limits import Limits
from graphlathe.support.aliases import StrPath

_START_OF_SPLIT = "graphlathe.backends.split.load:start"


def load(
    path: StrPath,
    *,
    threads: int | None = None,
    runtime: str | None = None,
    custom_ops: Sequence[str] = (),
    limits: Limits | None = None,
) -> Callable[..., Any]:
    """A result (one file, a bundle or its zip) as a callable with the original's signature.

    `threads` is what each call may use. `runtime` picks another of those that the bundle passed its
    check on. `custom_ops` names modules that register operators.
    A bundle may hold native code, so load only those that you trust.
    """
    path, limits = Path(path), limits or Limits()
    if threads is not None and threads < 1:
        raise InvalidOptions(f"threads must be at least 1, not {threads}")
    if custom_ops:
        from graphlathe.archive.custom_ops import import_modules

        import_modules(custom_ops)
    if path.is_dir():
        return _load_bundle(path, threads, runtime)
    if (inside := bundle_within(path, limits)) is not None:
        with ExitStack() as cleanup:
            scratch = Path(tempfile.mkdtemp(prefix="graphlathe-"))
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            loaded = _load_bundle(unpack(path, scratch) / inside, threads, runtime)
            # Runtimes may map their weights from the files.
            weakref.finalize(loaded, cleanup.pop_all().close)
        return loaded
    from graphlathe.archive.reader import read

    _check_choices(TORCH.name, [TORCH.name], threads, runtime)
    return read(path, limits=limits, custom_ops=custom_ops).program.module()


def _load_bundle(folder: Path, threads: int | None, runtime: str | None) -> Bundle:
    manifest = read_manifest(folder)
    winner = manifest.details.get("runtime", manifest.format)
    name, passed = runtime or winner, [winner, *manifest.details.get("also_passed", ())]
    _check_choices(name, passed, threads, runtime)
    if name != SPLIT and name not in RUNTIMES:
        raise Unsupported(f"{folder} is for the runtime {name!r}, which is unknown here.")
    packages = [name if each == winner else each for each in manifest.needs.packages]
    require(manifest.needs.model_copy(update={"packages": packages}))
    start = resolve_name(_START_OF_SPLIT if name == SPLIT else RUNTIMES[name].start)
    return Bundle(
        start(folder, {**manifest.details, "threads": threads}), folder, manifest.signature
    )


def _check_choices(name: str, passed: list[str], threads: int | None, runtime: str | None) -> None:
    if runtime and runtime not in passed:
        raise InvalidOptions(
            f"This result was checked on {' and '.join(passed)}, not on {runtime}."
        )
    if threads and not (name in RUNTIMES and RUNTIMES[name].own_threads):
        raise InvalidOptions("This result runs on torch's threads: call `torch.set_num_threads`.")
