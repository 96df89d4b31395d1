"""Rules that fuse a transformer's gate and norm into a product by quantized weights."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from delegate.ops.aten.casts import cast
from delegate.ops.aten.norms import Normalized
from delegate.ops.aten.views import concatenate
from delegate.ops.executorch.quantized_matmul import QuantizedProduct
from delegate.ops.ir import view
from delegate.ops.ir.primitives import Expand, Pointwise, Reshape, Restride
from delegate.ops.ir.sizes import divides
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.kernels.matmul.decoders import Decoder
from delegate.ops.kernels.matmul.quantized import Gate, QuantizedMatmul
from delegate.ops.rewrites.rules import Uses, operands_of, rule
from delegate.schema.dtypes import DType

_LONGEST_GATE = 4  # pointwise steps
_MOST_DECODERS = 3  # with x, a gain, a bias, the result and the failure flag: eight bindings


def joinable_kernel(y: Tensor) -> QuantizedMatmul | None:
    """The kernel of a quantized product whose weights can be concatenated with others at load."""
    if not isinstance(y.primitive, QuantizedProduct) or y.primitive.kernel.gate or y.is_constant:
        return None
    kernel = y.primitive.kernel
    weights = y.args[1:2] if kernel.experts else y.args[1:]
    joins = divides(4, y.shape[1]) and all(arg.is_constant for arg in weights)
    return kernel if joins and len(kernel.decoders) == 1 else None


def sibling_kind(y: Tensor) -> QuantizedMatmul | None:
    """Equal for the quantized products that can become one. Block types may differ."""
    kernel = joinable_kernel(y)
    if kernel is None or kernel.experts:
        return None
    return replace(kernel, decoders=()) if kernel.has_blocks else kernel


def joined_weights(layers: Sequence[Tensor]) -> tuple[QuantizedMatmul, list[Tensor]] | None:
    """The kernel and the weights of one product with all the siblings' rows, if it can be bound."""
    kernels = [kernel for layer in layers if (kernel := joinable_kernel(layer))]
    if not kernels[0].has_blocks:
        codes = concatenate([layer.args[1] for layer in layers], 0)
        return kernels[0], [codes, concatenate(_joined_scales(layers), 1)]
    decoders: list[Decoder] = []
    tables = []
    matrices = [(kernel.decoders[0], layer.args[1]) for kernel, layer in zip(kernels, layers)]
    for _, run in itertools.groupby(matrices, lambda matrix: matrix[0].kind):
        alike, words = zip(*run)
        decoders.append(replace(alike[0], rows=sum(decoder.rows for decoder in alike)))
        tables.append(concatenate(words, 0) if len(words) > 1 else words[0])
    fits = len(decoders) <= _MOST_DECODERS
    return (replace(kernels[0], decoders=tuple(decoders)), tables) if fits else None


def _joined_scales(layers: Sequence[Tensor]) -> list[Tensor]:
    scales = [view.narrow(layer.args[2], 1, 0, layer.shape[1]) for layer in layers]
    same = all(table.dtype is scales[0].dtype for table in scales)
    return scales if same else [cast(table, DType.FLOAT32) for table in scales]


def _activation(y: Tensor, uses: Uses) -> tuple[Tensor, Gate] | None:
    """(x, f) such that `y` is f(x), for a short pointwise f whose steps nothing else reads."""
    steps: dict[Tensor, tuple[str, tuple[int, ...]]] = {}
    leaves: set[Tensor] = set()

    def visit(x: Tensor, depth: int) -> int:
        if type(x.primitive) is not Pointwise or x.dtype is not DType.FLOAT32 or not depth:
            leaves.add(x)
            return 0
        steps[x] = x.primitive.code, tuple(visit(arg, depth - 1) for arg in x.args)
        return list(steps).index(x) + 1

    visit(y, _LONGEST_GATE)
    if len(leaves) != 1 or not 0 < len(steps) <= _LONGEST_GATE or not uses.is_single(y):
        return None
    inner = (x for x in (*leaves, *steps) if x is not y)
    is_private = all(uses.count(x) == sum(x in step.args for step in steps) for x in inner)
    return (leaves.pop(), tuple(steps.values())) if is_private else None


def _layer(x: Tensor, uses: Uses) -> Tensor:
    """The tensor beneath a reshape, if nothing else reads it. Otherwise `x` itself."""
    return x.args[0] if isinstance(x.primitive, Reshape) and uses.is_single(x.args[0]) else x


def _half_layer(x: Tensor, uses: Uses) -> Tensor | None:
    """The product by half of the weights, if `x` is half of the columns of one that is only split,
    as Phi-3's layer for both the gate and what it multiplies is."""
    part, half = x.primitive, x.shape[-1] if x.rank else 0
    if not isinstance(part, Restride) or (part.dim, part.axes) != (x.rank - 1, ((half, 1),)):
        return None
    whole = _layer(x.args[0], uses)
    kernel = joinable_kernel(whole) if uses.count(x.args[0]) == 2 else None
    if not kernel or kernel.experts or len(whole.args) > kernel.operands or not divides(4, half):
        return None
    if not whole.shape[1] == x.args[0].shape[-1] == 2 * half or part.start not in (0, half):
        return None
    rows, codes, *scales = whole.args
    per_row = 4 if kernel.has_blocks else 1
    weights = [view.narrow(codes, 0, part.start // per_row, half // per_row)]
    weights += [view.narrow(table, 1, part.start, half) for table in scales]
    halved = tuple(replace(decoder, rows=decoder.rows // 2) for decoder in kernel.decoders)
    product = QuantizedProduct(replace(kernel, decoders=halved))
    return Tensor(product, (rows, *weights), (whole.shape[0], half), whole.dtype)


@rule(Pointwise)
def fuse_gate(y: Tensor, uses: Uses) -> Tensor | None:
    """activation(x @ gate) * (x @ up), as in SwiGLU, becomes one product."""
    factors = operands_of(y, "mul") if y.dtype is DType.FLOAT32 else ()
    for activated, other in (factors, factors[::-1]) if len(factors) == 2 else ():
        up = _half_layer(other, uses) or _layer(other, uses)
        kernel = joinable_kernel(up) if uses.is_single(other) else None
        found = kernel and len(up.args) == kernel.operands and _activation(activated, uses)
        if not kernel or not found:
            continue
        gate = _half_layer(found[0], uses) or _layer(found[0], uses)
        if (
            joinable_kernel(gate) != kernel
            or gate.shape != up.shape
            or len(gate.args) > len(up.args)
        ):
            continue
        routing = up.args[2:] if kernel.experts else ()
        if gate.args[0] is not up.args[0] or (routing and gate.args[2:] != routing):
            continue
        current().source = f"{gate.source}+{activated.source}+{y.source}"
        doubled = tuple(replace(decoder, rows=2 * decoder.rows) for decoder in kernel.decoders)
        joined = QuantizedProduct(replace(kernel, decoders=doubled, gate=found[1]))
        args = up.args[0], *_interleaved(gate, up, kernel), *routing
        return view.reshape(Tensor(joined, args, up.shape, y.dtype), y.shape)
    return None


def _interleaved(gate: Tensor, up: Tensor, kernel: QuantizedMatmul) -> list[Tensor]:
    """The weights of both, in turns of four rows."""
    if kernel.has_blocks:
        return [
            view.merge(concatenate([view.unsqueeze(z.args[1], 1) for z in (gate, up)], 1), 2, 1)
        ]
    fours, groups = up.shape[1] // 4, up.args[2].shape[0]
    codes = [view.reshape(z.args[1], (fours, 4, z.args[1].shape[1])) for z in (gate, up)]
    scales = [view.reshape(table, (groups, fours, 4)) for table in _joined_scales([gate, up])]
    return [view.merge(concatenate(codes, 1), 2, 1), view.merge(concatenate(scales, 2), 1, 2)]


def _before_norm(x: Tensor, uses: Uses) -> tuple[Tensor, Tensor, float] | None:
    """(rows, gain, epsilon) such that `x` is the RMS norm of the rows, times the gain."""
    if not uses.is_single(x) or not x.args or x.args[0].shape[-1:] != x.shape[-1:]:
        return None
    step = x.primitive
    slices_rows = (
        isinstance(step, Restride) and step.dim < x.args[0].rank - 1 and not step.repeats()
    )
    if isinstance(step, Reshape) or slices_rows:
        found = _before_norm(x.args[0], uses)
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


@rule(QuantizedProduct)
def fuse_rms_norm(y: Tensor, uses: Uses) -> Tensor | None:
    """An RMS norm that only this product reads becomes its prologue."""
    assert isinstance(y.primitive, QuantizedProduct)
    count = y.primitive.kernel.operands
    found = None if y.primitive.kernel.experts else _before_norm(y.args[0], uses)
    if found is None:
        return None
    rows, gain, epsilon = found
    normed = replace(y.primitive, kernel=replace(y.primitive.kernel, epsilon=epsilon))
    return Tensor(normed, (rows, *y.args[1:count], gain, *y.args[count:]), y.shape, y.dtype)
