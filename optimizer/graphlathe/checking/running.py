"""Runs an exported program without touching the tensors that it stores."""

import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate

from graphlathe.ir.families import LAYER_FAMILIES, NORMS, SPATIAL, Family
from graphlathe.ir.functional import stored_tensors
from graphlathe.ir.lookups import lookups
from graphlathe.ir.nodes import arguments, aten, family, operand, operator_name, short_name
from graphlathe.ir.pins import NEED_STRIDES
from graphlathe.ir.sites import SITE_KEY, is_site
from graphlathe.support.aliases import Call
from graphlathe.support.torch_private import pytree

_QUANTIZERS = ("quantize_per_tensor", "quantize_per_token")
_SUMMING = {*LAYER_FAMILIES, *NORMS, *SPATIAL, Family.REDUCTION}


def fresh_module(program: ExportedProgram, state: Sequence[str]) -> torch.nn.Module:
    """The program as a callable with its own copy of the tensors named in `state`."""
    module = program.module()
    stored = stored_tensors(program)
    # Copied together, so that views of one buffer stay views of one buffer.
    for name, own in deepcopy({name: stored[name] for name in state if name in stored}).items():
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, own)
    return module


def own_copy(call: Call) -> Call:
    """Programs may write to their inputs."""
    copied: Call = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call)
    return copied


class Stepper(fx.Interpreter):
    """Runs a functional program node by node, timing each and watching the `sites`."""

    def __init__(
        self,
        program: ExportedProgram,
        forced: Mapping[tuple[str, str], torch.Tensor] | None = None,
        widen: Iterable[torch.dtype] = (),
        watch: bool = False,
        shake: float | None = None,
        dither: bool = False,
    ):
        """Sites read their `forced` inputs. Types in `widen` are computed as float64.

        With `shake`, each sum's terms are off by so many roundings, as in another order of adding.
        With `dither`, quantizers round up or down at random, to the nearer step more often.
        """
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._shake, self._noise = shake, torch.Generator().manual_seed(0)
        self._dither = dither
        self.seconds: dict[Node, float] = {}
        self.seen: dict[tuple[str, str], torch.Tensor] = {}
        self._program, self._forced, self._widen, self._watch = program, forced, set(widen), watch

    def results(self, leaves: Sequence[Any]) -> list[Any]:
        stored, given = stored_tensors(self._program), iter(leaves)
        specs = self._program.graph_signature.input_specs
        inputs = [stored[spec.target] if spec.target else next(given) for spec in specs]
        with torch.no_grad():
            return list(self.run(*inputs, enable_io_processing=False))

    def run_node(self, n: Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if self._watch and (site := self._site(n)):
            named = dict(zip(arguments(n), args, strict=False)) | kwargs
            return n.target(**{k: self._at_site(site, k, given) for k, given in named.items()})  # type: ignore[operator]
        if self._shake and family(n) in _SUMMING:
            args = (self._shaken(args[0], self._shake), *args[1:])
        if self._dither and short_name(n) in _QUANTIZERS:
            args = (self._dithered(args[0], args[1]), *args[1:])
        if self._widen:
            args, kwargs = map_aggregate((args, kwargs), self._widened)
        # Tracing can be wrong about strides, and then writes a view where a copy is needed.
        target = aten.reshape.default if n.target in NEED_STRIDES else n.target
        start = time.perf_counter()
        result = target(*args, **kwargs)  # type: ignore[operator]
        if isinstance(result, torch.Tensor) and result.is_cuda:
            torch.cuda.synchronize()
        self.seconds[n] = time.perf_counter() - start
        return result

    def _site(self, node: Node) -> dict[str, Any] | None:
        # A loaded program gives an operator's marks to the nodes that pick among its results.
        if self._forced is not None and not self._widen and node.target is not operator.getitem:
            found: dict[str, Any] | None = node.meta.get("custom", {}).get(SITE_KEY)
            return found
        return {"name": node.name, "orders": {}} if is_site(node) else None

    def _at_site(self, site: dict[str, Any], name: str, given: Any) -> Any:
        if not isinstance(given, torch.Tensor) or not given.is_floating_point():
            return given
        key = (site["name"], name)
        if self._forced is None:
            self.seen[key] = given
            return given
        forced = self._forced[key]
        order = site["orders"].get(name)
        given = given.clone()  # results write in place
        if order is None:
            self.seen[key] = given
            return forced.clone()
        moved = forced[(None,) * (len(order) - forced.dim())].permute(order)
        self.seen[key] = given.permute([*map(order.index, range(len(order)))]).reshape(forced.shape)
        return moved.clone()

    def _shaken(self, given: Any, roundings: float) -> Any:
        if not isinstance(given, torch.Tensor) or not given.is_floating_point():
            return given
        noise = torch.randn(given.shape, generator=self._noise).to(given.device, given.dtype)
        return given * (1 + noise * roundings * torch.finfo(given.dtype).eps)

    def _dithered(self, x: torch.Tensor, step: Any) -> torch.Tensor:
        noise = torch.rand(x.shape, generator=self._noise).to(x.device) - 0.5
        return (x + noise * step * (x != 0)).to(x.dtype)

    def _widened(self, given: Any) -> Any:
        if isinstance(given, torch.Tensor) and given.dtype in self._widen:
            return given.double()
        return torch.float64 if isinstance(given, torch.dtype) and given in self._widen else given


class Screen(Stepper):
    """Raises where a GPU would assert, which ends its use for the whole process."""

    def run_node(self, n: Node) -> Any:
        for lookup in lookups(n):
            indices, length = self.env[lookup.indices], lookup.length(self.env[lookup.table])
            if ((indices >= length) | (indices < -length * lookup.from_the_end)).any():
                raise IndexError(f"an index of {operator_name(n)} is outside its table")
        if short_name(n) == "_assert_async" and not self.env[operand(n)]:
            raise RuntimeError("one of its assertions fails")
        return super().run_node(n)
