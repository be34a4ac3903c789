"""From graphs to one module, with its description and its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.fx import Node

from graphlathe.backends.native.code.machine import object_code
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.contents import Function, Kernel, Port, exported
from graphlathe.backends.native.dividing import Portion
from graphlathe.backends.native.kernels.step import Step
from graphlathe.backends.native.load import weights_memory
from graphlathe.backends.native.lowering.walk import lower, order_of
from graphlathe.backends.native.program.chains import chained
from graphlathe.backends.native.program.linking import Linked, Module
from graphlathe.backends.native.tensors.expressions import Buffer
from graphlathe.backends.native.tensors.indices import tuned
from graphlathe.bundles.traced import tensor_fields
from graphlathe.ir.nodes import is_tensor, operand, value


@dataclass
class Compiled:
    module: Module
    functions: list[Function]
    # The names of each site's options.
    sites: dict[str, list[str]]

    def object_code(self) -> bytes:
        module = self.module
        return object_code(
            module.isa, module.definitions.values(), module.declarations, exported(self.functions)
        )

    def weights(self) -> np.ndarray:
        memory = weights_memory(self.module.weight_bytes)
        self.module.pack_weights(torch.from_numpy(memory))
        return memory


def compile_all(
    portions: Sequence[Portion],
    isa: InstructionSet,
    choices: Mapping[str, int] = {},
    depth_first: bool = True,
) -> Compiled:
    compiled = Compiled(Module(isa), [], {})
    for portion in portions:
        routine = lower(portion.graph, isa, portion.symbols, choices, portion.in_place)
        compiled.sites |= routine.sites
        steps = routine.steps
        steps = chained(steps, isa, torch.get_num_threads()) if depth_first else steps
        compiled.functions.append(_describe(portion, compiled.module.add(portion.name, steps)))
    return compiled


def _describe(portion: Portion, linked: Linked) -> Function:
    graph = portion.graph
    return Function(
        name=portion.name,
        sizes=portion.sizes,
        tuned_sizes=list(map(graph.tuned, portion.symbols)),
        inputs=[_port(node) if is_tensor(node) else None for node in graph.inputs],
        outputs=[
            _port(node).model_copy(
                update={"shape": [0], "order": [0]} if at in portion.in_place else {}
            )
            for at, node in enumerate(operand(graph.output))
        ],
        in_place=portion.in_place,
        kernels=[
            Kernel(
                name=step.name,
                module=step.module,
                flops=2 * tuned(step.products),
                bytes=sum(
                    tuned(x.count) * x.type.bytes for x in kernel.buffers if _streams(step, x)
                ),
            )
            for step, kernel in zip(linked.steps, linked.kernels, strict=True)
        ],
    )


def _streams(step: Step, buffer: Buffer) -> bool:
    """A layer reads all of its weights. Of another constant, such as an embedding, it may not."""
    return step.products != 0 and buffer.home == "weight" and buffer.name != "constant"


def _port(node: Node) -> Port:
    fields = tensor_fields(value(node))
    return Port(
        name=node.name, dtype=fields["dtype"], shape=fields["shape"], order=[*order_of(node)]
    )
