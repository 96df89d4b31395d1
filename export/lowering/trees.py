"""Describes the nesting of inputs and outputs in a form that needs no torch."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram
from torch.nn import Module
from torch.utils._pytree import TreeSpec

from delegate.schema.graph import Tree


def tree_of(spec: TreeSpec) -> Tree:
    if spec.is_leaf():
        return Tree("leaf")
    children = tuple(tree_of(spec.child(i)) for i in range(spec.num_children))
    kind, context = spec.type, spec.context
    if kind is list:
        return Tree("list", children)
    if isinstance(context, type):  # a named tuple
        kind = context
    keys = _keys(kind, context, len(children))
    if keys is None:
        return Tree("tuple", children)
    if issubclass(kind, tuple):  # a named tuple still has to unpack as one
        return Tree("tuple", children, keys, kind.__name__)
    if issubclass(kind, Mapping) and not hasattr(kind, "__dataclass_fields__"):
        return Tree("dict", children, keys)
    absent = (Tree("none"),) * (len(keys) - len(children))
    return Tree("record", children + absent, keys, kind.__name__)


def _keys(kind: Any, context: Any, count: int) -> tuple[str | int, ...] | None:
    """The children's names, followed by those of a dataclass's fields that were None."""
    if isinstance(kind, type) and issubclass(kind, tuple):
        return getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
    if not isinstance(context, list | tuple):
        return None
    if len(context) == 2 and isinstance(context[1], list):  # a dataclass or a defaultdict
        context = context[0] + context[1] if isinstance(context[0], list) else context[1]
    elif len(context) != count:
        return None
    return tuple(key if isinstance(key, int) else str(key) for key in context)


def argument_names(program: ExportedProgram, model: Any) -> tuple[str, ...]:
    """The names of the call's args, then its keywords in the order that `model` declares them."""
    signature = program.module_call_graph[0].signature
    parameters = (signature.forward_arg_names if signature else None) or []
    args, kwargs = program.call_spec.in_spec.child(0), program.call_spec.in_spec.child(1)
    declared = (
        list(inspect.signature(model.forward).parameters) if isinstance(model, Module) else []
    )
    keywords = [name for name in declared if name in kwargs.context] + kwargs.context
    names = tuple(dict.fromkeys(parameters[: args.num_children] + keywords))
    return names if len(names) == args.num_children + kwargs.num_children else ()


def input_names(program: ExportedProgram, placeholders: list[str]) -> list[str]:
    """The flat inputs' names. Placeholders' names are mangled, so a parameter's own comes first."""
    signature = program.module_call_graph[0].signature
    parameters = signature.forward_arg_names if signature else None
    spec = program.call_spec.in_spec
    groups = [spec.child(0), spec.child(1)]
    arguments = [group.child(i) for group in groups for i in range(group.num_children)]
    if not parameters or len(parameters) != len(arguments):
        return placeholders
    names: list[str] = []
    for parameter, argument in zip(
        [*parameters[: groups[0].num_children], *groups[1].context], arguments
    ):
        flat = placeholders[len(names) : len(names) + argument.num_leaves]
        names += [parameter] if argument.is_leaf() else flat
    return names if len(set(names)) == len(names) else placeholders
