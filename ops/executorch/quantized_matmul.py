"""Products by quantized weights, and the rules that fuse a transformer's layers into them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.ops.aten import binary
from delegate.ops.aten.casts import cast
from delegate.ops.aten.norms import Normalized
from delegate.ops.aten.views import concatenate
from delegate.ops.ir import view
from delegate.ops.ir.build import fill, reinterpret
from delegate.ops.ir.layout import Layout, Shape, dense
from delegate.ops.ir.primitives import Composite, Expand, Pointwise, Reshape, Restride
from delegate.ops.ir.sizes import divides, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.kernels.matmul.quantized import BLOCK, Gate, QuantizedMatmul
from delegate.ops.rewrites.rules import Graph, fellow_layers, operands_of, rule
from delegate.schema.dtypes import DType

_LONGEST_GATE = 4  # pointwise steps


@dataclass(frozen=True)
class QuantizedProduct(Composite):
    """The kernel's arguments, and then a float32 bias if `biased`."""

    kernel: QuantizedMatmul
    biased: bool = False

    def layout(self, shape: Shape, args: tuple[Tensor, ...]) -> Layout:
        return dense(shape)

    def expand(self, result: Tensor, *args: Tensor) -> Tensor:
        y = Tensor(self.kernel, args[: len(args) - self.biased], result.shape, DType.FLOAT32)
        return binary.add(y, args[-1]) if self.biased else y


def fits_kernel(x: Tensor, group_size: int) -> bool:
    """Whether rows of floats, and groups of weights that share a scale, are whole blocks."""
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
    """In float32, for bytes [N, K or K / 2] and float scales [groups, at least N]."""
    (count, width), length = packed.shape, x.shape[-1]
    kernel = QuantizedMatmul(
        8 if width == length else 4, group_size // BLOCK, high_first, current().half_precision
    )
    rows = view.reshape(x, (product(x.shape[:-1]), length))
    args = (
        rows,
        reinterpret(packed, DType.INT32, (count, width // 4)),
        scales,
        *filter(None, [bias]),
    )
    y = Tensor(QuantizedProduct(kernel, bool(bias)), args, (rows.shape[0], count), DType.FLOAT32)
    return view.reshape(y, (*x.shape[:-1], count))


def _kernel_of(y: Tensor) -> QuantizedMatmul | None:
    """That of a product whose weights can be joined with another's, at load."""
    if not isinstance(y.primitive, QuantizedProduct) or y.primitive.kernel.gate or y.is_constant:
        return None
    joins = divides(4, y.shape[1]) and all(arg.is_constant for arg in y.args[1:])
    return y.primitive.kernel if joins else None


def _joined_scales(layers: Sequence[Tensor]) -> list[Tensor]:
    scales = [view.narrow(layer.args[2], 1, 0, layer.shape[1]) for layer in layers]
    same = all(table.dtype is scales[0].dtype for table in scales)
    return scales if same else [cast(table, DType.FLOAT32) for table in scales]


def _activation(y: Tensor, graph: Graph) -> tuple[Tensor, Gate] | None:
    """The one tensor that `y` is a short pointwise function of, and that function."""
    steps: dict[Tensor, tuple[str, tuple[int, ...]]] = {}
    leaves: set[Tensor] = set()

    def visit(x: Tensor, depth: int) -> int:
        if type(x.primitive) is not Pointwise or x.dtype is not DType.FLOAT32 or not depth:
            leaves.add(x)
            return 0
        steps[x] = x.primitive.code, tuple(visit(arg, depth - 1) for arg in x.args)
        return list(steps).index(x) + 1

    visit(y, _LONGEST_GATE)
    if len(leaves) != 1 or not 0 < len(steps) <= _LONGEST_GATE or not graph.is_private(y):
        return None
    inner = (x for x in (*leaves, *steps) if x is not y)
    is_private = all(graph.is_private(x, sum(x in step.args for step in steps)) for x in inner)
    return (leaves.pop(), tuple(steps.values())) if is_private else None


def _layer(x: Tensor, graph: Graph) -> Tensor:
    """What `x` is a reshape of, if nothing else reads that."""
    return x.args[0] if isinstance(x.primitive, Reshape) and graph.is_private(x.args[0]) else x


@rule(Pointwise, stage=1)
def _gated(y: Tensor, graph: Graph) -> Tensor | None:
    """activation(x @ gate) * (x @ up), as in SwiGLU, becomes one product."""
    factors = operands_of(y, "mul") if y.dtype is DType.FLOAT32 else ()
    for activated, other in (factors, factors[::-1]) if len(factors) == 2 else ():
        up = _layer(other, graph)
        kernel = _kernel_of(up) if graph.is_private(other) and len(up.args) == 3 else None
        found = kernel and _activation(activated, graph)
        if not kernel or not found:
            continue
        gate = _layer(found[0], graph)
        if _kernel_of(gate) != kernel or len(gate.args) > 3 or gate.args[0] is not up.args[0]:
            continue
        current().source = f"{gate.source}+{activated.source}+{y.source}"
        fours, groups = up.shape[1] // 4, up.args[2].shape[0]
        codes = [view.reshape(z.args[1], (fours, 4, z.args[1].shape[1])) for z in (gate, up)]
        scales = [view.reshape(table, (groups, fours, 4)) for table in _joined_scales([gate, up])]
        args = view.merge(concatenate(codes, 1), 2, 1), view.merge(concatenate(scales, 2), 1, 2)
        joined = QuantizedProduct(replace(kernel, gate=found[1]))
        return view.reshape(Tensor(joined, (up.args[0], *args), up.shape, y.dtype), y.shape)
    return None


@rule(QuantizedProduct, stage=2)
def _share_launch(y: Tensor, graph: Graph) -> Tensor | None:
    """Layers on one input, such as Q, K and V, become one product and slices of its result."""
    kernel = _kernel_of(y)
    alike = (other for other in graph.readers(y.args[0]) if _kernel_of(other) == kernel)
    if kernel is None or not (found := fellow_layers(y, alike)):
        return None
    layers, start = found
    biased = any(layer.args[3:] for layer in layers)
    biases = [(*layer.args[3:], fill(0.0, DType.FLOAT32, layer.shape[1:]))[0] for layer in layers]
    codes = concatenate([layer.args[1] for layer in layers], 0)
    bias = [concatenate(biases, 0)] if biased else []
    args = y.args[0], codes, concatenate(_joined_scales(layers), 1), *bias
    joined = Tensor(QuantizedProduct(kernel, biased), args, (y.shape[0], codes.shape[0]), y.dtype)
    return view.narrow(joined, 1, start, y.shape[1])


def _before_norm(x: Tensor, graph: Graph) -> tuple[Tensor, Tensor, float] | None:
    """(rows, gain, epsilon) such that `x` is the RMS norm of the rows, times the gain."""
    if not graph.is_private(x) or not x.args or x.args[0].shape[-1:] != x.shape[-1:]:
        return None
    step = x.primitive
    picks_rows = isinstance(step, Restride) and step.dim < x.args[0].rank - 1 and not step.repeats()
    if isinstance(step, Reshape) or picks_rows:
        found = _before_norm(x.args[0], graph)
        return found and (Tensor(step, (found[0],), x.shape, found[0].dtype), *found[1:])
    factors = operands_of(x, "mul") if x.dtype is DType.FLOAT32 else ()
    for normed, gain in (factors, factors[::-1]) if len(factors) == 2 else ():
        norm, gain = normed.primitive, gain.args[0] if isinstance(gain.primitive, Expand) else gain
        if not isinstance(norm, Normalized) or (norm.kind, norm.dims) != ("rms", (x.rank - 1,)):
            continue
        if gain.numel == gain.shape[-1] == x.shape[-1]:
            current().source = f"{normed.source}+{current().source}"
            return normed.args[0], view.reshape(gain, x.shape[-1:]), norm.epsilon
    return None


@rule(QuantizedProduct, stage=3)
def _with_norm(y: Tensor, graph: Graph) -> Tensor | None:
    assert isinstance(y.primitive, QuantizedProduct)
    found = _before_norm(y.args[0], graph)
    if found is None:
        return None
    rows, gain, epsilon = found
    normed = replace(y.primitive, kernel=replace(y.primitive.kernel, epsilon=epsilon))
    return Tensor(normed, (rows, *y.args[1:3], gain, *y.args[3:]), y.shape, y.dtype)
