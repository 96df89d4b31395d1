"""The record: JSON, stored as named data, that holds what ExecuTorch's formats lack.

Readers ignore keys that they do not know. A change that an older reader must not ignore raises
the version.
"""

import json
from typing import Any, TypeVar

from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError
from delegate.schema.graph import Formula, Symbol, Tree
from delegate.schema.limits import check_depth

FORMAT_VERSION = 1
BACKEND = "DelegateWgpuBackend"
RECORD_KEY = "delegate.record"
CHECKSUM_KEY = "delegate.checksum"  # the SHA-256 of every byte of the file before it

_OPERAND_COUNTS = {"not": 1} | dict.fromkeys(("floordiv", "mod", "pow", "eq", "ne", "lt", "le"), 2)
_VARIADIC = ("add", "mul", "min", "max", "and", "or")
_TREE_KINDS = ("leaf", "none", "tuple", "list", "dict", "record")

T = TypeVar("T")


def expect(item: object, kind: type[T], what: str) -> T:
    if type(item) is not kind or (isinstance(item, int) and not -(2**63) <= item < 2**63):
        raise FormatError(f"the record's {what} should be of type {kind.__name__}")
    return item


def entry(item: object, key: str, kind: type[T], default: T | None = None) -> T:
    return expect(expect(item, dict, f"holder of `{key}`").get(key, default), kind, f"`{key}`")


def choice(item: object, key: str, options: tuple[str, ...], default: str | None = None) -> Any:
    chosen = entry(item, key, str, default)
    if chosen not in options:
        raise FormatError(f"the record's `{key}` has the unknown value {chosen[:40]!r}")
    return chosen


def dump_record(methods: list[dict[str, Any]]) -> bytes:
    record = {"version": FORMAT_VERSION, "methods": methods}
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode()


def load_record(content: memoryview) -> list[Any]:
    """The entry of each method, in the order of the plans."""
    try:
        record = json.loads(str(content, "utf-8"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the record is damaged: {error}") from None
    version = entry(record, "version", int)
    if version != FORMAT_VERSION:
        raise FormatError(
            f"the file has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}: upgrade delegate, or export the model again"
        )
    return entry(record, "methods", list)


def load_dtype(item: object, key: str) -> DType:
    return DType(choice(item, key, tuple(dtype.value for dtype in DType)))


def load_random_state(words: list[Any]) -> tuple[int, ...]:
    """A Mersenne Twister's 624 words and its position in them, or nothing."""
    fits = all(0 <= expect(word, int, "random state") < 2**32 for word in words)
    if words and not (fits and len(words) == 625 and words[-1] <= 624):
        raise FormatError("the record's random state is damaged")
    return tuple(words)


def dump_symbol(symbol: Symbol) -> dict[str, Any]:
    return {"low": symbol.low, "high": symbol.high, "example": symbol.example}


def load_symbol(item: Any) -> Symbol:
    low, example = entry(item, "low", int), entry(item, "example", int)
    high = None if item.get("high") is None else entry(item, "high", int)
    if high is not None and high < low:
        raise FormatError(f"a symbol's range [{low}, {high}] is empty")
    return Symbol(low, high, example)


def load_formula(item: object, symbols: dict[str, Symbol], depth: int = 0) -> Formula:
    check_depth(depth, "formulas")
    if isinstance(item, str):
        if item not in symbols:
            raise FormatError(f"a formula names the unknown symbol {item[:40]!r}")
        return item
    if not isinstance(item, list) or not item:
        return item if isinstance(item, bool) else expect(item, int, "formula")
    operator, count = expect(item[0], str, "operator"), len(item) - 1
    if count != _OPERAND_COUNTS.get(operator) and not (operator in _VARIADIC and count):
        raise FormatError(f"a formula applies {operator[:40]!r} to {count} operands")
    return (operator, *(load_formula(operand, symbols, depth + 1) for operand in item[1:]))


def dump_tree(tree: Tree) -> dict[str, Any]:
    children = [dump_tree(child) for child in tree.children]
    fields = {"kind": tree.kind, "children": children, "keys": tree.keys, "name": tree.name}
    return {key: field for key, field in fields.items() if field}


def load_tree(item: object, depth: int = 0) -> Tree:
    check_depth(depth, "inputs or outputs")
    kind = choice(item, "kind", _TREE_KINDS)
    children = tuple(load_tree(child, depth + 1) for child in entry(item, "children", list, []))
    keys = entry(item, "keys", list, [])
    allowed = (str, int) if kind == "dict" else (str,)
    has_keys = kind in ("dict", "record") or (kind == "tuple" and keys)  # as a named tuple has
    key_count = len(children) if has_keys else 0
    if (
        not all(isinstance(key, allowed) for key in keys)
        or not len(set(keys)) == len(keys) == key_count
        or (kind in ("leaf", "none") and children)
    ):
        raise FormatError(f"the record has a {kind} whose keys and children do not agree")
    return Tree(kind, children, tuple(keys), entry(item, "name", str, ""))
