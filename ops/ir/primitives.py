"""The primitives that the compiler knows. Ops make them through `build` and `view`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Literal

from delegate.ops.ir import layout as layouts
from delegate.ops.ir.layout import Layout, Runs, Shape, dense, inner_stride, order_by_stride
from delegate.ops.ir.sizes import Expr, Real, Size, last_symbol
from delegate.ops.ir.tensor import Primitive, Scalar, Tensor
from delegate.schema.content import Bytes


@dataclass(frozen=True)
class Stored(Primitive):
    """A leaf of the graph: row-major data that comes from the caller, the file or a host call."""

    role: Literal["input", "weight", "state", "host"]
    name: str
    identity: object  # equal for two leaves that are the same memory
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
    name: str = ""  # the name that rewrite rules match, and that dumps show
    cheap: bool = False  # each reader recomputes it, which costs less than storing it

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        def weight(arg: Tensor) -> tuple[int, bool]:
            return sum(inner_stride(runs) > 0 for runs in arg.layout.dims), not arg.is_constant

        return dense(shape, max(args, key=weight).order)


@dataclass(frozen=True)
class Require(Pointwise):
    """Passes its first argument on, and fails the call where its second is false."""

    message: str = ""


@dataclass(frozen=True)
class UnlessFailed(Pointwise):
    """Its first argument, or its second if an earlier dispatch has failed the call."""

    code: str = "select(a, b, failure.z != 0u)"
    name: str = "unless_failed"


@dataclass(frozen=True)
class Take(Primitive):
    """A gather: indexes the leading dims of its first argument with the others."""

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        source, *indices = args
        strides = [inner_stride(runs) for runs in source.layout.dims[len(indices) :]]
        for runs, index in zip(source.layout.dims, indices):
            for dim, varies in enumerate(index.layout.dims):
                if inner_stride(varies) and not strides[dim]:
                    strides[dim] = inner_stride(runs)
        return dense(shape, order_by_stride(strides))


@dataclass(frozen=True)
class Put(Primitive):
    """The inverse of `Take`: its first argument, with the second written where the others index
    the leading dims."""


@dataclass(frozen=True)
class View(Primitive):
    def apply(self, layout: Layout, shape: Shape) -> Layout | None:
        """The layout of the view, whose shape is `shape`; None if it takes a copy."""
        raise NotImplementedError

    def repeats(self) -> bool:
        """Whether the view may read an element more than once, or read out of bounds."""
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
    """A strided view of one dim: a slice, a flip or a sliding window. See `view.restride`."""

    dim: int
    start: Size
    axes: Runs
    overreads: bool

    def apply(self, layout: Layout, shape: Shape) -> Layout | None:
        return layouts.restrided(layout, self.dim, self.start, self.axes)

    def repeats(self) -> bool:
        return self.overreads or len(self.axes) > 1

    def is_fixed(self) -> bool:
        return last_symbol([self.start, *(step for _, step in self.axes)]) < 0


@dataclass(frozen=True)
class Buffered(Primitive):
    """Forces its argument into memory, with the dims in `order`."""

    order: tuple[int, ...]
    half_storage: bool = False  # may be kept as f16, if the program's precision allows

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, self.order)


@dataclass(frozen=True)
class Inline(Primitive):
    """Forbids storing its argument: each reader recomputes it."""

    def is_fixed(self) -> bool:
        return False

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return args[0].layout


@dataclass(frozen=True)
class Reinterpret(Primitive):
    """The row-major bytes of its argument, as another dtype."""


@dataclass(frozen=True)
class Assemble(Primitive):
    """Writes its arguments in turn into one buffer, as for cat and slice_scatter. Each has a
    (start, step) for every dim."""

    places: tuple[tuple[tuple[Size, Size], ...], ...]

    def is_fixed(self) -> bool:
        return last_symbol(n for place in self.places for pair in place for n in pair) < 0

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        varying = (arg for arg in args if not arg.is_constant)
        return dense(shape, next(varying, args[0]).order)


@dataclass(frozen=True)
class FinalState(Primitive):
    """The state as a kernel that `carries_first` leaves it. Its argument is the kernel's result."""


@dataclass(frozen=True)
class Composite(Primitive):
    """A high-level op that rewrite rules can match. After the rules, `expand` lowers it."""

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, args[0].order)

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        raise NotImplementedError
