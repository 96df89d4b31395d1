"""Lazy tensors: the nodes of the graph of primitives that every op is composed of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from delegate.ops.ir import provenance
from delegate.ops.ir.layout import Layout, Shape, dense, memory_order
from delegate.ops.ir.sizes import Expr, Real, Size, product
from delegate.schema.dtypes import DType

Scalar: TypeAlias = bool | int | float | complex | Expr | Real


@dataclass(frozen=True)
class Primitive:
    """The operation that computes a tensor. CSE merges equal primitives on the same arguments."""

    def is_fixed(self) -> bool:
        """Whether constant arguments give a constant result, which can be computed at load."""
        return True

    def is_activation(self) -> bool:
        """Whether the result comes from outside the graph, and may differ for each call."""
        return False

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        """How the result would lie in memory; row-major unless another order is cheaper."""
        return dense(shape)


class Tensor:
    __slots__ = (
        "args",
        "dtype",
        "is_constant",
        "is_roundable",
        "is_wide",
        "layout",
        "primitive",
        "shape",
        "source",
    )

    def __init__(
        self, primitive: Primitive, args: tuple[Tensor, ...], shape: Shape, dtype: DType
    ) -> None:
        self.primitive = primitive
        self.args = args
        self.shape = shape
        self.dtype = dtype
        origin = provenance.active.get()
        self.source, self.is_wide = origin.source, origin.wide
        # Whether it stems from float16 weights or from float activations. Masks, positions and
        # rotary angles do not, and are never rounded to float16.
        self.is_roundable: bool = (
            dtype is DType.FLOAT16
            or (dtype.is_float and primitive.is_activation())
            or any(arg.is_roundable for arg in args)
        )
        # The layout that it will probably have. It guides memory orders and routes, never results.
        self.layout: Layout = primitive.layout(shape, args)
        # Constants are computed once, at load.
        self.is_constant: bool = (
            primitive.is_fixed()
            and all(arg.is_constant for arg in args)
            and all(isinstance(size, int) for size in shape)
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The dims from outermost to innermost in memory."""
        return memory_order(self.layout)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Operand: TypeAlias = Tensor | Scalar
