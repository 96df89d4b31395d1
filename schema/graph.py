"""A program as the readers deliver it and the writer takes it: one graph for each method.

Nothing here remembers how a file was split into delegates and kernel calls.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from delegate.schema.content import Bytes
from delegate.schema.dtypes import DType


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor or a run-time number: an index into `Method.values`."""

    id: int


# Numbers keep the tag that they had in the file; ops read them by their declared type.
Argument: TypeAlias = "bool | int | float | complex | str | DType | Ref | Block | Arguments | None"
Arguments: TypeAlias = "tuple[Argument, ...]"

# A number, a symbol's name, or (operator, *operands). The operators are add, mul, floordiv, mod,
# min, max, pow, eq, ne, lt, le, and, or, not.
Formula: TypeAlias = "int | str | tuple[Formula, ...]"


@dataclass(frozen=True, slots=True)
class Symbol:
    """A size that varies between calls."""

    low: int
    high: int | None  # None: no declared maximum
    example: int


@dataclass(frozen=True, slots=True)
class TensorInfo:
    dtype: DType
    # The upper bounds; the example's size where a dim has none.
    shape: tuple[int, ...]
    # Row-major bytes of a constant, or of a state's initial value (None: zeros).
    data: Bytes | None = None
    # Given for inputs and kernel-call results whose shape varies. None as an item: the dim may
    # be anything up to its bound.
    sizes: tuple[Formula | None, ...] | None = None
    # Under fp16: the call that makes it meets values that float16 would spoil.
    wide: bool = False


@dataclass(frozen=True, slots=True)
class NumberInfo:
    """A number known only at run time, such as a SymInt."""

    kind: Literal["int", "float", "bool"] = "int"
    formula: Formula | None = None  # given for inputs that are tied to a symbol


@dataclass(frozen=True, slots=True)
class Node:
    """One call. Nodes run in order, and one may assign a value again."""

    # The functional overload, as in "aten.add.Tensor", "et_vk.rms_norm.default" or "floordiv".
    name: str
    # Every schema argument in order, keyword-only ones included.
    args: Arguments
    outputs: tuple[Ref, ...]
    # A kernel call may run on the host, if the GPU lacks it; a delegate's node may not.
    kernel_call: bool = False


@dataclass(frozen=True, slots=True)
class Block:
    """A branch or a loop body: an argument of "cond" or "while_loop", over the method's values."""

    inputs: tuple[Ref, ...]
    nodes: tuple[Node, ...]
    outputs: Arguments


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    value: Argument  # anything but a Ref was fixed at export
    # Under fp16: a call in which all of this input is smaller runs in float32. None: the default.
    floor: float | None = None


@dataclass(frozen=True, slots=True)
class State:
    """A tensor that lasts between calls. Methods that name the same state share it."""

    name: str
    value: Ref  # holds the state when a call starts
    update: Ref  # holds the new state when the call ends; may be `value`, assigned again
    aliases: tuple[str, ...] = ()  # its other names, such as a tied weight's


@dataclass(frozen=True, slots=True)
class Tree:
    """How flat inputs or outputs nest."""

    kind: Literal["leaf", "none", "tuple", "list", "dict", "record"]  # record: named fields
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    name: str = ""  # a record's class name


@dataclass(slots=True)
class Method:
    name: str
    values: list[TensorInfo | NumberInfo]
    nodes: list[Node]
    inputs: list[Input]
    outputs: list[Argument]
    states: list[State] = field(default_factory=list)
    symbols: dict[str, Symbol] = field(default_factory=dict)
    guards: list[Formula] = field(default_factory=list)  # what export assumed of the symbols
    mutated_inputs: int = 0  # how many leading outputs are not part of `output_tree`
    input_tree: Tree | None = None  # a tuple of (args, kwargs)
    output_tree: Tree | None = None
    precision: Literal["fp32", "fp16"] = "fp32"  # fp16: float32 values may be stored as f16
    # The names of `input_tree`'s args and kwargs, in the order of the module's signature, if known.
    arguments: tuple[str, ...] = ()
    random_state: tuple[int, ...] = ()  # where the program's random stream resumes, if it is saved
