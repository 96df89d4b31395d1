"""Slice pushdown: if only one position is read, such as the last token or a class token, the
row-wise layers before it are computed for that position alone."""

from dataclasses import replace

from delegate.ops.aten.matmul import Product
from delegate.ops.aten.norms import Normalized
from delegate.ops.executorch.quantized_matmul import QuantizedProduct
from delegate.ops.ir import view
from delegate.ops.ir.primitives import Pointwise, Reshape, Restride
from delegate.ops.ir.sizes import product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import current
from delegate.ops.rewrites.rules import Uses, rule

_MOST_TENSORS = 200  # the most that one search visits; a transformer layer has a few dozen


def _row_arguments(x: Tensor) -> tuple[Tensor, ...]:
    """The arguments on which `x` works row by row, along the last dim. Empty if it mixes rows."""
    step = x.primitive
    is_layer = isinstance(step, QuantizedProduct) and not step.kernel.experts
    if is_layer or (isinstance(step, Product) and x.shape[0] == 1):
        return x.args[:1]
    keeps_rows = isinstance(step, Reshape) and x.args[0].shape[-1:] == x.shape[-1:]
    is_by_rows = isinstance(step, Normalized) and step.dims == (x.rank - 1,)
    return x.args if type(step) is Pointwise or keeps_rows or is_by_rows else ()


def _only_for(root: Tensor, uses: Uses) -> list[Tensor]:
    """The row-wise tensors that only `root` depends on, each before its arguments."""
    found, readers = [root], dict.fromkeys(root.args, 0)
    for reader in found:
        for x in dict.fromkeys(root.args if reader is root else _row_arguments(reader)):
            readers[x] = readers.get(x, 0) + 1
            is_free = uses.count(x) == readers[x] and not x.is_constant
            if is_free and _row_arguments(x) and len(found) < _MOST_TENSORS:
                found.append(x)
    return found[1:]


@rule(Restride)
def compute_one_position(y: Tensor, uses: Uses) -> Tensor | None:
    pick, (whole,) = y.primitive, y.args
    assert isinstance(pick, Restride)
    if (
        pick.repeats()
        or pick.dim == whole.rank - 1
        or y.rank != whole.rank
        or y.shape[pick.dim] != 1
    ):
        return None
    inner = _only_for(y, uses)
    if not any(isinstance(x.primitive, Product | QuantizedProduct) for x in inner):
        return None
    count = product(y.shape[:-1])
    picked: dict[Tensor, Tensor] = {}

    def rows(x: Tensor) -> Tensor:
        if x not in picked:
            spread = view.reshape(x, (*whole.shape[:-1], x.shape[-1]))
            part = Tensor(pick, (spread,), (*y.shape[:-1], x.shape[-1]), x.dtype)
            picked[x] = view.reshape(part, (count, x.shape[-1]))
        return picked[x]

    for x in reversed(inner):
        step, shape = x.primitive, (count, x.shape[-1])
        current().source, current().wide = x.source, x.is_wide
        args = tuple(map(rows, _row_arguments(x)))
        if isinstance(step, Product):
            args = (Tensor(step, (view.unsqueeze(args[0], 0), *x.args[1:]), (1, *shape), x.dtype),)
        if isinstance(step, Product | Reshape):
            picked[x] = view.reshape(args[0], shape)
        else:
            step = replace(step, dims=(1,)) if isinstance(step, Normalized) else step
            picked[x] = Tensor(step, args + x.args[len(args) :], shape, x.dtype)
    return view.reshape(picked[whole], y.shape)
