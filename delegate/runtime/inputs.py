"""Checks and converts the caller's values, and solves for the symbols in their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.sizes import Expr, Real, Size, as_linear, last_symbol
from delegate.ops.ir.tensor import Tensor
from delegate.runtime.tensors import GpuTensor, dtype_of
from delegate.schema.dtypes import DType
from delegate.schema.errors import InputError


class Binder:
    """Takes values for a list of tensors, run-time numbers and values that were fixed at export."""

    def __init__(self, slots: Sequence[tuple[str, Any]], first_symbol: int) -> None:
        """`slots` are (label, expected value). Symbols before `first_symbol` are bound already."""
        self._slots = slots
        self.places: list[str] = []
        self.expected: list[Size | Real] = []
        for label, slot in slots:
            if isinstance(slot, Tensor):
                self.places += [f"dim {dim} of {label}" for dim in range(slot.rank)]
                self.expected += slot.shape
            elif isinstance(slot, Expr | Real):
                self.places.append(label)
                self.expected.append(slot)
        # For each new symbol, the first place that determines it.
        self.solvers: dict[int, tuple[int, tuple[int, Expr, int] | None]] = {}
        for place, size in enumerate(self.expected):
            linear = None if isinstance(size, Real) else as_linear(size)
            if (linear or isinstance(size, Real)) and last_symbol([size]) >= first_symbol:
                self.solvers.setdefault(last_symbol([size]), (place, linear))
        self._evaluate = evaluator(self.expected)

    def bind(self, values: Sequence[Any], symbols: list[Any]) -> list[Any]:
        """Returns the values as arrays of the right dtypes, and fills in `symbols`."""
        if len(values) != len(self._slots):
            names = ", ".join(label for label, _ in self._slots)
            raise InputError(f"expected {len(self._slots)} inputs ({names}), got {len(values)}")
        found: list[Any] = []
        converted = []
        for value, (label, slot) in zip(values, self._slots):
            if isinstance(slot, Tensor):
                if type(value) is not np.ndarray or value.dtype != slot.dtype.numpy:
                    value = _as_tensor(value, slot.dtype, label)
                if value.ndim != len(slot.shape):
                    raise InputError(
                        f"{label} must have {slot.rank} dims, but its shape is {value.shape}"
                    )
                found += value.shape
            elif isinstance(slot, Expr | Real):
                dtype = DType.INT64 if isinstance(slot, Expr) else DType.FLOAT64
                found.append(_as_number(value, dtype, label))
            else:
                _check_fixed(value, slot, label)
            converted.append(value)
        for index, (place, linear) in self.solvers.items():
            symbols[index] = self._solve(place, found[place], *linear) if linear else found[place]
        if self._evaluate(symbols) != found:
            self._explain(symbols, found)
        return converted

    def _solve(self, place: int, size: int, scale: int, symbol: Expr, shift: int) -> int:
        value, remainder = divmod(size - shift, scale)
        if remainder:
            rule = f"a multiple of {scale}" + (f" plus {shift % scale}" if shift % scale else "")
        elif not symbol.low <= value <= symbol.high:
            low, high = sorted(bound * scale + shift for bound in (symbol.low, symbol.high))
            rule = f"at least {low}" if size < low else f"at most {high}"
        else:
            return value
        raise InputError(f"{self.places[place]} must be {rule}, but it is {size}")

    def _explain(self, symbols: list[Any], found: list[Any]) -> None:
        for place, size, wanted, got in zip(
            self.places, self.expected, self._evaluate(symbols), found
        ):
            if wanted != got and not isinstance(size, Real):
                solver = None if isinstance(size, int) else self.solvers.get(size.last_symbol)
                reason = f" to agree with {self.places[solver[0]]}" if solver else ""
                raise InputError(f"{place} must be {wanted}{reason}, but it is {got}")


def _as_tensor(value: Any, dtype: DType, label: str) -> np.ndarray[Any, Any] | GpuTensor:
    if type(value) is not GpuTensor:
        return as_array(value, dtype, label)
    if value.dtype != dtype.numpy:  # converting it would be a hidden trip through the host
        raise InputError(f"{label} must hold {dtype}, but it is {value!r}")
    return value


def as_array(value: Any, dtype: DType | None, label: str) -> np.ndarray[Any, Any]:
    """`value` as an array of `dtype`, unless that would change its meaning; by default, its own."""
    try:
        array = _unconverted(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{label} must be an array of {dtype or 'numbers'}: {error}") from None
    dtype = dtype or dtype_of(value.dtype if _is_torch(value) else array.dtype.name)
    kind = "f" if array.dtype.name == "bfloat16" else array.dtype.kind
    if kind not in ("biufc" if dtype.is_complex else "biuf"):
        found = "None" if value is None else f"{type(value).__name__} of {array.dtype}"
        raise InputError(f"{label} must be an array of {dtype}, but it is {found}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy, copy=False)
        if dtype.is_float or dtype.is_complex:  # rounding is what the caller asked for
            changed = np.isinf(result) & np.isfinite(array)
        else:
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            changed |= np.isinf(array)  # in float16, the least integer is -inf again
            # numpy rounds the integers in a list that also has floats.
            if kind == "f" and not _is_torch(value) and (abs(array) >= 2**53).any():
                changed |= np.asarray(value, object) != result.astype(object)
    if changed.any():
        raise InputError(f"{label} holds {array[changed].flat[0]}, which is no {dtype}")
    return result


def _unconverted(value: Any) -> np.ndarray[Any, Any]:
    if _is_torch(value):
        value = _from_torch(value)
    elif isinstance(value, list | tuple) and value and _is_torch(value[0]):
        value = [_unconverted(item) for item in value]
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    elif isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError("it has masked elements; fill them first")
    return np.asarray(value)


def _is_torch(value: Any) -> bool:
    return hasattr(value, "resolve_conj")


def _from_torch(tensor: Any) -> Any:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def _as_number(value: Any, dtype: DType, label: str) -> int | float:
    if type(value) is (int if dtype is DType.INT64 else float) and -(2**63) <= value < 2**63:
        return value
    array = as_array(value, dtype, label)
    if array.size != 1:
        raise InputError(f"{label} must be one number, but its shape is {array.shape}")
    number: int | float = array.item()
    return number


def _check_fixed(value: Any, fixed: Any, label: str) -> None:
    is_one = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
    plain = value.item() if is_one else value
    is_simple = plain is None or isinstance(plain, bool | int | float | complex | str)
    if not is_simple or (plain != fixed and repr(plain) != repr(fixed)):
        raise InputError(f"{label} was fixed to {fixed!r} at export, but it is {plain!r:.80}")
