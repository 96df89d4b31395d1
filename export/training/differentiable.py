"""Forms of torch's calls whose backward ops the GPU has. Torch still derives every gradient."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.export._trace import _ignore_backend_decomps
from torch.nn import attention
from torch.overrides import TorchFunctionMode

from delegate.export.torch_compat.patches import Patch, patched


def _view(x: Tensor, *args: Any, **named: Any) -> Tensor:
    """Written-out attention has other strides than the fused kernel that the model was run with."""
    try:
        return x.view(*args, **named)
    except (RuntimeError, ValueError):
        return x.reshape(*args, **named)


_FORMS: dict[Any, Callable[..., Any]] = {
    Tensor.view: _view,
}


class _Forms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMS.get(func, func)(*args, **(kwargs or {}))


# Checkpointing would run a block again, and its dropout would then draw other numbers.
_NO_CHECKPOINTS = (
    Patch(
        "torch.utils.checkpoint",
        "_checkpoint_without_reentrant_generator",
        lambda _: lambda *args, **named: iter([None]),
    ),
    Patch(
        "torch.utils.checkpoint:CheckpointFunction",
        "apply",
        lambda _: lambda block, preserves_seed, *args: block(*args),
    ),
)


@contextlib.contextmanager
def differentiable_forms() -> Iterator[None]:
    written_out = attention.sdpa_kernel(attention.SDPBackend.MATH)
    with patched(_NO_CHECKPOINTS), _ignore_backend_decomps(), written_out, _Forms():
        yield
