"""The product by quantized weights, which ExecuTorch's 4-bit and 8-bit linear ops share."""

from dataclasses import dataclass

from delegate.ops.aten import binary
from delegate.ops.ir import view
from delegate.ops.ir.build import reinterpret
from delegate.ops.ir.layout import Layout, Shape, dense
from delegate.ops.ir.primitives import Composite
from delegate.ops.ir.sizes import divides, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.kernels.matmul.decoders import Decoder
from delegate.ops.kernels.matmul.quantized import QuantizedMatmul
from delegate.ops.kernels.matmul.quantized_tiles import BLOCK
from delegate.schema.dtypes import DType


@dataclass(frozen=True)
class QuantizedProduct(Composite):
    """A matmul by quantized weights. It takes the kernel's arguments, then a bias if `biased`."""

    kernel: QuantizedMatmul
    biased: bool = False

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape)

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        y = Tensor(self.kernel, args[: len(args) - self.biased], (1, *result.shape), DType.FLOAT32)
        y = view.reshape(y, result.shape)
        return binary.add(y, args[-1]) if self.biased else y


def kernel_for(decoder: Decoder) -> QuantizedMatmul:
    """The kernel that rounds as much as the op being traced allows."""
    return QuantizedMatmul((decoder,), current().half_precision and not current().wide)


def fits_kernel(x: Tensor, group_size: int) -> bool:
    """Whether the quantized kernels apply: rows and groups must be multiples of `BLOCK`."""
    lengths = (x.shape[-1], group_size)
    return x.dtype.bits <= 32 and all(divides(BLOCK, n) and (n > 0) is True for n in lengths)


def quantized_product(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    group_size: int,
    high_first: bool = False,
) -> Tensor:
    """x @ weight.T + bias in float32, for bytes [N, K or K / 2] and scales [groups, at least N]."""
    (count, width), length = packed.shape, x.shape[-1]
    kernel = kernel_for(Decoder(8 if width == length else 4, group_size // BLOCK, high_first))
    rows = view.reshape(x, (product(x.shape[:-1]), length))
    args = (
        rows,
        reinterpret(packed, DType.INT32, (count, width // 4)),
        scales,
        *filter(None, [bias]),
    )
    y = Tensor(QuantizedProduct(kernel, bool(bias)), args, (rows.shape[0], count), DType.FLOAT32)
    return view.reshape(y, (*x.shape[:-1], count))
