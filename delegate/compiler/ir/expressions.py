"""Memory, and the pointwise expressions over it that kernels load and store."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from delegate.ops.ir.layout import Layout, Runs
from delegate.ops.ir.primitives import Pointwise, Require
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, ceil_div, highest
from delegate.ops.ir.tensor import Scalar
from delegate.schema.content import Bytes
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError

# A "weight" is read from the file, and a "constant" is computed from weights at load. "carried" is
# a loop-carried value, and "host" the result of a host call.
Role: TypeAlias = Literal["input", "weight", "state", "carried", "host", "constant", "temporary"]


@dataclass(eq=False)
class Storage:
    """The memory of one tensor, before it is assigned to buffers."""

    role: Role
    dtype: DType  # as stored: float32 values may be kept as float16
    count: Size
    name: str = ""
    identity: object = None  # equal for the weights, constants and states that methods share
    data: Bytes | None = None
    exact: bool = False  # never stored as float16: its bytes are read as they are, or lack range
    reserve: int = 0  # the fewest elements to allocate

    @property
    def nbytes(self) -> Size:
        return ceil_div(self.count * self.dtype.bits, 8)

    def most_parts(self, part_bytes: int) -> int:
        """How many buffers hold it at its largest."""
        return -(-highest(self.nbytes) // part_bytes) or 1

    @property
    def is_updated(self) -> bool:
        return self.role in ("state", "carried")

    @property
    def is_lasting(self) -> bool:
        return self.role in ("weight", "constant", "state")

    @property
    def key(self) -> object:
        """Equal for the weights, constants and states of several plans that are the same memory."""
        return self.identity, self.dtype


def check_count(storage: Storage, count: int) -> None:
    """Kernels index with 32 bits."""
    if count > LARGEST_SIZE:
        raise UnsupportedError(f"{storage.name}: {count:,} elements are over {LARGEST_SIZE:,}")


@dataclass(eq=False)
class Load:
    """Reads a storage through a layout. With no storage it gives the offset itself, as for iota."""

    storage: Storage | None
    layout: Layout
    dtype: DType
    gathers: tuple[tuple[FusedExpr, Runs], ...] = ()  # each gathered dim's index and runs
    reinterpreted: bool = False

    @property
    def children(self) -> tuple[FusedExpr, ...]:
        return tuple(index for index, _ in self.gathers)

    @property
    def is_rounded(self) -> bool:
        """Whether the values are float32, and the storage keeps them as float16."""
        return self.dtype is DType.FLOAT32 and self.element is DType.FLOAT16

    @property
    def element(self) -> DType:
        return self.dtype if self.reinterpreted or self.storage is None else self.storage.dtype


@dataclass(eq=False)
class Uniform:
    """One value for every element: a literal, or a shader parameter."""

    value: Scalar
    dtype: DType
    children: tuple[()] = ()


@dataclass(eq=False)
class Produced:
    """In an epilogue, the value that the kernel stores."""

    dtype: DType
    children: tuple[()] = ()


@dataclass(eq=False)
class Apply:
    """A pointwise op on other expressions."""

    primitive: Pointwise
    children: tuple[FusedExpr, ...]
    dtype: DType
    source: str = ""
    inlined: bool = False  # from `build.inline`: `is_cheap` counts it as one load


FusedExpr: TypeAlias = Load | Uniform | Produced | Apply


def walk(*roots: FusedExpr) -> Iterator[FusedExpr]:
    """Every expression under the roots, once."""
    seen: set[int] = set()
    stack = list(roots)
    while stack:
        expr = stack.pop()
        if id(expr) not in seen:
            seen.add(id(expr))
            stack += expr.children
            yield expr


def storages(*roots: FusedExpr) -> list[Storage]:
    found = (expr.storage for expr in walk(*roots) if isinstance(expr, Load) and expr.storage)
    return list(dict.fromkeys(found))


def can_fail(expr: FusedExpr) -> bool:
    return any(isinstance(t, Apply) and isinstance(t.primitive, Require) for t in walk(expr))


def is_plain(expr: FusedExpr) -> bool:
    """Whether the expression is a view of memory and no more."""
    return isinstance(expr, Load) and expr.storage is not None and not expr.gathers


def is_half(expr: FusedExpr) -> bool:
    """Whether the values are float16 from memory, at most widened or padded with zeros."""
    if not isinstance(expr, Apply):
        return isinstance(expr, Load) and expr.element is DType.FLOAT16
    name, (values, *rest) = expr.primitive.name, expr.children
    pads = name == "pad" and isinstance(rest[0], Uniform) and repr(rest[0].value) in ("0", "0.0")
    return (pads or (name == "cast" and expr.dtype is DType.FLOAT32)) and is_half(values)


def is_cheap(root: FusedExpr) -> bool:
    """Whether computing the expression again costs about as much as loading it."""
    loads: set[int] = set()
    stack, steps = [root], 0
    while stack:
        expr = stack.pop()
        steps += 1
        if isinstance(expr, Apply) and expr.inlined:
            loads.add(id(expr))
            continue
        if steps > 48 or (isinstance(expr, Apply) and not expr.primitive.cheap):
            return False
        if isinstance(expr, Load) and expr.storage:
            loads.add(id(expr))
        stack += expr.children
    return len(loads) <= 1


def transformed(root: FusedExpr, change: Callable[[Load], FusedExpr | None]) -> FusedExpr | None:
    """Replaces each load by `change(load)`, gather indices first. None if any change is None."""
    done: dict[int, FusedExpr | None] = {}

    def visit(expr: FusedExpr) -> FusedExpr | None:
        if id(expr) not in done:
            done[id(expr)] = rebuild(expr)
        return done[id(expr)]

    def rebuild(expr: FusedExpr) -> FusedExpr | None:
        children = [child for child in map(visit, expr.children) if child is not None]
        if len(children) < len(expr.children):
            return None
        if isinstance(expr, Apply):
            return Apply(expr.primitive, tuple(children), expr.dtype, expr.source, expr.inlined)
        if not isinstance(expr, Load):
            return expr
        gathers = tuple(zip(children, (runs for _, runs in expr.gathers)))
        return change(Load(expr.storage, expr.layout, expr.dtype, gathers, expr.reinterpreted))

    return visit(root)


def viewed(root: FusedExpr, view: Callable[[Layout], Layout | None]) -> FusedExpr | None:
    """Pushes a view down into every load of the expression. None if a load cannot express it."""

    def change(load: Load) -> Load | None:
        layout = view(load.layout)
        if layout is None:
            return None
        load.layout = layout
        return load

    return transformed(root, change)
