"""ExecuTorch's `q8ta` family: int8 activations with one scale and zero point for each tensor.

Each op decodes its operands as it loads them, computes in float32, and rounds as it stores.
"""

from collections.abc import Sequence

from delegate.ops.aten.activations import clamp
from delegate.ops.aten.binary import add
from delegate.ops.aten.casts import cast
from delegate.ops.aten.convolution_ops import convolution
from delegate.ops.aten.rearrange import pixel_shuffle
from delegate.ops.executorch.quantized_values import F32, dequantize, quantize
from delegate.ops.executorch.quantized_weights import linear_by_channel, matrix_shape, unpadded
from delegate.ops.ir.arguments import Ignored
from delegate.ops.ir.build import buffered
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need
from delegate.ops.ir.view import merge, permute, reshape


def _decoded(x: Tensor, scale: float, zero: int) -> Tensor:
    """Dequantizes an operand. One that arrives as floats is quantized first."""
    codes = buffered(quantize(x, scale, zero), x.order) if x.dtype.is_float else x
    return dequantize(codes, scale, zero)


def _encoded(y: Tensor, scale: float, zero: int, activation: str = "none") -> Tensor:
    need(activation in ("none", "relu"), "the activation {!r} is unknown", activation[:40])
    return quantize(clamp(y, 0.0) if activation == "relu" else y, scale, zero)


@op("et_vk.linear_q8ta_q8csw.default")
def linear_to_float(
    x: Tensor,
    x_scale: float,
    x_zero: int,
    codes: Tensor,
    sums: Ignored,
    scales: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    return linear_by_channel(_decoded(x, x_scale, x_zero), codes, scales, bias)


@op("et_vk.q8ta_linear.default", "et_vk.q8ta_linear_gemv.default")
def linear(
    x: Tensor,
    x_scale: float,
    x_zero: int,
    codes: Tensor,
    sums: Ignored,
    scales: Tensor,
    y_scale: float,
    y_zero: int,
    bias: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    y = linear_to_float(x, x_scale, x_zero, codes, sums, scales, bias)
    return _encoded(y, y_scale, y_zero, activation)


def _filters(
    x: Tensor, codes: Tensor, scales: Tensor, kernel: Sequence[int], groups: int
) -> Tensor:
    """The decoded weight as [N, C / groups, height, width]. Files keep the channels innermost."""
    need(x.rank == 4, "the input must have rank 4, but it is {}", x)
    need(len(kernel) == 2 and min(kernel) > 0, "the kernel size {} is not valid", kernel)
    need(groups > 0, "the number of groups must be positive, but it is {}", groups)
    channels = fixed(x.shape[1], "the number of channels") // groups
    if codes.rank == 3:  # depthwise: [height, width, N]
        codes = merge(permute(unpadded(codes, *kernel, groups), (2, 0, 1)), 1, 2)
    count = matrix_shape(codes)[0]
    codes = reshape(
        unpadded(codes, count, kernel[0] * kernel[1] * channels), (count, *kernel, channels)
    )
    codes = buffered(permute(codes, (0, 3, 1, 2)), (2, 3, 1, 0))  # kernels load vectors along N
    return dequantize(codes, reshape(unpadded(scales, count), (count, 1, 1, 1)))


def _bias(bias: Tensor | None, filters: Tensor) -> Tensor | None:
    return None if bias is None else cast(unpadded(bias, filters.shape[0]), F32)


@op("et_vk.conv2d_q8ta_q8csw.default")
def convolution_to_float(
    x: Tensor,
    x_scale: float,
    x_zero: int,
    codes: Tensor,
    sums: Ignored,
    scales: Tensor,
    bias: Tensor | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    filters = _filters(x, codes, scales, kernel, groups)
    x, bias = _decoded(x, x_scale, x_zero), _bias(bias, filters)
    return convolution(x, filters, bias, stride, padding, dilation, False, (0, 0), groups)


@op(*(f"et_vk.q8ta_conv2d{form}.default" for form in ("", "_pw", "_dw")))
@op("et_vk.conv2d_q8ta_q8csw_q8to.default", "et_vk.conv2d_q8ta_q8csw_q8to_dw.default")
def conv2d(
    x: Tensor,
    x_scale: float,
    x_zero: int,
    codes: Tensor,
    sums: Ignored,
    scales: Tensor,
    y_scale: float,
    y_zero: int,
    bias: Tensor | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str = "none",
) -> Tensor:
    window = (kernel, stride, padding, dilation, groups)
    y = convolution_to_float(x, x_scale, x_zero, codes, sums, scales, bias, *window)
    return _encoded(y, y_scale, y_zero, activation)


@op("et_vk.q8ta_conv2d_transposed.default")
def conv2d_transposed(
    x: Tensor,
    x_scale: float,
    x_zero: int,
    codes: Tensor,
    sums: Ignored,
    scales: Tensor,
    y_scale: float,
    y_zero: int,
    bias: Tensor | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str = "none",
) -> Tensor:
    filters = _filters(x, codes, scales, kernel, groups)
    count, channels = filters.shape[:2]
    need(count % groups == 0, "{} groups do not divide {} channels", groups, count)
    grouped = reshape(filters, (groups, count // groups, channels, *kernel))
    weight = merge(permute(grouped, (0, 2, 1, 3, 4)), 2, 1, 1, 1)
    x, bias = _decoded(x, x_scale, x_zero), _bias(bias, filters)
    y = convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)
    return _encoded(y, y_scale, y_zero, activation)


@op("et_vk.q8ta_add.default", "et_vk.add_q8ta_q8ta_q8to.default")
def add_codes(
    a: Tensor,
    b: Tensor,
    a_scale: float,
    a_zero: int,
    b_scale: float,
    b_zero: int,
    y_scale: float,
    y_zero: int,
    alpha: float = 1.0,
) -> Tensor:
    total = add(_decoded(a, a_scale, a_zero), _decoded(b, b_scale, b_zero), alpha)
    return _encoded(total, y_scale, y_zero)


@op("et_vk.q8ta_relu.default")
def relu(x: Tensor, x_scale: float, x_zero: int, y_scale: float, y_zero: int) -> Tensor:
    return _encoded(_decoded(x, x_scale, x_zero), y_scale, y_zero, "relu")


@op("et_vk.q8ta_pixel_shuffle.default")
def shuffle(
    x: Tensor, x_scale: float, x_zero: int, y_inverse_scale: float, y_zero: int, factor: int
) -> Tensor:
    need(y_inverse_scale != 0, "the inverse of the scale must not be 0")
    return _encoded(
        pixel_shuffle(_decoded(x, x_scale, x_zero), factor), 1 / y_inverse_scale, y_zero
    )
