"""The recurrent layers of language models: causal convolution, the delta rule and Mamba's scan.

Each takes its state and `start`, the position of its first token, and returns its result and the
next state. At position 0 the state counts as zeros. S is the number of tokens.

For batched decoding, `places` replaces `start`: a slot and a start for all the tokens [1, 2], or
for each [S, 2]. The slots' states are then joined along dim 0, and the others' stay as they are.
"""

from delegate.ops.aten.binary import mul
from delegate.ops.ir import sizes
from delegate.ops.ir.build import buffered, compute, fill, final_state, host_call, inline
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Advance, fixed, need, need_equal, supported
from delegate.ops.ir.view import permute, unsqueeze
from delegate.ops.kernels.causal_conv import LONGEST_REACH, CausalConv
from delegate.ops.kernels.linear_scan import WIDEST_KEY, LinearScan
from delegate.schema.content import read
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError


@op("delegate.advance.default")
def advance(position: Tensor, start: Size, tokens: Tensor) -> Tensor:
    """Refuses tokens [1, S] that start neither at 0 nor at `position`, and gives their end.

    `position` is a state that only this op writes. The host keeps a copy, and so checks a call
    before any of it runs, without waiting for the GPU.
    """
    stored = position.primitive
    need(tokens.rank == 2, "expected tokens [1, S], but found {}", tokens)
    need((position.dtype, position.shape) == (DType.INT32, (1,)), "unexpected {}", position)
    if not isinstance(stored, Stored) or stored.role != "state":
        raise UnsupportedError("the position must be a state")
    initial = 0 if stored.data is None else int.from_bytes(read(stored.data[:4]), "little")
    host_call(Advance(initial), [], [start, tokens.shape[1]], [])
    return compute("b", position, start + tokens.shape[1])  # by reading it, this is done in place


@op("delegate.causal_conv.default")
def causal_conv(
    state: Tensor,
    start: Size,
    x: Tensor,
    weight: Tensor,
    dilation: int,
    places: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolves each channel of x [S, C] with its weight [C, taps]. The state has earlier rows."""
    channels = _fixed_shape(state, 2)[1]
    taps = _fixed_shape(weight, 2)[1]
    reach = (taps - 1) * dilation
    _need_shape(x, (*x.shape[:1], channels))
    _need_shape(weight, (channels, taps))
    located = _located(state, reach, x.shape[0], places)
    supported(reach <= LONGEST_REACH, f"the taps reach back over {LONGEST_REACH} tokens")
    kernel = CausalConv(_continues(start), dilation)
    args = state, x, buffered(permute(weight, (1, 0))), *located
    y = Tensor(kernel, args, x.shape, DType.FLOAT32)
    return y, final_state(y)


@op("delegate.gated_delta_rule.default")
def gated_delta_rule(
    state: Tensor,
    start: Size,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    epsilon: float | None,
    places: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`decay` is [S, H, V or 1, K or 1], and `beta` [S, H, 1]. Without that, v is written as it
    is, which is gated linear attention. With an `epsilon`, q and k are normalized."""
    if decay.shape[3:] != (1,):  # or every row of the state would compute it again
        decay = buffered(decay)
    kernel = LinearScan(_continues(start), beta is not None, epsilon)
    beta = beta or fill(1.0, v.dtype, (*v.shape[:2], 1))
    return _scan(kernel, state, q, k, v, decay, beta, places)


@op("delegate.selective_scan.default")
def selective_scan(
    state: Tensor,
    start: Size,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    rates: Tensor,
    places: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba's C, B and x are q, k and v. `dt` is [S, H, V or 1], and `rates`, its A,
    [H, V or 1, K or 1]."""
    need((dt.rank, rates.rank) == (3, 3), "unexpected time steps {} or rates {}", dt, rates)
    if rates.shape[2] == 1:  # then computing it twice costs less than a dispatch
        dt = inline(dt)
    decay = compute("exp(a)", mul(unsqueeze(dt, 3), rates), name="exp")
    return _scan(LinearScan(_continues(start)), state, q, k, v, decay, dt, places)


def _scan(
    kernel: LinearScan,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    places: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _, rows, width = _fixed_shape(state, 3)
    need((q.rank, v.rank) == (3, 3), "expected [S, G, K] and [S, H, V], but found {} and {}", q, v)
    heads = fixed(v.shape[1], "the number of heads")
    length, groups = q.shape[0], fixed(q.shape[1], "the number of key heads")
    need(groups > 0 and heads % groups == 0, "{} heads cannot share {} keys", heads, groups)
    supported(width <= WIDEST_KEY, f"the state's keys are wider than {WIDEST_KEY}")
    for x in (q, k):
        _need_shape(x, (length, groups, width))
    _need_shape(v, (length, heads, rows))
    _need_shape(decay, (length, heads, rows, width), broadcasts=True)
    _need_shape(beta, (length, heads, rows), broadcasts=True)
    args = state, q, k, v, decay, beta, *_located(state, heads, length, places)
    y = Tensor(kernel, args, v.shape, DType.FLOAT32)
    return y, final_state(y)


def _located(state: Tensor, rows: int, tokens: Size, places: Tensor | None) -> list[Tensor]:
    """The kernel's last arguments. One sequence's state has that many rows along dim 0."""
    fits = state.shape[0] == rows if places is None else rows > 0 and state.shape[0] % rows == 0
    need(fits, "expected {} rows for a sequence, but the state is {}", rows, state)
    if places is None:
        return []
    fits = places.dtype is DType.INT32 and places.shape in ((1, 2), (tokens, 2))
    need(fits, "expected one place, or one for each of {} tokens, but found {}", tokens, places)
    return [places]


def _continues(start: Size) -> Size:
    return sizes.clamp(start, 0, 1)


def _fixed_shape(x: Tensor, rank: int) -> list[int]:
    shape = [fixed(size, "the shape of a state or a weight") for size in x.shape]
    need(x.rank == rank and all(shape), "expected {} dims that are not empty, found {}", rank, x)
    _need_shape(x, x.shape)
    return shape


def _need_shape(x: Tensor, shape: Shape, broadcasts: bool = False) -> None:
    """With `broadcasts`, the dims after the tokens and the heads may be 1."""
    supported(x.dtype is DType.FLOAT32, "needs float32")
    need(x.rank == len(shape), "expected the shape {}, but found {}", shape, x)
    for dim, (size, wanted) in enumerate(zip(x.shape, shape)):
        if not (broadcasts and dim > 1 and size == 1):
            need_equal(size, wanted, f"the operands' sizes in dim {dim}")
