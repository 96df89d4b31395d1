"""Runs the ops that the GPU lacks in torch, which no other part of the runtime imports."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from random import Random
from typing import Any

import numpy as np

from delegate.schema.dtypes import DType
from delegate.schema.errors import InputError, UnsupportedError

# Ops whose schemas look pure, but which reach files or the terminal, keep state, or return memory
# that no argument owns.
_IMPURE = ("from_file", "save", "print", "_print", "warn", "manual_seed", "set_", "backward")
_IMPURE_PARTS = (
    "unsafe",
    "cufft",
    "cudnn",
    "miopen",
    "mkldnn",
    "sparse",
    "nested",
    "_reshape_alias",
)
_seeds: ContextVar[Random | None] = ContextVar("seeds", default=None)


@contextmanager
def drawing_from(seeds: Random) -> Iterator[None]:
    """In this context, random ops on the host take their seeds from `seeds`, not from torch."""
    token = _seeds.set(seeds)
    try:
        yield
    finally:
        _seeds.reset(token)


def check_available(names: Collection[str], allowed: Collection[str] = ()) -> None:
    """Raises `UnsupportedError` unless all of these ops can run on the host."""
    for name in names:
        _check_allowed(name, allowed)
    for name in names:
        _resolve(_import_torch(names), name, allowed)


def host_function(name: str, *, allowed: Collection[str] = ()) -> Callable[[tuple], list]:
    """The op as a function from a node's arguments, with arrays for tensors, to its flat results.

    A file can name any op, so only pure ATen ops resolve, and the custom ops in `allowed`.
    """
    torch = _import_torch([name])
    op = _resolve(torch, name, allowed)
    declared = op._schema.arguments

    def call(args: tuple) -> list:
        if len(args) > len(declared):
            raise UnsupportedError(f"{name} takes {len(declared)} arguments, found {len(args)}")
        positional, keywords = [], {}
        for parameter, arg in zip(declared, args):
            value = to_torch(torch, arg)
            if value is None and parameter.has_default_value():
                value = None if "Optional" in str(parameter.type) else parameter.default_value
            if parameter.name == "generator" and (seeds := _seeds.get()):
                value = torch.Generator().manual_seed(seeds.getrandbits(63))
            if parameter.kwarg_only:
                keywords[parameter.name] = value
            else:
                positional.append(value)
        try:
            with torch.no_grad():
                result = op(*positional, **keywords)
        except Exception as error:
            raise InputError(f"{name} failed on the host: {error}") from error
        return _to_numpy(torch, result) if op._schema.returns else []

    return call


def _import_torch(names: Collection[str]) -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedError(
            f"this program needs torch (pip install torch) for ops that do not run on the GPU: "
            f"{', '.join(names)}"
        ) from None
    return torch


def _check_allowed(name: str, allowed: Collection[str]) -> None:
    parts = name.split(".")
    if len(parts) != 3 or not all(part.isidentifier() for part in parts):
        raise UnsupportedError(f"{name!r} is not an op that runs on the GPU or in torch")
    spellings = {name, name.rpartition(".")[0]}
    if parts[0] != "aten" and spellings.isdisjoint(each.replace("::", ".") for each in allowed):
        raise UnsupportedError(
            f"{name} is a custom op with no GPU kernel. Give it one with delegate.register_op, or "
            f"allow it to run in torch: load(..., custom_ops=[{name!r}])"
        )


def _resolve(torch: Any, name: str, allowed: Collection[str]) -> Any:
    _check_allowed(name, allowed)
    namespace, base, overload = name.split(".")
    is_custom = namespace != "aten"
    op = getattr(getattr(getattr(torch.ops, namespace, None), base, None), overload, None)
    if not isinstance(op, torch._ops.OpOverload):
        hint = "import the module that defines it" if is_custom else "it may need a newer torch"
        raise UnsupportedError(f"{name} is not known to torch {torch.__version__}: {hint}")
    if op._schema.is_mutable or not (is_custom or _is_pure(torch, op, base)):
        raise UnsupportedError(f"{name} is not a pure tensor op, so a program may not call it")
    return op


def _is_pure(torch: Any, op: Any, base: str) -> bool:
    if base.startswith(_IMPURE) or any(part in base for part in _IMPURE_PARTS):
        return False
    # The namespace also holds TorchScript's built-ins, which the dispatcher does not know.
    return bool(torch._C._dispatch_has_kernel(op.name()))


def to_torch(torch: Any, value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_torch(torch, item) for item in value]
    if isinstance(value, DType):
        return getattr(torch, value.value)
    if isinstance(value, np.ndarray):
        array = np.array(value, order="C")  # a copy, since the original may be read-only
        if array.dtype == DType.BFLOAT16.numpy:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    return value


def _to_numpy(torch: Any, value: Any) -> list:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _to_numpy(torch, item)]
    if value is None:  # an optional result that was not asked for
        return [np.empty(0, np.float32)]
    if not isinstance(value, torch.Tensor):
        return [value]
    tensor = value.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.dtype == torch.bfloat16:
        return [tensor.view(torch.int16).numpy().view(DType.BFLOAT16.numpy)]
    return [tensor.numpy()]
