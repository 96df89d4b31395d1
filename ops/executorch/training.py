"""ExecuTorch's operators for training on the device."""

from delegate.ops.aten.activations import clamp
from delegate.ops.aten.binary import add, div, mul, sub
from delegate.ops.aten.casts import cast
from delegate.ops.aten.comparisons import eq, ge
from delegate.ops.aten.logical import where
from delegate.ops.aten.matmul import matmul
from delegate.ops.aten.norms import normalize
from delegate.ops.aten.reductions import reduce
from delegate.ops.aten.unary import exp, sqrt
from delegate.ops.executorch.quantized_values import F32, dequantize, rounded
from delegate.ops.executorch.quantized_weights import (
    matrix_shape,
    nibbles,
    spread_groups,
    to_bytes,
    unpadded,
)
from delegate.ops.ir.addressing import checked, count_up, take_along
from delegate.ops.ir.build import pad
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import need, need_equal
from delegate.ops.ir.view import merge, permute, unsqueeze
from delegate.schema.dtypes import DType


@op("et_vk.fused_ce.default")
def cross_entropy(logits: Tensor, labels: Tensor, count: float) -> tuple[Tensor, Tensor]:
    """The loss and its gradient by the logits. Rows with a negative label count for nothing."""
    need((logits.rank, labels.rank) == (2, 1), "expected [N, V] and [N]: {}, {}", logits, labels)
    need_equal(logits.shape[0], labels.shape[0], "the numbers of rows and of labels")
    counted = unsqueeze(ge(labels, 0), 1)
    label = unsqueeze(checked(clamp(labels, 0), logits.shape[1]), 1)
    logs = normalize(cast(logits, F32), [1], "log_softmax")
    picked = where(counted, take_along(logs, 1, label), 0.0)
    loss = div(reduce(picked, (0, 1), "sum"), -count)
    error = sub(exp(logs), cast(eq(count_up(logits.shape[1]), label), F32))
    return loss, where(counted, div(error, count), 0.0)


@op("et_vk.linear_dW.default")
def weight_gradient(output_gradient: Tensor, x: Tensor) -> Tensor:
    need(output_gradient.rank > 0 and x.rank > 0, "the operands must not be scalars")
    a, b = (merge(t, t.rank - 1, 1) for t in (output_gradient, x))
    return matmul(permute(a, (1, 0)), b)


@op("et_vk.linear_q4gsw_backward.default")
def input_gradient(
    output_gradient: Tensor, packed: Tensor, scales: Tensor, group_size: int
) -> Tensor:
    codes = nibbles(packed)
    return matmul(output_gradient, dequantize(codes, _scale_of_each(codes, scales, group_size), 8))


@op("et_vk.q4gsw_requant.default")
def requantize(weight: Tensor, scales: Tensor, group_size: int) -> Tensor:
    scale = cast(_scale_of_each(weight, scales, group_size), F32)
    steps = where(eq(scale, 0.0), 0.0, clamp(rounded(div(weight, scale)), -8.0, 7.0))
    return to_bytes(pad(cast(add(steps, 8.0), DType.INT32), [(0, 0), (0, weight.shape[1] % 2)]))


def _scale_of_each(weight: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """[groups, N] scales in the [N, K] shape of their weight."""
    count, length = matrix_shape(weight)
    table = unpadded(scales, matrix_shape(scales)[0], count)
    return permute(spread_groups(table, group_size, length), (1, 0))


@op("et_vk.adamw_step.default", "adamw_step.default", mutates=(0, 1, 2))
def adamw_step(
    parameter: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    gradient: Tensor,
    rate: Tensor | float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    correction1: Tensor | float,
    correction2: Tensor | float,
) -> tuple[Tensor, ...]:
    """The rate and the bias corrections may be tensors, so that one program serves every step."""
    mean = _blend(mean, gradient, beta1)
    mean_square = _blend(mean_square, mul(gradient, gradient), beta2)
    step = div(div(mean, correction1), add(sqrt(div(mean_square, correction2)), eps))
    decayed = sub(parameter, mul(mul(parameter, decay), rate))
    parameter = sub(decayed, mul(step, rate))
    return (parameter, mean, mean_square) * 2


def _blend(old: Tensor, new: Operand, share: float) -> Tensor:
    return add(mul(old, share), mul(new, 1 - share))
