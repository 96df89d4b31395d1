"""The primitives that the compiler knows. Ops make them through `build` and `view`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Literal

from delegate.ops.ir import layout as layouts
from delegate.ops.ir.layout import Layout, Runs, Shape, dense, order_by_pace, pace
from delegate.ops.ir.sizes import Expr, Real, Size, last_symbol
from delegate.ops.ir.tensor import Primitive, Scalar, Tensor
from delegate.schema.content import Bytes


@dataclass(frozen=True)
class Stored(Primitive):
    """Row-major data that no kernel computes."""

    role: Literal["input", "weight", "state", "host"]
    name: str
    identity: object  # what makes two of them the same memory
    data: Bytes | None = field(default=None, compare=False)
    serial: int = field(default_factory=itertools.count().__next__, compare=False, repr=False)

    def is_fixed(self) -> bool:
        return self.role == "weight"

    def is_activation(self) -> bool:
        return self.role != "weight"


@dataclass(frozen=True)
class Fill(Primitive):
    value: Scalar
    text: str  # tells -0.0 from 0.0, which compare equal

    def is_fixed(self) -> bool:
        return not isinstance(self.value, Expr | Real)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2 and so on, as int32."""


@dataclass(frozen=True)
class Pointwise(Primitive):
    """A WGSL expression in a, b, c and so on, over arguments of one shape."""

    code: str
    name: str = ""  # what fusion rules know it by
    cheap: bool = False  # better computed again than stored

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        def weight(arg: Tensor) -> tuple[int, bool]:
            return sum(pace(runs) > 0 for runs in arg.layout.dims), not arg.is_constant

        return dense(shape, max(args, key=weight).order)


@dataclass(frozen=True)
class Require(Pointwise):
    """Passes its first argument on, and fails the call where its second is false."""

    message: str = ""


@dataclass(frozen=True)
class Take(Primitive):
    """Indexes the leading dims of its first argument with the others."""

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        source, *indices = args
        paces = [pace(runs) for runs in source.layout.dims[len(indices) :]]
        for runs, index in zip(source.layout.dims, indices):
            for dim, varies in enumerate(index.layout.dims):
                if pace(varies) and not paces[dim]:
                    paces[dim] = pace(runs)
        return dense(shape, order_by_pace(paces))


@dataclass(frozen=True)
class View(Primitive):
    def apply(self, layout: Layout, shape: Shape) -> Layout | None:
        """The layout of the view, whose shape is `shape`; None if it takes a copy."""
        raise NotImplementedError

    def repeats(self) -> bool:
        """Whether the view may show an element more than once, or stray outside."""
        return False

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return self.apply(args[0].layout, shape) or dense(shape)


@dataclass(frozen=True)
class Reshape(View):
    def apply(self, layout: Layout, shape: Shape) -> Layout | None:
        return layouts.reshaped(layout, shape)


@dataclass(frozen=True)
class Permute(View):
    order: tuple[int, ...]

    def apply(self, layout: Layout, shape: Shape) -> Layout:
        return layouts.permuted(layout, self.order)


@dataclass(frozen=True)
class Expand(View):
    def apply(self, layout: Layout, shape: Shape) -> Layout:
        return layouts.expanded(layout, shape)

    def repeats(self) -> bool:
        return True


@dataclass(frozen=True)
class Restride(View):
    dim: int
    start: Size
    axes: Runs
    strays: bool

    def apply(self, layout: Layout, shape: Shape) -> Layout | None:
        return layouts.restrided(layout, self.dim, self.start, self.axes)

    def repeats(self) -> bool:
        return self.strays or len(self.axes) > 1

    def is_fixed(self) -> bool:
        return last_symbol([self.start, *(step for _, step in self.axes)]) < 0


@dataclass(frozen=True)
class Buffered(Primitive):
    """Its argument, in memory, with the dims in this order."""

    order: tuple[int, ...]
    half_storage: bool = False  # may be kept as f16, if the program's precision allows

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, self.order)


@dataclass(frozen=True)
class Inline(Primitive):
    """Its argument, computed again by each reader and never stored."""

    def is_fixed(self) -> bool:
        return False

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return args[0].layout


@dataclass(frozen=True)
class Reinterpret(Primitive):
    """The row-major bytes of its argument, as another dtype."""


@dataclass(frozen=True)
class Assemble(Primitive):
    """Its arguments, written in turn. Each has a (start, step) for every dim."""

    places: tuple[tuple[tuple[Size, Size], ...], ...]

    def is_fixed(self) -> bool:
        return last_symbol(n for place in self.places for pair in place for n in pair) < 0

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        varying = (arg for arg in args if not arg.is_constant)
        return dense(shape, next(varying, args[0]).order)


@dataclass(frozen=True)
class Composite(Primitive):
    """Stays whole while fusion rules look at the graph, and is then replaced by `expand`."""

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, args[0].order)

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        raise NotImplementedError
