"""One optimization, from a program to a result with its report."""

import os
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from graphlathe.archive import validate
from graphlathe.archive.custom_ops import used_by
from graphlathe.archive.reader import load_inputs, read
from graphlathe.archive.stand_ins import with_classes
from graphlathe.archive.writer import write
from graphlathe.backends.loading import load
from graphlathe.catalog.runtimes import FASTEST, PLAIN, SPLIT, converter_to
from graphlathe.checking.inputs import Inputs
from graphlathe.checking.selection import add_cases, asked_sizes
from graphlathe.checking.verify import Checker
from graphlathe.errors import InvalidOptions, InvalidProgram, Unsupported
from graphlathe.ir.functional import (
    correct_output_strides,
    functionalize,
    stored_size,
    with_own_outputs,
)
from graphlathe.ir.nodes import tensors_in
from graphlathe.jobs import describe
from graphlathe.jobs.converted import deliver_converted
from graphlathe.jobs.fastest import deliver_fastest
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.plain import deliver_plain
from graphlathe.jobs.quantized import deliver_quantized
from graphlathe.jobs.race import deliver_winner
from graphlathe.jobs.splitting.deliver import deliver_split
from graphlathe.limits import ROOMY, Limits
from graphlathe.options import Options
from graphlathe.report import Report
from graphlathe.support.aliases import Call, Progress, StrPath
from graphlathe.support.files import check_output, replacing
from graphlathe.support.float32 import float32_math
from graphlathe.timing.tuning import Tuner

# Any other format is converted, or raced between its runtimes.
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
            raise InvalidOptions(f"a {self.report.format} result is no program; use `module()`")
        return read(self._built(), limits=ROOMY, custom_ops=self._custom_ops).program

    def module(self) -> Callable[..., Any]:
        """The result as a callable with the original's signature."""
        return load(self._built(), custom_ops=self._custom_ops, limits=ROOMY)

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
    calibration: Sequence[Call] | StrPath | None = None,
    progress: Progress | None = None,
    limits: Limits | None = None,
    custom_ops: Sequence[str] = (),
    **options: Any,
) -> Result:
    """Optimize a program or a .pt2 file, check the result against it, and time both.

    `options` are the fields of `Options`. `inputs` are (args, kwargs) pairs, or a file of them,
    to check on; the first is also the workload. `calibration` has typical calls in the same form,
    for int8. `custom_ops` names modules that register operators.
    """
    start = time.perf_counter()
    parsed = Options.parse(options)
    progress = progress or (lambda stage, fraction: None)
    if calibration is not None and parsed.precision != "int8":
        raise InvalidOptions("calibration data goes with precision 'int8'")
    if output is not None:
        check_output(output, [program, inputs, calibration])
    with ExitStack() as cleanup, ExitStack() as device, _settings(parsed):
        folder = Path(tempfile.mkdtemp(prefix="graphlathe-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        progress("load", 0)
        if isinstance(program, ExportedProgram):
            custom_ops = [*custom_ops, *used_by(program)]
        upload, exported_with = _load(program, parsed, folder, limits, custom_ops)
        if gpus := _gpus_of(upload):
            device.enter_context(torch.cuda.device(*gpus))
        progress("prepare", 0.1)
        given, typical = (_calls(upload, each, limits) for each in (inputs, calibration))
        job = _prepare(upload, parsed, given, folder, progress)
        job.limits, job.custom_ops, job.calibration = limits, [*custom_ops], typical
        if parsed.precision == "int8":
            delivery = deliver_quantized(job, _deliver, _prepare_another)
        else:
            delivery = _deliver(job)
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


def _deliver(job: Optimization) -> Delivery:
    otherwise = deliver_converted if converter_to(job.options.format) else deliver_winner
    return _BUILDERS.get(job.options.format, otherwise)(job)


@contextmanager
def _settings(options: Options) -> Iterator[None]:
    """Set torch up for the job, and leave the caller's settings and random state as they were."""
    threads = torch.get_num_threads()
    torch.set_num_threads(options.threads or threads)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
            # Torch warns about its own internals here; nothing in them is for the user to act on.
            warnings.simplefilter("ignore")
            with float32_math(products=options.precision == "tf32", convolutions=True):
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
    # A program that is on some GPU already stays on that one.
    stays = device == "cuda" and validate(program, limits).device == "cuda"
    loaded = read(program, limits=limits, custom_ops=custom_ops, device=None if stays else device)
    if device is None and loaded.info.device == "cuda" and not torch.cuda.is_available():
        raise Unsupported(
            "the program was exported on CUDA, and this machine has no CUDA device; "
            "choose target 'cpu' or 'edge' to move it"
        )
    return loaded.program, loaded.info.torch_version


def _gpus_of(program: ExportedProgram) -> set[torch.device]:
    found = {x.device for node in program.graph.nodes for x in tensors_in(node) if x.is_cuda}
    if len(found) > 1:
        raise Unsupported("the program spans several GPUs, and only one can be timed")
    return found


def _calls(
    upload: ExportedProgram, given: Sequence[Call] | StrPath | None, limits: Limits | None
) -> list[Call]:
    calls = load_inputs(given, limits) if isinstance(given, str | os.PathLike) else given or ()
    for call in calls:
        if not (isinstance(call, tuple | list) and len(call) == 2 and isinstance(call[1], dict)):
            raise InvalidOptions("inputs must be a list of (args, kwargs) pairs")
    return [with_classes(upload.call_spec.in_spec, tuple(call)) for call in calls]


def _prepare_another(
    program: ExportedProgram, like: Optimization, given: Sequence[Call]
) -> Optimization:
    """For a program of ours that is called as the upload is, at the same workload."""
    calls = [like.loads[0].call, *given]
    job = _prepare(program, like.options, calls, like.folder, like.progress)
    return replace(job, limits=ROOMY, custom_ops=like.custom_ops)


def _prepare(
    upload: ExportedProgram,
    options: Options,
    given: Sequence[Call],
    folder: Path,
    progress: Progress,
) -> Optimization:
    upload = with_own_outputs(upload) if converter_to(options.format) else upload
    functional = functionalize(upload)
    on_cuda = bool(_gpus_of(upload))
    device = "cuda" if on_cuda else "cpu"
    maker = Inputs(functional, given[0] if given else upload.example_inputs)
    mix = asked_sizes(maker, options)
    sizes, _ = mix[0]
    # For int8 the tolerance is the quantizer's, and our float graph is held to the usual bounds.
    checker = Checker(
        upload, functional, None if options.precision == "int8" else options.tolerance
    )
    loads = add_cases(checker, maker, mix, given, options)
    correct_output_strides(functional, checker.outputs())
    tuner = Tuner(device, options.tuning_seconds, stored_size(upload))
    target = options.target or ("cuda" if on_cuda else "cpu")
    return Optimization(
        upload,
        functional,
        options,
        target,
        device,
        loads,
        sizes,
        checker,
        tuner,
        folder,
        progress,
        own_inputs=given,
    )
