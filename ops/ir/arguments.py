"""Reads a call's arguments by the annotations of the op's function.

Files share scalars by numeric value, so an integer may arrive as a Double and a float as an Int.
This is the one place that sorts them out. `int`, `float` and `bool` are fixed values; `Size` and
`Scalar` may also vary between calls; lists are `Sequence[...]`.
"""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeAlias

from delegate.ops.ir.sizes import Expr, Real
from delegate.ops.ir.tensor import Tensor
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError
from delegate.schema.graph import Argument, Ref

# An argument that has no bearing on the result, such as a device or a memory format.
Ignored: TypeAlias = object
# An unused integer, or list of integers. Its type is still checked, to catch a damaged file.
UnusedIntegers: TypeAlias = int | Expr | Sequence[int | Expr] | None
# The dtype of the call's first result. Files leave dtype arguments out, so it is read from there.
# It may also be a keyword-only parameter that the schema lacks.
ResultDType: TypeAlias = Annotated[DType, "result"]


class SymbolicArgument(FormatError):
    """An argument varies between calls where the op needs a fixed one."""


@dataclass(frozen=True)
class _Kind:
    """The types of value that a parameter's annotation accepts."""

    classes: frozenset[type]
    items: _Kind | None = None  # for a list

    def __str__(self) -> str:
        names = {
            Tensor: "a tensor",
            float: "a number",
            int: "an integer",
            bool: "a bool",
            str: "a string",
            DType: "a dtype",
            types.NoneType: "None",
        }
        wanted = [name for kind, name in names.items() if kind in self.classes]
        return " or ".join([*wanted, *(["a list"] if self.items else [])])


@dataclass(frozen=True)
class _Parameter:
    name: str
    kind: _Kind | None  # None: the result's dtype
    default: Any


def _kind(annotation: Any) -> _Kind:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    lists = [option for option in options if typing.get_origin(option) is Sequence]
    items = _kind(typing.get_args(lists[0])[0]) if lists else None
    return _Kind(frozenset(option for option in options if option not in lists), items)


@cache
def _signature(function: Callable[..., Any]) -> tuple[list[_Parameter], bool, list[str]]:
    """Returns the positional parameters, whether there is a `*args`, and the names of the
    keyword-only `ResultDType` parameters."""
    hints = typing.get_type_hints(function, include_extras=True)
    positional, variadic, keywords = [], False, []
    for name, parameter in inspect.signature(function).parameters.items():
        is_dtype = hints[name] == ResultDType
        if parameter.kind is parameter.VAR_POSITIONAL:
            variadic = True
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            kind = None if is_dtype else _kind(hints[name])
            positional.append(_Parameter(name, kind, parameter.default))
        elif is_dtype:
            keywords.append(name)
    return positional, variadic, keywords


def call(
    function: Callable[..., Any],
    args: Sequence[Argument],
    resolve: Callable[[Ref], Any],
    result_dtype: DType | None,
) -> Any:
    """Calls an op's function on a node's arguments."""
    parameters, variadic, keywords = _signature(function)
    if len(args) > len(parameters) and not variadic:
        raise FormatError(f"expected at most {len(parameters)} arguments, found {len(args)}")
    values: list[Any] = []
    for position, parameter in enumerate(parameters):
        if parameter.kind is None:
            values.append(result_dtype)
        elif position < len(args):
            values.append(_read(parameter.name, parameter.kind, args[position], resolve))
        elif parameter.default is inspect.Parameter.empty:
            raise FormatError(f"argument '{parameter.name}' is missing")
        else:
            values.append(parameter.default)
    if result_dtype is None and (keywords or any(p.kind is None for p in parameters)):
        raise FormatError("the result must be a tensor")
    if result_dtype is not None:
        _settle_scalars(parameters, values, result_dtype)
    return function(*values, **dict.fromkeys(keywords, result_dtype))


def with_whole_numbers(name: str, args: tuple[Argument, ...]) -> tuple[Argument, ...]:
    """Converts the Doubles of a scalar op with an integer result to ints, unless the op rounds."""
    if name in ("sym_int", "trunc", "floor", "ceil", "round"):
        return args
    return tuple(
        _whole(f"operand {position}", arg) if isinstance(arg, float) else arg
        for position, arg in enumerate(args)
    )


def _whole(name: str, value: float) -> int:
    if not _is_whole(value):
        raise FormatError(
            f"argument '{name}' must be a whole number in [-2^63, 2^63), but it is {value!r}"
        )
    return int(value)


def _is_whole(value: float) -> bool:
    return math.isfinite(value) and value.is_integer() and -(2.0**63) <= value < 2.0**63


def _read(name: str, kind: _Kind, argument: Any, resolve: Callable[[Ref], Any]) -> Any:
    accepted = kind.classes
    if object in accepted:
        return None
    if isinstance(argument, tuple) and kind.items:
        return tuple(_read(name, kind.items, item, resolve) for item in argument)
    value = resolve(argument) if isinstance(argument, Ref) else argument
    if isinstance(argument, Ref) and not isinstance(value, Tensor):
        if accepted & {int, float, bool} and not accepted & {Expr, Real}:
            raise SymbolicArgument(f"argument '{name}' must be fixed, but it is symbolic ({value})")
        if isinstance(value, Expr) and Expr not in accepted:
            value = Real("float", (value,))
    if type(value) in accepted:
        return value
    if type(value) is int and float in accepted:
        return float(value)
    if type(value) is float and int in accepted:
        return _whole(name, value)
    found = "a list" if isinstance(value, tuple) else repr(value)[:80]
    raise FormatError(f"argument '{name}' must be {kind}, but it is {found}")


def _settle_scalars(parameters: list[_Parameter], values: list[Any], result: DType) -> None:
    """Makes each scalar an int or a float to suit the result's dtype, if no operand is a float.

    The file may store 1 and 1.0 as one value, but they promote an integer tensor differently.
    """
    if any(isinstance(v, Tensor) and (v.dtype.is_float or v.dtype.is_complex) for v in values):
        return
    for position, (parameter, value) in enumerate(zip(parameters, values)):
        if parameter.kind is not None and {int, float} <= parameter.kind.classes:
            if result.is_integer and type(value) is float and _is_whole(value):
                values[position] = int(value)
            elif result.is_float and type(value) is int and float(value) == value:
                values[position] = float(value)
