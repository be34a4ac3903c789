"""One file for a phone: ours, or the converter's own result for the upload if that is better."""

from dataclasses import replace

from graphlathe.backends.protocol import backend_of
from graphlathe.bundles.manifest import Signature
from graphlathe.jobs import race
from graphlathe.jobs.entries import Entry
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.optimized import unchanged
from graphlathe.jobs.sealing import seal
from graphlathe.report import Converted, Inventory
from graphlathe.timing.measure import paired


def deliver_converted(job: Optimization) -> Delivery:
    (runtime,) = job.entrants()
    runtime.require()
    field = race.first_heat(job, [runtime], [])
    theirs, ours = sorted(field, key=lambda entry: entry.candidate.graph == "optimized")
    doubt = theirs.candidate.failure or (theirs.recipe.doubt if theirs.recipe else None)
    usable = [ours] if doubt or job.options.requests_a_rewrite else [ours, theirs]
    if not (usable := [entry for entry in usable if entry.run]):
        theirs.candidate.failure = doubt
        raise race.no_result(field)
    job.progress("measure", 0.8)
    # Even if its values are off, it is what the user would otherwise have had.
    theirs.run = theirs.run or (theirs.reload() if theirs.reload else None)
    race.time_field(job, [entry for entry in field if entry.run])
    before, after = (
        backend_of(runtime).inventory(e.folder) if e.folder else None for e in (theirs, ours)
    )
    winner, reason = usable[0], f"our graph is out ({ours.candidate.failure})"
    if len(usable) == 2 and before and after:
        reason = _why_worse(theirs, ours, before, after)
        winner = theirs if reason else ours
    winner.candidate.delivered = True

    assert winner.recipe and winner.folder and winner.manifest
    delivery = seal(
        job,
        winner.optimized or unchanged(job, reason),
        winner.folder,
        winner.manifest,
        winner.fresh,
        winner.recipe.fitting.exact_at_infinity,
        single_file=job.folder / f"model.{runtime.format}",
        baseline=theirs.run,
    )
    baseline = f"the upload's own conversion, both under {runtime.name} on this machine"
    if not theirs.run:
        baseline = f"the upload in PyTorch. Its own conversion is out: {theirs.candidate.failure}"
    delivered = after if winner is ours else before
    assert delivered
    return replace(
        delivery,
        candidates=[entry.candidate for entry in field],
        converted=Converted(before=before, after=delivered),
        notes=[f"It is timed against {baseline}.", *_duties(winner.manifest.signature)],
    )


def _why_worse(theirs: Entry, ours: Entry, before: Inventory, after: Inventory) -> str:
    """Speed decides. Where timing cannot tell, the counts do."""
    assert theirs.candidate.latency and ours.candidate.latency
    timing = paired(theirs.candidate.latency.samples_ms, ours.candidate.latency.samples_ms)
    if timing.verdict in ("faster", "slower"):
        return "rewriting made it slower" * (timing.verdict == "slower")
    counts = [(x.traffic.bytes, x.traffic.count, x.delegates) for x in (before, after)]
    more = after.traffic.count > before.traffic.count or counts[1] > counts[0]
    return "rewriting added transposes or delegates, and no speed" * more


def _duties(signature: Signature) -> list[str]:
    """What `graphlathe.load` does around the file, and an app has to do itself."""
    notes = []
    if names := [x.name for x in signature.inputs if x.refuses_nan or x.refuses_minus_infinity]:
        notes.append(
            f"The runtime may hide a NaN or an infinity, so pass none in {', '.join(names)}."
        )
    notes += [
        f"Keep the values of {x.name} from {x.indices[0]} to {x.indices[1]}."
        for x in signature.inputs
        if x.indices
    ]
    if signature.state or signature.writes():
        notes.append(
            "The file's first outputs are the new values of what the program writes to, and "
            "written buffers are its last inputs. The manifest at its end names them."
        )
    if signature.checks:
        notes.append(
            "The file has one more output, whose flags say that the others are not valid: "
            f"{'; '.join(signature.checks)}."
        )
    return notes
