"""Stand-ins for classes among inputs and outputs, whose modules are not imported.

A file must never choose what gets imported. A stand-in saves under the real class's name, and
gives way to the real class as soon as that is registered.
"""

import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterable
from functools import cache
from typing import Any

from graphlathe.archive import grammar, schema
from graphlathe.errors import InvalidProgram
from graphlathe.support.torch_private import pytree

_DICTS = (dict, OrderedDict)


class StandIn(OrderedDict[Any, Any]):
    """Fields can be read by key, by attribute or by position."""

    _context: Any = None

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


def provide(module: schema.GraphModule) -> None:
    """Make every container type that the program names known to torch."""
    tuples = module.get("treespec_namedtuple_fields", {})
    for call in module["module_call_graph"]:
        if signature := call.get("signature"):
            for spec in signature["in_spec"], signature["out_spec"]:
                for kind, context, _ in grammar.containers(spec):
                    if kind == "collections.namedtuple":
                        _provide_namedtuple(context, tuples.get(context))
                    elif kind not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                        _register_stand_in(kind)


def forget_parsed_specs() -> None:
    """torch caches specs by their text, which would keep a stand-in after the real class came."""
    pytree.treespec_loads.cache_clear()


def with_classes(spec: Any, value: Any) -> Any:
    """`value`, with an object for each dict that stands where `spec` has a class."""
    children = spec.children()
    if type(value) in (tuple, list) and len(value) == len(children):
        return type(value)(map(with_classes, children, value))
    names = grammar.field_names(spec.context, len(children))
    if spec.is_leaf() or type(value) not in _DICTS or not value.keys() >= set(names):
        return value
    own = {n: with_classes(child, value[n]) for n, child in zip(names, children, strict=True)}
    if spec.type in _DICTS:
        return value | own
    if any(value[name] is not None for name in value.keys() - own.keys()):
        return value
    return pytree.SUPPORTED_NODES[spec.type].unflatten_fn([*own.values()], spec.context)


def without_classes(value: Any) -> Any:
    """The reverse, for files that are read with no class imported."""
    if type(value) in (tuple, list):
        return type(value)(map(without_classes, value))
    if pytree.tree_is_leaf(value):
        return value
    children, spec = pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
    names = grammar.field_names(spec.context, len(children))
    kind = type(value) if type(value) in _DICTS else dict
    return kind(zip(names, map(without_classes, children), strict=True))


def _register_stand_in(name: str) -> None:
    home, _, short = name.rpartition(".")
    stand_in = type(short, (StandIn,), {"__module__": __name__})

    def flatten(value: StandIn) -> tuple[list[Any], Any]:
        return list(value.values()), value._context

    def flatten_with_keys(value: StandIn) -> tuple[list[Any], Any]:
        return [(pytree.MappingKey(key), item) for key, item in value.items()], value._context

    def unflatten(items: Iterable[Any], context: Any) -> Any:
        values = list(items)
        current = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
        if current is not stand_in:
            return pytree.SUPPORTED_NODES[current].unflatten_fn(values, context)
        fields = dict(zip(grammar.field_names(context, len(values)), values, strict=True))
        if real := _imported_model_output(home, short):
            return real(**fields)
        value = stand_in(fields)
        value._context = context
        return value

    pytree.register_pytree_node(
        stand_in,
        flatten,
        unflatten,
        serialized_type_name=name,
        flatten_with_keys_fn=flatten_with_keys,
    )


def _imported_model_output(home: str, name: str) -> type | None:
    """transformers 5 registers an output class only when the first instance is made."""
    base = getattr(sys.modules.get("transformers.utils.generic"), "ModelOutput", None)
    found = getattr(sys.modules.get(home), "__dict__", {}).get(name)
    return found if base and isinstance(found, type) and issubclass(found, base) else None


def _provide_namedtuple(name: str, fields: schema.NamedTupleFields | None) -> None:
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    if fields is None or (known and not pytree.is_namedtuple_class(known)):
        raise InvalidProgram(f"The program does not describe its named tuple {name[:200]!r}.")
    if known is None or known.__module__ == __name__:
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = _namedtuple(name, *fields["field_names"])


@cache
def _namedtuple(name: str, *fields: str) -> type:
    short = name.rpartition(".")[2]
    made = namedtuple(short if short.isidentifier() else "Output", fields, module=__name__)  # type: ignore[misc]
    pytree._register_namedtuple(made, serialized_type_name=name)
    return made
