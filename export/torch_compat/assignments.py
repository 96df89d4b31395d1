"""Traces `self.buffer = value` and `self.weight.data = value` as writes to those tensors.

Torch records only the first form, and only on the root module. Even there it casts and broadcasts
the value, and overwrites the old tensor although a result or another buffer may still refer to it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from delegate.export.memory import is_writable
from delegate.schema.errors import UnsupportedError

_DATA = vars(torch._C.TensorBase)["data"]


class Assignments(TorchFunctionMode):
    """An assignment that changes a buffer's shape or dtype is left out: state can hold neither."""

    def __init__(self, model: nn.Module, record: bool) -> None:
        """Without `record`, every assignment is left out."""
        super().__init__()
        self.recorded: list[tuple[nn.Module, str]] = []  # each buffer's module and name
        self._model, self._record = model, record
        self._before: list[tuple[nn.Module, dict[str, Any], set[str]]] = []
        self._stored: set[int] = set()  # the ids of the parameters and buffers
        self._read: set[int] = set()
        self._data: list[tuple[Tensor, Tensor]] = []  # (tensor, what its `.data` returned)
        self._depth = 0  # a model may call itself

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._depth, self._read, self._data = 0, set(), []
        self._hooks = set(nn.modules.module._global_buffer_registration_hooks)
        with (
            self._model.register_forward_pre_hook(self._start, prepend=True),
            self._model.register_forward_hook(self._finish),
            self,
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond or torch.while_loop
            return func(*args, **kwargs)
        if func == _DATA.__set__:
            return self._assign_data(*args)
        if func == _DATA.__get__:
            self._read.add(id(args[0]))
            self._data.append((args[0], args[0].detach()))
            return self._data[-1][1]
        if func.__name__ != "__get__":
            self._read.update(
                self._stored.intersection(map(id, pytree.tree_leaves((args, kwargs))))
            )
        return func(*args, **kwargs)

    def _assign_data(self, x: Tensor, data: Tensor) -> None:
        is_own = data is x or any(x is owner and data is given for owner, given in self._data)
        if is_own and data.shape == x.shape and data.stride() == x.stride():
            return  # as at the end of `x.data *= mask`
        # A buffer may have been assigned earlier in this call.
        is_state = id(x) in self._stored or (
            not x._is_view() and any(x is buffer for buffer in self._model.buffers())
        )
        if not (self._record and is_state and self._fits(x, data)):
            raise UnsupportedError("it assigns to a tensor's .data; write to it with copy_ instead")
        x.copy_(data.clone())

    def _start(self, model: nn.Module, args: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        hooks = nn.modules.module._global_buffer_registration_hooks
        for key in hooks.keys() - self._hooks:  # torch's own recording
            del hooks[key]
        self._before = [
            (module, dict(module._buffers), set(module._non_persistent_buffers_set))
            for module in model.modules()
        ]
        self._stored = set(map(id, [*model.parameters(), *model.buffers()]))

    def _finish(self, model: nn.Module, args: Any, results: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return None
        writes = []
        for module, buffers, non_persistent in self._before:
            for name, old in buffers.items():
                new = module._buffers.get(name)
                if self._record and new is not old and self._fits(old, new):
                    self.recorded.append((module, name))
                    if is_writable(old):  # else `capture` replaces it, and traces again
                        writes.append((old, Tensor.clone(new)))  # type: ignore[arg-type]
            module._buffers.clear()
            module._buffers.update(buffers)
            module._non_persistent_buffers_set = non_persistent
        if writes:  # results and new values may be views of the old tensors, so copy them first
            results = pytree.tree_map_only(Tensor, Tensor.clone, results)
        for old, new in writes:
            old.copy_(new)
        return results

    def _fits(self, old: Tensor | None, new: Tensor | None) -> bool:
        if old is None or new is None or old.dtype != new.dtype or old.dim() != new.dim():
            return False
        # Comparing with a dynamic dim fixes it, which only a buffer that is also read justifies.
        is_true = bool if id(old) in self._read else statically_known_true
        return all(is_true(a == b) for a, b in zip(old.shape, new.shape))
