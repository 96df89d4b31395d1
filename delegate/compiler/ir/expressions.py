"""Memory, and the pointwise expressions over it that kernels load and store."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from delegate.ops.ir.layout import Layout, Runs
from delegate.ops.ir.primitives import Pointwise, Require
from delegate.ops.ir.sizes import LARGEST_SIZE, Size, ceil_div, highest
from delegate.ops.ir.tensor import Scalar
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError

# A weight is read from the file, and a constant is computed from weights at load. What a loop
# carries is to its body as a state is to a method.
Role: TypeAlias = Literal["input", "weight", "state", "carried", "host", "constant", "temporary"]


@dataclass(eq=False)
class Storage:
    role: Role
    dtype: DType  # as stored: float32 values may be kept as float16
    count: Size
    name: str = ""
    identity: object = None  # equal for the weights, constants and states that methods share
    data: memoryview | None = None
    exact: bool = False  # its bytes are read as they are, so it is never narrowed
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
    """An element of a storage; without one, the offset itself."""

    storage: Storage | None
    layout: Layout
    dtype: DType
    picks: tuple[tuple[Term, Runs], ...] = ()  # further dims, each indexed by a term
    reinterpreted: bool = False

    @property
    def children(self) -> tuple[Term, ...]:
        return tuple(index for index, _ in self.picks)

    @property
    def element(self) -> DType:
        return self.dtype if self.reinterpreted or self.storage is None else self.storage.dtype


@dataclass(eq=False)
class Uniform:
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
    primitive: Pointwise
    children: tuple[Term, ...]
    dtype: DType
    source: str = ""
    inlined: bool = False  # counts as one plain load, whatever lies beneath


Term: TypeAlias = Load | Uniform | Produced | Apply


def walk(*roots: Term) -> Iterator[Term]:
    """Every term under the roots, once."""
    seen: set[int] = set()
    stack = list(roots)
    while stack:
        term = stack.pop()
        if id(term) not in seen:
            seen.add(id(term))
            stack += term.children
            yield term


def storages(*roots: Term) -> list[Storage]:
    found = (term.storage for term in walk(*roots) if isinstance(term, Load) and term.storage)
    return list(dict.fromkeys(found))


def can_fail(term: Term) -> bool:
    return any(isinstance(t, Apply) and isinstance(t.primitive, Require) for t in walk(term))


def is_plain(term: Term) -> bool:
    """Whether the term is a view of memory and no more."""
    return isinstance(term, Load) and term.storage is not None and not term.picks


def is_cheap(root: Term) -> bool:
    """Whether computing the term again costs about as much as loading it."""
    loads: set[int] = set()
    stack, steps = [root], 0
    while stack:
        term = stack.pop()
        steps += 1
        if isinstance(term, Apply) and term.inlined:
            loads.add(id(term))
            continue
        if steps > 48 or (isinstance(term, Apply) and not term.primitive.cheap):
            return False
        if isinstance(term, Load) and term.storage:
            loads.add(id(term))
        stack += term.children
    return len(loads) <= 1


def transformed(root: Term, change: Callable[[Load], Term | None]) -> Term | None:
    """Replaces each load, whose picks are done first. None if `change` gives None for any."""
    done: dict[int, Term | None] = {}

    def visit(term: Term) -> Term | None:
        if id(term) not in done:
            done[id(term)] = rebuild(term)
        return done[id(term)]

    def rebuild(term: Term) -> Term | None:
        children = [child for child in map(visit, term.children) if child is not None]
        if len(children) < len(term.children):
            return None
        if isinstance(term, Apply):
            return Apply(term.primitive, tuple(children), term.dtype, term.source, term.inlined)
        if not isinstance(term, Load):
            return term
        picks = tuple(zip(children, (runs for _, runs in term.picks)))
        return change(Load(term.storage, term.layout, term.dtype, picks, term.reinterpreted))

    return visit(root)


def viewed(root: Term, view: Callable[[Layout], Layout | None]) -> Term | None:
    """The term under a view, which every load takes on; None if one of them cannot."""

    def change(load: Load) -> Load | None:
        layout = view(load.layout)
        if layout is None:
            return None
        load.layout = layout
        return load

    return transformed(root, change)
