"""The user's `loss_fn` as a module, which can be exported and checked like any other."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from delegate.schema.errors import InputError


def loss_module(model: nn.Module, loss_fn: Callable[..., Any], count: int) -> nn.Module:
    """A module whose `count` arguments have `loss_fn`'s names. Messages give it the model's."""

    def forward(*args: Any) -> Any:
        with _TrainingIdioms():
            return loss_fn(model, *args)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in _names(loss_fn, count)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module: nn.Module = type(type(model).__name__, (nn.Module,), {})()
    module.model, module.forward = model, forward
    return module


def _names(loss_fn: Callable[..., Any], count: int) -> list[str]:
    signature = inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn)
    try:
        bound = signature.bind(*range(count + 1)).arguments
    except TypeError as error:
        raise InputError(
            f"loss_fn is called as loss_fn(model, *args), here with {count} args: {error}"
        ) from None
    names: list[str] = []
    for name, given in bound.items():
        names += [f"{name}_{i}" for i in range(len(given))] if type(given) is tuple else [name]
    return names[1:]


class _TrainingIdioms(TorchFunctionMode):
    """Lets through two things that code for training does, and that `torch.export` refuses."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond or torch.while_loop
            return func(*args, **(kwargs or {}))
        if func in (Tensor.register_hook, Tensor.retain_grad) and not args[0].requires_grad:
            return None  # export traces without gradients
        # LayerDrop branches on `torch.rand([]) < p`, even if p is 0.
        is_drawn = func in (Tensor.lt, Tensor.__lt__) and args[0] is self._drawn
        if is_drawn and not isinstance(args[-1], Tensor) and args[-1] == 0:
            return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.dim() == 0:
            self._drawn = result
        return result
