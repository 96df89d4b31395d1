"""Traceable equivalents of the calls that torch refuses, or traces at one size only."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from delegate.export.torch_compat.patches import Patch, patched


def _varies(value: Any) -> bool:
    sizes = value.shape if isinstance(value, Tensor) else (value,)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _for_each_dim(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _pool(
    pool: Callable[..., Any],
    reduce: Callable[..., Tensor],
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **named: Any,
) -> Any:
    """A window that is as long as a dynamic dim is a reduction over that dim."""
    kernel = _for_each_dim(kernel_size, rank)
    steps = _for_each_dim(kernel if stride is None else stride, rank) or list(kernel)
    is_plain = not rest and not named.get("divisor_override") and not named.get("return_indices")
    for dim, margin in enumerate(_for_each_dim(padding, rank) if is_plain else (), -rank):
        is_whole = _varies(kernel[dim]) and statically_known_true(kernel[dim] == input.shape[dim])
        if is_whole and margin == 0:
            input, kernel[dim], steps[dim] = reduce(input, dim, True), 1, 1
    return pool(input, kernel, steps, padding, *rest, **named)


def _max_pool1d(*args: Any, return_indices: bool = False, **named: Any) -> Any:
    found = torch.max_pool1d_with_indices(*args, **named)
    return found if return_indices else found[0]


def _linspace(start: Any, end: Any, steps: Any, **named: Any) -> Tensor:
    dtype = named.get("dtype") or torch.get_default_dtype()
    if dtype != torch.float32:
        return torch.linspace(start, end, steps, **named)
    index = torch.arange(steps, dtype=dtype, device=named.get("device"))
    step = (end - start) / torch.sym_max(steps - 1, 1)
    # Each half counts from its own end, as in torch, so that both ends are exact.
    is_early = index < torch.sym_max(steps // 2, 1)
    return torch.where(is_early, index * step + start, (index - (steps - 1)) * step + end)


def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Tensor:
    def centres(count: Any) -> Tensor:
        doubled = 2 * torch.arange(count, device=theta.device) - (count - 1)
        return doubled.to(theta.dtype) / (torch.sym_max(count - 1, 1) if align_corners else count)

    axes = torch.meshgrid(*map(centres, size[2:]), indexing="ij")
    points = torch.stack([*axes[::-1], torch.ones_like(axes[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, size[2:])


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    return torch._refs.take_along_dim(input, indices, dim)


_FORMS: dict[Any, Callable[..., Any]] = {
    functional.affine_grid: _affine_grid,
    functional.avg_pool1d: functools.partial(_pool, functional.avg_pool1d, torch.mean, 1),
    functional.avg_pool2d: functools.partial(_pool, functional.avg_pool2d, torch.mean, 2),
    functional.avg_pool3d: functools.partial(_pool, functional.avg_pool3d, torch.mean, 3),
    functional.max_pool1d: functools.partial(_pool, _max_pool1d, torch.amax, 1),
    functional.max_pool2d: functools.partial(_pool, functional.max_pool2d, torch.amax, 2),
    functional.max_pool3d: functools.partial(_pool, functional.max_pool3d, torch.amax, 3),
    torch.max_pool1d: functools.partial(_pool, _max_pool1d, torch.amax, 1),
    torch.cdist: _cdist,
    torch.linspace: _linspace,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
}


class Forms(TorchFunctionMode):
    """Replaces a call by its traceable form, if `applies` says so of its flat arguments."""

    def __init__(
        self, applies: Callable[[list[Any]], bool], forms: Mapping[Any, Callable[..., Any]] = _FORMS
    ) -> None:
        super().__init__()
        self._applies, self._forms = applies, forms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond or torch.while_loop
            return func(*args, **kwargs)
        if func in self._forms and "out" not in kwargs:
            func = self._forms[func] if self._applies(pytree.tree_leaves((args, kwargs))) else func
        return func(*args, **kwargs)


def _symbolic_sqrt(original: Callable[[Any], float]) -> Callable[[Any], Any]:
    def sqrt(number: Any) -> Any:
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        return number**0.5 if is_symbolic else original(number)

    return sqrt


def _causal_hint(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _with_cumulative_average(forward: Callable[[Any, Tensor], Tensor]) -> Callable[..., Tensor]:
    """With `momentum=None`, torch's batch norm reads its count of batches into Python."""

    def choose(norm: Any, input: Tensor) -> Tensor:
        averages_all = norm.momentum is None and norm.training and norm.track_running_stats
        if not averages_all or type(norm.num_batches_tracked) is Tensor:  # a real one can be read
            return forward(norm, input)
        norm._check_input_dim(input)
        averages = norm.running_mean, norm.running_var
        mean, variance = map(torch.zeros_like, averages)
        y = functional.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1, norm.eps)
        count = norm.num_batches_tracked.add_(1)
        for average, latest in zip(averages, (mean, variance)):
            average.add_((latest - average) / count)
        return y

    return choose


_PATCHES = (
    Patch("torch.nn.modules.batchnorm:_BatchNorm", "forward", _with_cumulative_average, True),
    # Dynamo traces this inside torch.cond, and cannot trace a test of the thread.
    Patch("math", "sqrt", _symbolic_sqrt, all_threads=True),
    # These two branch on tensor values: the first for speed, the second to validate them.
    Patch("torch.nn.modules.transformer", "_detect_is_causal_mask", lambda _: _causal_hint),
    Patch("torch.distributions:Distribution", "_validate_args", lambda _: False),
)


@contextlib.contextmanager
def traceable_forms() -> Iterator[None]:
    with patched(_PATCHES), Forms(lambda arguments: any(map(_varies, arguments))):
        yield
