"""ATen's names for convolution."""

from collections.abc import Sequence

from delegate.ops.aten.convolution import convolve
from delegate.ops.aten.transposed_convolution import transposed as convolve_transposed
from delegate.ops.aten.windows import per_axis
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need


@op("aten.convolution.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed:
        crop = [fixed(size, "the padding") for size in padding]
        return convolve_transposed(x, weight, bias, stride, crop, output_padding, dilation, groups)
    return convolve(x, weight, bias, stride, padding, dilation, groups)


@op(*(f"aten.conv{rank}d.{overload}" for rank in (1, 2, 3) for overload in ("default", "padding")))
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[Size] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    if not isinstance(padding, str):
        return convolve(x, weight, bias, stride, padding, dilation, groups)
    need(padding in ("valid", "same"), "padding must be 'valid' or 'same', not {!r}", padding)
    steps = per_axis(dilation, weight.rank - 2, "dilation")
    totals = [
        step * (taps - 1) * (padding == "same") for step, taps in zip(steps, weight.shape[2:])
    ]
    margins = [(total // 2, total - total // 2) for total in totals]
    return convolve(x, weight, bias, stride, margins, dilation, groups)
