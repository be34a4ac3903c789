"""Calls a program, whole or step by step, and notes all that can be seen of the call."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from graphlathe.checking.compare import Observation, moving_strides
from graphlathe.checking.running import Stepper, fresh_module, own_copy
from graphlathe.ir import calls
from graphlathe.ir.functional import state_names
from graphlathe.report import InterfaceChange
from graphlathe.support.aliases import Call
from graphlathe.support.torch_private import pytree

Changes = Sequence[InterfaceChange]


class Observer:
    def __init__(self, upload: ExportedProgram, functional: ExportedProgram) -> None:
        self.upload, self.functional = upload, functional
        self.state = state_names(functional, among=upload)
        self._buffers = state_names(functional)
        self._stateless = None if self.state else upload.module()

    def upload_module(self) -> Callable[..., Any]:
        """The upload, with its buffers as they were saved."""
        return self._stateless or fresh_module(self.upload, self.state)

    def state_of(self, run: Callable[..., Any]) -> list[torch.Tensor]:
        """The buffers that calls of a module, or of a loaded bundle, write."""
        if isinstance(run, torch.fx.GraphModule):
            return [operator.attrgetter(name)(run) for name in self._buffers]
        return list(getattr(run, "state", ()))

    def written_inputs(self, call: Call) -> list[torch.Tensor]:
        written = self.functional.graph_signature.user_inputs_to_mutate.values()
        return [leaf for name, leaf in self._named(call) if name in written]

    def observe(
        self, run: Callable[..., Any], call: Call, seed: int, changes: Changes = ()
    ) -> Observation:
        args, kwargs = given = calls.convert_inputs(self.upload, changes, own_copy(call))
        with _seeded(seed), torch.no_grad():
            leaves, structure = pytree.tree_flatten(run(*args, **kwargs))
        leaves = calls.restore_outputs(changes, leaves)
        values = {f"output{index}": leaf for index, leaf in enumerate(leaves)}
        strides = {name: moving_strides(leaf) for name, leaf in values.items()}
        changed = {change.tensor for change in changes}
        values |= {f"input {n}": leaf for n, leaf in self._named(given) if n not in changed}
        if isinstance(run, torch.fx.GraphModule):
            buffers = zip(self._buffers, self.state_of(run), strict=True)
            values |= {f"buffer {name}": buffer for name, buffer in buffers}
        first: dict[int, str] = {}
        aliases = {
            name: first.setdefault(leaf.untyped_storage().data_ptr(), name)
            for name, leaf in values.items()
            if isinstance(leaf, torch.Tensor) and leaf.numel()
        }
        if self.state:
            values = pytree.tree_map_only(torch.Tensor, torch.clone, values)
        return Observation(structure, values, strides, aliases)

    def step(
        self, stepper: Stepper, call: Call, seed: int, changes: Changes = ()
    ) -> dict[str, Any]:
        """The values that `observe` names, and the inputs of the sites that `stepper` watches."""
        call = calls.convert_inputs(self.upload, changes, own_copy(call))
        with _seeded(seed):
            results = stepper.results(calls.flatten_call(self.upload, call)[0])
        values, outputs = {}, []
        for spec, result in zip(self.functional.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            else:
                kind = "input" if spec.kind == OutputKind.USER_INPUT_MUTATION else "buffer"
                values[f"{kind} {spec.target}"] = result
        restored = calls.restore_outputs(changes, outputs)
        values |= {f"output{place}": leaf for place, leaf in enumerate(restored)}
        return values | {f"the {arg} of {site}": x for (site, arg), x in stepper.seen.items()}

    def _named(self, call: Call) -> Iterator[tuple[str, Any]]:
        leaves = calls.flatten_call(self.upload, call)[0]
        return zip(calls.input_names(self.functional), leaves, strict=True)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield
