"""Between a module's nested arguments and results and a method's flat ones."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from delegate.schema.errors import InputError
from delegate.schema.graph import Method, Tree
from delegate.schema.trees import count_leaves


class Record(dict[str, Any]):
    """A result with named fields, such as a ModelOutput: `r.logits`, `r["logits"]` or `r[0]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no field {name!r}; there are {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        return super().__getitem__(key)


def flat_inputs(method: Method, inputs: Any) -> Sequence[Any]:
    if isinstance(inputs, list | tuple):
        return inputs
    if not isinstance(inputs, Mapping):
        kind = type(inputs).__name__
        raise InputError(f"inputs must be a list or a dict of arrays, not one {kind}")
    names = [item.name for item in method.inputs]
    if set(inputs) != set(names):
        raise InputError(f"expected the inputs {names}, got {list(inputs)}")
    return [inputs[name] for name in names]


def output_positions(method: Method, outputs: Any) -> tuple[int, ...]:
    count = len(method.outputs)
    if not isinstance(outputs, list | tuple | range) or not all(
        isinstance(index, Integral) and -count <= int(index) < count for index in outputs
    ):
        raise InputError(f"outputs must list positions below {count}, but it is {outputs!r:.80}")
    return tuple(int(index) % count for index in outputs)


def flatten_call(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """As in Python, an argument may be passed by position or by name."""
    tree = method.input_tree
    if tree is None or len(tree.children) != 2:
        trees, names = [Tree("leaf")] * len(method.inputs), [item.name for item in method.inputs]
    else:
        positional, named = tree.children
        trees, names, first = [*positional.children, *named.children], [], 0
        for position, child in enumerate(positional.children):
            is_plain = child.kind == "leaf" and first < len(method.inputs)
            names.append(method.inputs[first].name if is_plain else f"argument {position}")
            first += count_leaves(child)
        names = [*(method.arguments[: len(names)] or names), *map(str, named.keys)]
    in_order = list(method.arguments) or names
    given = {**dict(zip(in_order, args)), **kwargs}
    if len(given) != len(args) + len(kwargs) or set(given) != set(names):
        found = f"{len(args)} by position" + (f" and {list(kwargs)}" if kwargs else "")
        raise InputError(f"expected the arguments {in_order}, got {found}")
    return [
        leaf for name, child in zip(names, trees) for leaf in _flatten(child, given[name], name)
    ]


def nest_results(method: Method, outputs: list[Any]) -> Any:
    outputs = outputs[method.mutated_inputs :]
    if method.output_tree is None or count_leaves(method.output_tree) != len(outputs):
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return _nest(method.output_tree, iter(outputs))


@lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    def reduced(result: Any) -> Any:
        """For pickle, since no module has this class."""
        return _named_result, (fields, *result)

    base = namedtuple("Result", fields, rename=True)  # type: ignore[misc]
    return type("Result", (base,), {"__slots__": (), "__reduce__": reduced})


def _named_result(fields: tuple[str, ...], *items: Any) -> Any:
    return _named_tuple(fields)(*items)


def _flatten(tree: Tree, value: Any, path: str) -> Iterator[Any]:
    if tree.kind == "leaf":
        yield value
    elif tree.kind == "none":
        if value is not None:
            raise InputError(f"{path} was None at export, but it is a {type(value).__name__}")
    elif tree.kind in ("tuple", "list"):
        if not isinstance(value, tuple | list) or len(value) != len(tree.children):
            raise InputError(f"{path} must be a {tree.kind} of {len(tree.children)} items")
        for position, (child, item) in enumerate(zip(tree.children, value)):
            yield from _flatten(child, item, f"{path}[{position}]")
    else:
        if not isinstance(value, Mapping):
            value = {k: getattr(value, str(k)) for k in tree.keys if hasattr(value, str(k))}
        if set(value) != set(tree.keys):
            raise InputError(f"{path} must have the keys {list(tree.keys)}, not {list(value)}")
        for key, child in zip(tree.keys, tree.children):
            yield from _flatten(child, value[key], f"{path}[{key!r}]")


def _nest(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind in ("leaf", "none"):
        return next(leaves) if tree.kind == "leaf" else None
    children = [_nest(child, leaves) for child in tree.children]
    if tree.kind == "tuple" and tree.keys:
        return _named_result(tuple(map(str, tree.keys)), *children)
    if tree.kind in ("tuple", "list"):
        return tuple(children) if tree.kind == "tuple" else children
    if tree.kind == "dict":
        return dict(zip(tree.keys, children))
    return Record(zip(map(str, tree.keys), children))
