"""`precision="int8"`: quantize our float graph, and deliver that as a quantized upload would be."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.export import ExportedProgram

from graphlathe.catalog.runtimes import PLAIN
from graphlathe.errors import InvalidOptions, Unsupported, VerificationFailed
from graphlathe.jobs import race
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.search import RULE, NoGain, Search
from graphlathe.support.aliases import Call
from graphlathe.timing.measure import paired

Deliver = Callable[[Optimization], Delivery]
# Makes the job for another program, which is checked on these calls too.
Prepare = Callable[[ExportedProgram, Optimization, Sequence[Call]], Optimization]

# Of the budget, for each try. The kernels round otherwise than the search, and users' inputs vary.
_SHARES = (0.95, 0.75)
# Tuning the float32 result would not make up for more than this.
_SURELY_FASTER = 1.3


def deliver_quantized(job: Optimization, deliver: Deliver, prepare: Prepare) -> Delivery:
    if job.device != "cpu":
        raise InvalidOptions("precision 'int8' needs target 'cpu' or 'edge'")
    plain = {"precision": "original", "tolerance": None, "min_cosine": None, "min_agreement": None}
    in_float = replace(job, options=job.options.model_copy(update=plain))
    try:
        return _in_8_bits(job, in_float, deliver, prepare)
    except NoGain as reason:
        delivery = deliver(in_float.apart())
        delivery.notes.append(f"The result is in float32, because {reason}.")
        return delivery


def _in_8_bits(
    job: Optimization, in_float: Optimization, deliver: Deliver, prepare: Prepare
) -> Delivery:
    options = job.options
    runtime = min(job.entrants(), key=lambda row: not row.leads)
    requested = options.enables(RULE) or (options.format == PLAIN and job.target == "edge")
    if options.disables(RULE):
        raise NoGain(f"{RULE} is disabled")
    if options.format == PLAIN and not requested:
        raise NoGain(
            "PyTorch runs a quantized graph more slowly. Format 'native' has integer kernels, "
            f"and `--enable {RULE}` gives the graph all the same"
        )
    search = Search(job, in_float, runtime)
    if runtime.leads and options.format != runtime.format:
        narrowed = in_float.options.model_copy(update={"runtimes": [runtime.name]})
        in_float = replace(in_float, options=narrowed)
    # Or a .pt2 would store its weights as floats.
    portable = replace(in_float, options=in_float.options.model_copy(update={"portable": True}))
    for share in _SHARES:
        chosen = search.choose(share)
        inner = prepare(search.program(chosen).export(), portable.apart(), search.held_back[:1])
        job.progress("compile", 0.6)
        try:
            delivery = deliver(inner.quiet())
        except (Unsupported, VerificationFailed) as error:
            raise NoGain(f"the quantized graph is out. {error}") from error
        if search.budget.allows(found := search.accuracy_of(delivery)):
            break
    else:
        raise NoGain(f"the quantized result's error is {found.error:.2g}, past the budget")

    job.progress("measure", 0.8)
    run, speedup, baseline = delivery.loaded(job), None, None
    if delivery.converted:
        delivery.converted.before = None
        delivery.notes[0] = "It is timed against the upload in PyTorch."
    for seconds in () if requested else (0, options.tuning_seconds):
        rival = deliver(in_float.apart(seconds))
        runs = [(each.loaded(job), each.optimized.interface) for each in (rival, delivery)]
        timing = paired(*job.time_the_mix(runs, race.SECONDS, least=5))
        speedup = timing.speedup
        if delivery.converted and rival.converted and not rival.optimized.interface:
            baseline, delivery.converted.before = runs[0][0], rival.converted.after
            delivery.notes[0] = "It is timed against our float32 file, under the same runtime."
        if speedup > _SURELY_FASTER or not options.tuning_seconds or runtime.converts:
            break
    if speedup is not None and timing.verdict != "faster":
        rival.notes.append(
            f"The result is in float32, because int8 ran at {speedup:.2f}x its speed here. "
            f"`--enable {RULE}` gives int8 all the same."
        )
        return rival
    passes = [*search.floats.passes, search.report(chosen), *delivery.optimized.passes]
    return replace(
        delivery,
        optimized=replace(delivery.optimized, passes=passes, notes=[]),
        quantization=search.summary(chosen, found, speedup),
        notes=[*delivery.notes, *search.notes()],
    ).timed(job, run, delivery.format != PLAIN, baseline)
