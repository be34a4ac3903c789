"""One optimization, from a program to a result with its report."""

import logging
import os
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from graphlathe.archive.custom_ops import used_by
from graphlathe.archive.reader import load_inputs, read
from graphlathe.archive.writer import write
from graphlathe.backends import loading
from graphlathe.bundles.gpu import float32_math
from graphlathe.catalog.runtimes import FASTEST, PLAIN, SPLIT
from graphlathe.checking.inputs import Inputs, Sizes
from graphlathe.checking.verify import BUDGETS, Checker
from graphlathe.errors import InvalidOptions, InvalidProgram, Unsupported, VerificationFailed
from graphlathe.ir.functional import correct_output_strides, functionalize, stored_tensors
from graphlathe.ir.nodes import tensors_in
from graphlathe.jobs import describe
from graphlathe.jobs.fastest import deliver_fastest
from graphlathe.jobs.job import Optimization
from graphlathe.jobs.plain import deliver_plain
from graphlathe.jobs.race import deliver_winner
from graphlathe.jobs.splitting.deliver import deliver_split
from graphlathe.limits import Limits
from graphlathe.options import Options
from graphlathe.report import Report
from graphlathe.support.aliases import Call, Progress, StrPath
from graphlathe.support.files import check_output, replacing
from graphlathe.support.torch_private import pytree
from graphlathe.timing.tuning import Tuner

log = logging.getLogger("graphlathe")
_OTHER_SIZES = 3
# Any other format is raced between its runtimes.
_BUILDERS = {PLAIN: deliver_plain, SPLIT: deliver_split, FASTEST: deliver_fastest}


class Result:
    """A checked result and its report. Without an output path, its files go when it does."""

    def __init__(self, report: Report, path: Path | None, custom_ops: Sequence[str] = ()):
        self.report = report
        self.path = path
        self._custom_ops = custom_ops

    @property
    def program(self) -> ExportedProgram:
        """A `pt2` result as an exported program."""
        if self.report.format != PLAIN:
            raise InvalidOptions(f"a {self.report.format} result is a bundle; use `module()`")
        return read(self._built(), custom_ops=self._custom_ops).program

    def module(self) -> Callable[..., Any]:
        """The result as a callable with the original's signature."""
        return self.program.module() if self.report.format == PLAIN else loading.load(self._built())

    def save(self, path: StrPath) -> None:
        """Atomically write the result to `path`."""
        source = self._built()
        with replacing(path) as draft:
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, draft)

    def _built(self) -> Path:
        if self.path is None:
            raise InvalidOptions("a dry run has a report but no result")
        return self.path


def optimize(
    program: ExportedProgram | StrPath,
    output: StrPath | None = None,
    *,
    inputs: Sequence[Call] | StrPath | None = None,
    progress: Progress | None = None,
    limits: Limits | None = None,
    custom_ops: Sequence[str] = (),
    **options: Any,
) -> Result:
    """Optimize a program or a .pt2 file, check the result against it, and time both.

    `options` are the fields of `Options`. `inputs` are (args, kwargs) pairs, or a file of them,
    to check on; the first is also the workload. `custom_ops` names modules that register operators.
    """
    start = time.perf_counter()
    parsed = Options.parse(options)
    progress = progress or (lambda stage, fraction: None)
    if output is not None:
        check_output(output, [program, inputs])
    with ExitStack() as cleanup, _settings(parsed):
        folder = Path(tempfile.mkdtemp(prefix="graphlathe-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        progress("load", 0)
        if isinstance(program, ExportedProgram):
            custom_ops = [*custom_ops, *used_by(program)]
        upload, exported_with = _load(program, parsed, folder, limits, custom_ops)
        progress("prepare", 0.1)
        job = _prepare(upload, parsed, inputs, folder, progress)
        job.limits, job.custom_ops = limits, [*custom_ops]
        delivery = _BUILDERS.get(parsed.format, deliver_winner)(job)
        progress("report", 0.92)
        result = Result(describe.report(job, delivery, exported_with), delivery.path, custom_ops)
        if output is None:
            weakref.finalize(result, cleanup.pop_all().close)
        elif delivery.path is not None:
            with replacing(output) as draft:
                shutil.move(delivery.path, draft)
            result.path = Path(output)
    result.report.seconds = time.perf_counter() - start
    progress("done", 1)
    return result


@contextmanager
def _settings(options: Options) -> Iterator[None]:
    """Set torch up for the job, and leave the caller's settings and random state as they were."""
    threads = torch.get_num_threads()
    torch.set_num_threads(options.threads or threads)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
            # Torch warns about its own internals here; nothing in them is for the user to act on.
            warnings.simplefilter("ignore")
            with float32_math(tf32=False):
                yield
    finally:
        torch.set_num_threads(threads)


def _load(
    program: ExportedProgram | StrPath,
    options: Options,
    folder: Path,
    limits: Limits | None,
    custom_ops: Sequence[str],
) -> tuple[ExportedProgram, str | None]:
    device = {None: None, "edge": "cpu"}.get(options.target, options.target)
    if device == "cuda" and not torch.cuda.is_available():
        raise Unsupported("target 'cuda' needs a CUDA device, and this machine has none")
    if isinstance(program, ExportedProgram):
        # By way of a file, the caller's program is never shared, and is timed as it would load.
        write(program, folder / "upload.pt2")
        program = folder / "upload.pt2"
    elif not isinstance(program, str | os.PathLike):
        raise InvalidProgram(
            f"expected an exported program or a path, not {type(program).__name__}; "
            "export a module with torch.export.export(module, args)"
        )
    loaded = read(program, limits=limits, custom_ops=custom_ops, device=device)
    if device is None and loaded.info.device == "cuda" and not torch.cuda.is_available():
        raise Unsupported(
            "the program was exported on CUDA, and this machine has no CUDA device; "
            "choose target 'cpu' or 'edge' to move it"
        )
    return loaded.program, loaded.info.torch_version


def _prepare(
    upload: ExportedProgram,
    options: Options,
    inputs: Sequence[Call] | StrPath | None,
    folder: Path,
    progress: Progress,
) -> Optimization:
    functional = functionalize(upload)
    on_cuda = any(tensor.is_cuda for node in upload.graph.nodes for tensor in tensors_in(node))
    device = "cuda" if on_cuda else "cpu"
    given = load_inputs(inputs) if isinstance(inputs, str | os.PathLike) else list(inputs or ())
    for call in given:
        if not (isinstance(call, tuple | list) and len(call) == 2 and isinstance(call[1], dict)):
            raise InvalidOptions("inputs must be a list of (args, kwargs) pairs")
    given = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), given)
    maker = Inputs(functional, given[0] if given else upload.example_inputs)
    sizes = maker.sizes_for(options.shapes)
    bound = BUDGETS.get(options.precision) if options.tolerance is None else options.tolerance
    checker = Checker(upload, functional, bound)
    _add_calls(checker, maker, sizes, given, blame_options=bool(given or options.shapes))
    correct_output_strides(functional, checker.outputs())
    tuner = Tuner(
        device, options.tuning_seconds, sum(t.nbytes for t in stored_tensors(upload).values())
    )
    target = options.target or ("cuda" if on_cuda else "cpu")
    workload = checker.calls[0]
    return Optimization(
        upload,
        functional,
        options,
        target,
        device,
        workload,
        sizes,
        checker,
        tuner,
        folder,
        progress,
    )


def _add_calls(
    checker: Checker, maker: Inputs, sizes: Sizes, given: Sequence[Call], blame_options: bool
) -> None:
    """The workload first, then the user's inputs, other values, and other sizes."""
    own = given[1:] if given and maker.sizes_of(given[0]) == sizes else given
    for call in [maker.make(sizes, 0), *own]:
        maker.leaves(call)
        try:
            checker.add(call)
        except Exception as error:
            if blame_options:
                raise InvalidOptions(f"the program refuses these inputs: {error}") from error
            raise InvalidProgram(
                f"the program does not run on its sample inputs, or on made-up ones if it has "
                f"none; supply inputs that it accepts. It says: {error}"
            ) from error

    def accepts(sizes: Sizes, variety: int) -> bool:
        try:
            checker.add(maker.make(sizes, variety))
        except Exception as error:
            log.debug("the upload refuses a made-up input: %s", error)
            return False
        return True

    accepts(sizes, 1)
    accepts(sizes, 2)
    others = (other for other in maker.other_sizes(sizes) if accepts(other, 1) or accepts(other, 0))
    list(islice(others, _OTHER_SIZES))
    if not checker.proves_something():
        raise VerificationFailed(
            "an output of the upload is all NaN on every input tried, so no result can be "
            "checked against it; supply inputs on which it gives numbers"
        )
