"""Builders of lazy tensors. Pointwise results fuse into a kernel's loads or its epilogue.

In WGSL a value's type is: f32 for float32, float16 and bfloat16; i32 for the integers up to 32
bits; bool; vec2u (low word, high word) for int64 and for the bits of a float64; vec2f for
complex64; vec4u for the bits of a complex128. Code whose result has under 32 bits must wrap it
itself. Code may call any function in `shaders/library`.
"""

from collections.abc import Callable, Sequence

from delegate.ops.ir import primitives, tracing
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.sizes import Expr, Number, Size, all_of
from delegate.ops.ir.tensor import Operand, Scalar, Tensor
from delegate.ops.ir.view import broadcast_shape, expand, permute, reshape, restride, unviewed
from delegate.schema.dtypes import DType


def fill(value: Scalar, dtype: DType, shape: Sequence[Size] = ()) -> Tensor:
    """`value` converted to `dtype`: floats round, and integers truncate and wrap."""
    return expand(Tensor(primitives.Fill(value, repr(value)), (), (), dtype), shape)


def filled_with(x: Tensor) -> Scalar | None:
    """The one value that `x` provably holds everywhere."""
    source = unviewed(x).primitive
    return source.value if isinstance(source, primitives.Fill) else None


def iota(shape: Sequence[Size], dim: int = 0) -> Tensor:
    """Each element's index along `dim`, as int32."""
    line = Tensor(primitives.Iota(), (), (shape[dim],), DType.INT32)
    return expand(reshape(line, (shape[dim], *[1] * (len(shape) - 1 - dim % len(shape)))), shape)


def compute(
    code: str, *operands: Operand, dtype: DType | None = None, name: str = "", cheap: bool = False
) -> Tensor:
    """Broadcasts the operands and applies a WGSL expression in which they are a, b, c and so on.

    Nothing is promoted: a bool becomes a bool, an int or `Expr` an i32, a float an f32. `dtype`
    defaults to the first operand's. `cheap` marks a few instructions that readers may repeat.
    """
    args = _broadcast([x if isinstance(x, Tensor) else fill(x, _dtype_of(x)) for x in operands])
    primitive = primitives.Pointwise(code, name, cheap)
    return Tensor(primitive, args, args[0].shape, dtype or args[0].dtype)


def require(x: Tensor, valid: Tensor, message: str) -> Tensor:
    """Returns `x`, and fails the call with an `InputError` if `valid` is false anywhere.

    For an integer `x`, a {} in `message` stands for an offending value. The GPU still runs on,
    so what follows must be safe with such values.
    """
    args = _broadcast([x, valid])
    return Tensor(primitives.Require("a", message=message), args, args[0].shape, x.dtype)


def take(source: Tensor, *indices: Tensor) -> Tensor:
    """result[i] = source[indices[0][i], indices[1][i], ..., i], with everything broadcast over i.

    The indices are int32 and in range. They select from the leading dims of `source`; its other
    dims are broadcast against them, aligned from the right.
    """
    leading, rest = source.shape[: len(indices)], source.shape[len(indices) :]
    shape = broadcast_shape(rest, *(index.shape for index in indices))
    source = reshape(source, (*leading, *[1] * (len(shape) - len(rest)), *rest))
    args = (expand(source, (*leading, *shape)), *(expand(index, shape) for index in indices))
    return Tensor(primitives.Take(), args, shape, source.dtype)


def put(target: Tensor, rows: Tensor, *indices: Tensor) -> Tensor:
    """`target`, with target[indices[0][i], indices[1][i], ...] = rows[i].

    The indices are int32 vectors, in range, and no two rows go to one place. Unlike a scatter this
    is a pointwise job, so it fuses. `target` is updated in place when nothing reads it later.
    """
    spread = (expand(reshape(x, (x.numel, *[1] * (rows.rank - 1))), rows.shape) for x in indices)
    return Tensor(primitives.Put(), (target, rows, *spread), target.shape, target.dtype)


def pad(x: Tensor, margins: Sequence[tuple[Size, Size]], value: Scalar = 0) -> Tensor:
    """Adds (before, after) elements to each dim; a negative margin crops."""
    inside: list[Tensor] = []
    for dim, (before, after) in enumerate(margins):
        size = x.shape[dim]
        grows = all_of(before <= 0, after <= 0) is not True
        x = restride(x, dim, -before, (before + size + after, 1), overreads=grows)
        if grows:
            index = iota((x.shape[dim], *[1] * (x.rank - 1 - dim)))
            code = "u32(a - b) < u32(c)"
            inside.append(compute(code, index, before, size, dtype=DType.BOOL, cheap=True))
    if not inside:
        return x
    code = f"select(b, a, {' & '.join('cdefghijklmnopqr'[: len(inside)])})"
    return compute(code, x, fill(value, x.dtype), *inside, name="pad", cheap=True)


def assemble(shape: Shape, pieces: Sequence[tuple[Tensor, dict[int, tuple[Size, Size]]]]) -> Tensor:
    """Writes each piece in turn, at a (start, step) along the dims named, else at (0, 1).

    Together they must cover `shape`. A first piece that does so alone is updated in place when
    nothing reads it later.
    """
    places = tuple(tuple(at.get(dim, (0, 1)) for dim in range(len(shape))) for _, at in pieces)
    args = tuple(piece for piece, _ in pieces)
    return Tensor(primitives.Assemble(places), args, shape, args[0].dtype)


def buffered(x: Tensor, order: Sequence[int] | None = None, half_storage: bool = False) -> Tensor:
    """`x` in memory, row-major or with its dims in `order`; no copy if it is so already."""
    order = tuple(range(x.rank) if order is None else order)
    return Tensor(primitives.Buffered(order, half_storage), (x,), x.shape, x.dtype)


def inline(x: Tensor) -> Tensor:
    """Keeps a pointwise result out of memory even if it is constant, as for packed weights."""
    return Tensor(primitives.Inline(), (x,), x.shape, x.dtype)


def reinterpret(x: Tensor, dtype: DType, shape: Sequence[Size]) -> Tensor:
    """The row-major bytes of `x` as another dtype; the caller checks that the sizes agree."""
    return Tensor(primitives.Reinterpret(), (buffered(x),), tuple(shape), dtype)


def final_state(result: Tensor) -> Tensor:
    """The new value of the first argument of the kernel that gives `result`."""
    state = result.args[0]
    return Tensor(primitives.FinalState(), (result,), state.shape, state.dtype)


def in_memory_order(x: Tensor, body: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `body` to `x` with its dims sorted as they lie in memory, and sorts them back."""
    order = x.order
    return permute(body(permute(x, order)), sorted(range(x.rank), key=lambda d: order[d]))


def host_call(
    function: object,
    tensors: Sequence[Tensor],
    numbers: Sequence[Number],
    results: Sequence[tuple[Shape, DType] | Number],
) -> tuple[Tensor | Number, ...]:
    """Reads `tensors` back and calls `function(*arrays, *numbers)` on the host.

    A result is a (shape, dtype) or a number. Symbols made for it just now (`Tracing.new_symbol`)
    are bound to what the function returns.
    """
    context = tracing.current()
    call = tracing.HostCall(function, tuple(tensors), tuple(numbers), context.source)
    call.results = tuple(
        Tensor(primitives.Stored("host", context.source, object()), (), *result)
        if isinstance(result, tuple)
        else result
        for result in results
    )
    call.symbols_after = len(context.planning_values)
    context.host_calls.append(call)
    return call.results


def read_integer(x: Tensor, low: int, high: int, planning_value: int) -> Size:
    """The one element of `x`, as a size. This costs a read-back unless it is part of an input."""
    value = tracing.current().new_symbol(low, high, planning_value)
    if isinstance(value, Expr):
        host_call(lambda array: [int(array.item())], [x], [], [value])
    return value


def _broadcast(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    shape = broadcast_shape(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else expand(x, shape) for x in tensors)


def _dtype_of(value: Scalar) -> DType:
    if isinstance(value, bool):
        return DType.BOOL
    return DType.INT32 if isinstance(value, int | Expr) else DType.FLOAT32
