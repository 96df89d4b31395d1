"""Convolution, as an implicit matmul over windows of a channels-last tensor.

The result is channels-last too, and pointwise ops keep their input's order, so a network stays in
that layout from its first convolution on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from delegate.ops.aten import binary
from delegate.ops.aten.casts import cast
from delegate.ops.aten.matmul import addmm, product_of
from delegate.ops.aten.reductions import reduce, widened
from delegate.ops.aten.windows import per_axis
from delegate.ops.ir import view
from delegate.ops.ir.build import buffered, pad
from delegate.ops.ir.layout import Layout, Shape, dense, inner_stride
from delegate.ops.ir.primitives import Composite
from delegate.ops.ir.sizes import Size, divides, last_symbol, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal, supported
from delegate.ops.kernels.depthwise import WIDEST_KERNEL, Depthwise
from delegate.schema.dtypes import DType


@dataclass(frozen=True)
class Convolution(Composite):
    """x[N, C, ...] with weight[O, C / groups, ...], plus a bias[O], in 32 bits or more."""

    stride: tuple[int, ...]
    padding: tuple[tuple[Size, Size], ...]
    dilation: tuple[int, ...]
    groups: int

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape, (0, *range(2, len(shape)), 1))

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        x, weight = (view.move(arg, 1, -1) for arg in args[:2])
        bias = args[2] if args[2:] else None
        shape = view.move(result, 1, -1).shape
        few_outputs = self.groups > 1 or shape[-1] in (1, 2, 3)  # per group, as in an image filter
        route = self._depthwise if weight.shape[-1] == 1 and few_outputs else self._product
        return view.move(view.reshape(route(x, weight, bias, shape), shape), -1, 1)

    def _windows(self, x: Tensor, kernel: Shape, shape: Shape) -> Tensor:
        """x[N, ..., C], padded already, as [N, positions..., taps..., the dims after those]."""
        for axis in reversed(range(len(kernel))):
            positions = shape[1 + axis], self.stride[axis]
            if kernel[axis] == 1:  # the view repeats no element, so pointwise work stays fused
                x = view.unsqueeze(view.restride(x, 1 + axis, 0, positions), 2 + axis)
            else:
                x = view.restride(x, 1 + axis, 0, positions, (kernel[axis], self.dilation[axis]))
        end = 1 + 2 * len(kernel)
        return view.permute(x, [0, *range(1, end, 2), *range(2, end, 2), *range(end, x.rank)])

    def _depthwise(self, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape) -> Tensor:
        kernel = weight.shape[1:-1]
        x = pad(_channels_last(x), [(0, 0), *self.padding, (0, 0)])
        weight = buffered(view.move(weight, 0, -1), half_storage=True)
        is_short = isinstance(kernel[-1], int) and kernel[-1] <= WIDEST_KERNEL
        is_plain = shape[-1] == self.groups >= 4 and x.dtype.is_float and last_symbol(kernel) < 0
        y = (self._by_depthwise_kernel if is_short and is_plain else self._by_reduction)(
            x, weight, kernel, shape
        )
        y = view.reshape(y, shape)
        return y if bias is None else binary.add(y, widened(bias))

    def _by_depthwise_kernel(
        self, x: Tensor, weight: Tensor, kernel: Shape, shape: Shape
    ) -> Tensor:
        outer = len(kernel) - 1
        lines = view.merge(self._windows(x, kernel[:-1], shape), 1 + outer, outer, 1, 1)
        weight = view.reshape(weight, (lines.shape[1], kernel[-1], self.groups))
        primitive = Depthwise(self.stride[-1], self.dilation[-1])
        return Tensor(primitive, (lines, weight), (lines.shape[0], *shape[-2:]), DType.FLOAT32)

    def _by_reduction(self, x: Tensor, weight: Tensor, kernel: Shape, shape: Shape) -> Tensor:
        windows = view.unsqueeze(self._windows(x, kernel, shape), -1)
        weight = view.reshape(weight, (*kernel, self.groups, shape[-1] // self.groups))
        taps = range(1 + len(kernel), 1 + 2 * len(kernel))
        return reduce(binary.mul(widened(windows), widened(weight)), taps, "sum")

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape) -> Tensor:
        kernel, channels, rank = weight.shape[1:-1], weight.shape[-1], x.rank - 2
        margins = [(0, 0), *self.padding]
        patches = self._reads_rows(x, kernel)
        is_stem = self.groups == 1 and product(kernel) != 1 and not divides(4, channels)
        if is_stem and not patches:
            # One copy makes every load an aligned vector with no bounds to check.
            extra = (0, -channels % 4)
            x = buffered(pad(x, [*margins, extra]), half_storage=True)
            weight = pad(weight, [*[(0, 0)] * (rank + 1), extra])
        elif not patches:
            x = pad(_channels_last(x), [*margins, (0, 0)])
        weight = with_columns_last(weight, 0)
        windows = self._windows(x, kernel, shape)
        windows = view.reshape(windows, (*windows.shape[:-1], self.groups, weight.shape[-1]))
        windows = view.move(windows, -2, 0)
        if patches:
            windows, weight = view.move(windows, -1, 2 + rank), view.move(weight, -1, 1)
        a = view.merge(windows, 1, 1 + rank, 1 + rank)
        b = view.reshape(weight, (self.groups, shape[-1] // self.groups, a.shape[2]))
        if not a.dtype.is_float:
            bias = bias and view.reshape(bias, (self.groups, 1, b.shape[1]))
            return view.move(addmm(bias, widened(a), view.move(widened(b), 1, 2)), 0, 1)
        return view.move(product_of(a, view.move(b, 1, 2), bias), 0, 1)

    def _reads_rows(self, x: Tensor, kernel: Shape) -> bool:
        """Whether a channels-first `x` is best read as it lies, as for a patch embedding."""
        unpadded = all(margins == (0, 0) for margins in self.padding)
        aligned = all(divides(4, n) for n in (kernel[-1], self.stride[-1], x.shape[-2]))
        return (
            unpadded and aligned and self.dilation[-1] == 1 and inner_stride(x.layout.dims[-2]) == 1
        )


def _channels_last(x: Tensor) -> Tensor:
    return x if inner_stride(x.layout.dims[-1]) <= 1 else buffered(x, half_storage=True)


def with_columns_last(weight: Tensor, dim: int) -> Tensor:
    """A matmul loads vectors along its columns. It packs a constant, but not a trained weight."""
    if weight.is_constant:
        return weight
    return buffered(weight, [*(other for other in weight.order if other != dim), dim])


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[Size | tuple[Size, Size]],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """An ordinary convolution over any number of axes, with or without a batch dim."""
    rank = weight.rank - 2
    need(rank > 0 and x.rank - rank in (1, 2), "cannot convolve {} with {}", x, weight)
    if x.rank == rank + 1:
        y = convolve(view.unsqueeze(x, 0), weight, bias, stride, padding, dilation, groups)
        return view.reshape(y, y.shape[1:])
    floats = all(t.dtype.is_float and t.dtype.bits <= 32 for t in (x, weight))
    integers = x.dtype.is_integer and weight.dtype is x.dtype
    supported(floats or integers, f"a convolution of {x.dtype} values is not computed")
    stride = tuple(per_axis(stride, rank, "stride"))
    dilation = tuple(per_axis(dilation, rank, "dilation"))
    need(len(padding) in (1, rank), "argument 'padding' needs 1 or {} items", rank)
    margins = tuple(p if isinstance(p, tuple) else (p, p) for p in padding) * (rank // len(padding))
    need(min(*stride, *dilation, groups) > 0, "stride, dilation and groups must be positive")
    outputs, channels = (fixed(size, "the number of channels") for size in weight.shape[:2])
    need(outputs % groups == 0, "{} channels do not make {} groups", outputs, groups)
    need_equal(x.shape[1], channels * groups, "the channels of the input and of the weight")
    x = view.reshape(x, (x.shape[0], channels * groups, *x.shape[2:]))
    shape: list[Size] = [x.shape[0], outputs]
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        room, reach = size + sum(margins[axis]), dilation[axis] * (taps - 1) + 1
        need(room >= reach, "the padded input ({}) is smaller than the kernel ({})", room, reach)
        shape.append((room - reach) // stride[axis] + 1)
    args = (x, weight) if bias is None else (x, weight, view.expand(bias, (outputs,)))
    y = Tensor(Convolution(stride, margins, dilation, groups), args, tuple(shape), widened(x).dtype)
    return cast(y, x.dtype)
