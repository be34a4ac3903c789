"""Each stage of the compiler as text: the graph, its fused steps and the memory plan."""

from collections.abc import Iterator, Sequence

from graphlathe.backends.native.dividing import Portion
from graphlathe.backends.native.program.linking import Linked
from graphlathe.backends.native.tensors.indices import tuned


def listing(portions: Sequence[Portion], routines: Sequence[Linked]) -> str:
    pairs = zip(portions, routines, strict=True)
    return "".join(f"{line}\n" for pair in pairs for line in _lines(*pair))


def _lines(portion: Portion, linked: Linked) -> Iterator[str]:
    yield f"{portion.name}: {portion.graph.fx}"
    yield "\nSteps, each with its rows and columns of work, its buffers and its symbol:"
    for number, (step, kernel) in enumerate(zip(linked.steps, linked.kernels, strict=True)):
        grid = f"{tuned(step.rows)}x{tuned(step.columns)}"
        buffers = ", ".join(buffer.name for buffer in kernel.buffers)
        yield f"{number:5} {step.name} ({step.module}); {grid}; {buffers}; {kernel.name}"
    yield "\nThe arena, with each buffer's offset, bytes and steps:"
    for slot in linked.slots:
        yield f"{slot.offset:12} {tuned(slot.size):12} {slot.first}-{slot.last} {slot.buffer.name}"
    yield ""
