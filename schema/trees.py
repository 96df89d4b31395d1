"""How a method's inputs and outputs nest."""

import json
from typing import Any

from delegate.schema.graph import Tree
from delegate.schema.limits import check_depth


def count_leaves(tree: Tree) -> int:
    return 1 if tree.kind == "leaf" else sum(map(count_leaves, tree.children))


def is_call_tree(tree: Tree) -> bool:
    """Whether this is a tuple of (args, kwargs)."""
    kinds = [child.kind for child in tree.children]
    return tree.kind == "tuple" and kinds in (["tuple", "dict"], ["list", "dict"])


def are_arguments_of(call: Tree, names: list[str]) -> bool:
    """Whether these are a name for each of the call's args, then its keywords in any order."""
    args, kwargs = call.children
    is_whole = len(set(names)) == len(names) == len(args.children) + len(kwargs.children)
    return is_whole and set(names[len(args.children) :]) == set(kwargs.keys)


def input_names(tree: Tree | None, count: int) -> list[str]:
    """Keyword inputs have their names; ExecuTorch keeps none for the others."""
    names = [f"input_{index}" for index in range(count)]
    if tree is not None:
        args, kwargs = tree.children
        position = count_leaves(args)
        for key, child in zip(kwargs.keys, kwargs.children):
            if child.kind == "leaf":
                names[position] = str(key)
            position += count_leaves(child)
    return names


def parse_pytree(spec: str) -> Tree | None:
    """Reads PyTorch's serialized form. Without it a method still runs, on flat values."""
    try:
        _, root = json.loads(spec)
        return _convert(root, 0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _convert(node: Any, depth: int) -> Tree:
    check_depth(depth, "inputs or outputs")
    kind = node["type"]
    if kind is None:
        return Tree("leaf")
    children = tuple(_convert(child, depth + 1) for child in node["children_spec"])
    if kind == "builtins.list":
        return Tree("list", children)
    is_dict = kind in ("builtins.dict", "collections.OrderedDict")
    keys = _keys(node["context"], (str, int) if is_dict else (str,))
    if keys is None or len(keys) != len(children):
        return Tree("tuple", children)
    if is_dict:
        return Tree("dict", children, keys)
    return Tree("record", children, keys, kind.rpartition(".")[2])


def _keys(context: Any, allowed: tuple[type, ...]) -> tuple[Any, ...] | None:
    try:
        keys = json.loads(context)
    except (ValueError, TypeError):
        return None
    if not isinstance(keys, list):
        return None
    if keys and isinstance(keys[0], list):  # a dataclass: the fields with values, then the rest
        keys = keys[0]
    if not all(isinstance(key, allowed) for key in keys):
        return None
    return tuple(dict.fromkeys(keys))
