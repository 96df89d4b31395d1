"""The fused float operators that ExecuTorch's Vulkan exporter writes, taken apart again."""

from collections.abc import Callable, Sequence

from delegate.ops.aten.activations import clamp
from delegate.ops.aten.binary import add, div, mul, sub
from delegate.ops.aten.casts import cast
from delegate.ops.aten.convolution_ops import convolution
from delegate.ops.aten.numbers import Value, item
from delegate.ops.aten.views import concatenate, select
from delegate.ops.ir.build import iota
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need
from delegate.ops.ir.view import merge
from delegate.schema.dtypes import DType

_LARGEST_FLOAT32 = 3.4028234663852886e38


def _limited(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """Clamps `x`. ExecuTorch's exporter writes the largest double for a missing bound."""
    low, high = (None if b is None or abs(b) > _LARGEST_FLOAT32 else b for b in (low, high))
    return x if low is None and high is None else clamp(x, low, high)


@op("et_vk.conv_with_clamp.default", "conv_with_clamp.default")
def convolution_with_clamp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    low: float | None,
    high: float | None,
) -> Tensor:
    y = convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    return _limited(y, low, high)


def _register_clamped(name: str, binary: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Registers a binary op's two fusions with clamp, which only ExecuTorch 1.0 writes."""

    @op(f"et_vk.binary_{name}_with_clamp.default")
    def clamp_after(a: Tensor, b: Tensor, low: float | None, high: float | None) -> Tensor:
        return _limited(binary(a, b), low, high)

    @op(f"et_vk.clamp_with_binary_{name}.default")
    def clamp_before(a: Tensor, low: float | None, high: float | None, b: Tensor) -> Tensor:
        return binary(_limited(a, low, high), b)


_register_clamped("add", add)
_register_clamped("sub", sub)
_register_clamped("mul", mul)
_register_clamped("div", div)


@op("et_vk.grid_priors.default")
def grid_priors(x: Tensor, stride: int, offset: float) -> Tensor:
    """The (x, y) position of each cell of the last two dims."""
    need(x.rank >= 2, "the input needs a height and a width, but it is {}", x)
    indices = [cast(iota((*x.shape[-2:], 1), dim), DType.FLOAT32) for dim in (1, 0)]
    return merge(
        concatenate([mul(add(index, offset), float(stride)) for index in indices], 2), 2, 1
    )


@op("et_vk.select_as_symint.default")
def select_as_symint(x: Tensor, dim: int, index: int) -> Value:
    need(x.dtype.is_integer, "expected integers, but found {}", x)
    return item(select(x, dim, index) if x.rank else x)
