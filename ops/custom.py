"""Ops that a user registers, each as a shape function and WGSL for one element of a result."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from delegate.ops.aten.casts import cast
from delegate.ops.ir.build import compute, fill, require
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, wgsl_type
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.registry import OPS, TORCHVISION
from delegate.ops.ir.sizes import Expr, Real, Size, all_of, ceil_div, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import need, supported
from delegate.ops.ir.view import reshape
from delegate.schema.dtypes import DType
from delegate.schema.errors import InputError

_THREADS = 64
_NAME = re.compile(r"([A-Za-z_]\w*)(?:::|\.)(\w+)(?:\.(\w+))?", re.ASCII)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_OWN = "custom_"  # keeps the user's functions apart from ours, whatever later releases add


class TensorType(NamedTuple):
    """What a shape function sees of a tensor. A size that varies allows + - * // and %."""

    shape: Shape
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class CustomOp:
    name: str
    shape: Callable[..., Any]
    parameters: tuple[str, ...]
    source: str
    entries: frozenset[str]
    loops: Callable[..., Any] | None

    def __call__(self, args: Sequence[Any], dtypes: Sequence[DType]) -> list[Tensor]:
        """`dtypes` are those that the file declares for the results."""
        if len(args) != len(self.parameters):
            raise InputError(
                f"{self.name} has {len(args)} arguments, but its shape function takes "
                f"{len(self.parameters)}"
            )
        operands: list[Tensor] = []
        parameters = []
        for name, arg in zip(self.parameters, args):
            kind, tensors = _as_operands(name, arg)
            ports = tuple(str(len(operands) + index) for index in range(len(tensors)))
            parameters.append((name, kind, ports))
            operands += tensors
        seen = [TensorType(x.shape, str(x.dtype)) if isinstance(x, Tensor) else x for x in args]
        shapes = self._ask("shape", lambda: _shapes(self.shape(*seen), len(dtypes)))
        loops = self._ask("loops", lambda: _size(self.loops(*seen) if self.loops else 0))
        flat = tuple(reshape(x, (x.numel,)) for x in operands)
        results = []
        for position, (shape, dtype) in enumerate(zip(shapes, dtypes)):
            entry = f"compute{position}" if len(dtypes) > 1 else "compute"
            if entry not in self.entries:
                raise InputError(f"the WGSL of {self.name} must define fn {entry}(index: u32)")
            need(all_of(*(size >= 0 for size in shape)), "a result has the shape {}", shape)
            all_shapes = (*(x.shape for x in operands), shape)
            kernel = Custom(self.source, _OWN + entry, tuple(parameters), all_shapes, loops)
            result = Tensor(kernel, flat, (product(shape),), _computed_as(dtype))
            results.append(reshape(result, shape))
        return results

    def _ask(self, what: str, question: Callable[[], Any]) -> Any:
        try:
            return question()
        except Exception as error:
            raise InputError(f"the {what} function of {self.name} failed: {error!r}") from error


CUSTOM_OPS: dict[str, CustomOp] = {}


def register_op(
    name: str, *, shape: Callable[..., Any], wgsl: str, loops: Callable[..., Any] | None = None
) -> None:
    """Gives a `torch.library` op a GPU kernel, for what this process exports or loads from now on.

    Args:
        name: As in "mylib::op", or "mylib::op.overload".
        shape: Takes the op's arguments, with `.shape`, `.ndim` and `.dtype` for a tensor, and
            returns the result's shape, or a list of shapes for several results.
        wgsl: Defines `fn compute(index: u32)`, which returns the element at a row-major index;
            `compute0`, `compute1` and so on for several results. It reads an argument `x` of
            `shape` with `load_x(index)`, `size_x(dim)` and `numel_x()`, and a number with
            `load_x()`.
        loops: Takes the same arguments, and returns the most loop iterations for one element.
    """
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None:
        raise InputError(f"name must be a string such as 'mylib::op', but it is {name!r:.80}")
    full_name = f"{parts[1]}.{parts[2]}.{parts[3] or 'default'}"
    if parts[1] == "aten" or (full_name in OPS and not full_name.startswith(TORCHVISION)):
        raise InputError(f"{full_name} is not a custom op, so it cannot be registered")
    if not isinstance(wgsl, str) or not callable(shape) or not (loops is None or callable(loops)):
        raise InputError("wgsl must be a string, and shape and loops must be functions")
    declared = inspect.signature(shape).parameters.values()
    for parameter in declared:
        is_plain = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not is_plain or parameter.name == "result":
            raise InputError(
                f"shape needs a plain parameter, not named 'result', for each argument of the op; "
                f"it has {parameter}"
            )
    functions = frozenset(re.findall(r"\bfn\s+(\w+)", _COMMENT.sub("", wgsl)))
    source = re.sub(
        r"(?<![\w@])\w+(?=\s*\()", lambda m: _OWN + m[0] if m[0] in functions else m[0], wgsl
    )
    names = tuple(parameter.name for parameter in declared)
    CUSTOM_OPS[full_name] = CustomOp(full_name, shape, names, source, functions, loops)


@dataclass(frozen=True)
class Custom(Kernel):
    """One thread for each element of a flat result, over flat arguments."""

    streams = False

    source: str
    entry: str
    parameters: tuple[tuple[str, str, tuple[str, ...]], ...]  # name, kind, ports
    shapes: tuple[Shape, ...]  # of the arguments and of the result, before they were flattened
    loops: Size

    def is_fixed(self) -> bool:
        return all(isinstance(n, int) for shape in self.shapes for n in (*shape, self.loops))

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        reads = {str(port): Access(arg) for port, arg in enumerate(args)}
        shapes = dict(zip([*reads, "out"], self.shapes))
        sizes = {f"count_{port}": product(shape) for port, shape in shapes.items()}
        for port, shape in shapes.items():
            sizes.update((f"size_{port}_{dim}", size) for dim, size in enumerate(shape))
        options = {
            "source": self.source,
            "entry": self.entry,
            "parameters": self.parameters,
            "threads": _THREADS,
            "ranks": {port: len(shape) for port, shape in shapes.items()},
            "types": {port: wgsl_type(arg.dtype) for port, arg in zip(reads, args)},
        }
        groups, writes = ceil_div(out.numel, _THREADS), {"out": Access(out)}
        yield Launch(
            "custom", "custom", reads, writes, groups, _THREADS, options, sizes, loops=self.loops
        )


def _computed_as(dtype: DType) -> DType:
    is_wide = dtype is DType.FLOAT64 or dtype.is_complex
    supported(not is_wide, f"a registered kernel cannot take or give {dtype}")
    return DType.FLOAT32 if dtype.is_float else DType.INT32 if dtype.is_integer else dtype


def _as_operands(name: str, arg: Any) -> tuple[str, list[Tensor]]:
    """How the WGSL sees an argument. None is an empty list; a string or a dtype is not seen."""
    if isinstance(arg, Tensor):
        if arg.dtype is DType.INT64:
            fits = compute("a.y == i64_from_i32(bitcast<i32>(a.x)).y", arg, dtype=DType.BOOL)
            arg = require(arg, fits, f"argument '{name}' holds {{}}, which is past 32 bits")
        return "tensor", [cast(arg, _computed_as(arg.dtype))]
    if isinstance(arg, tuple):
        return "list", [_number(name, item) for item in arg]
    if arg is None or isinstance(arg, str | DType):
        return "list", []
    return "number", [_number(name, arg)]


def _number(name: str, value: Any) -> Tensor:
    is_number = isinstance(value, bool | int | float | Expr | Real)
    supported(is_number, f"a registered kernel cannot take {value!r:.80} in argument '{name}'")
    if isinstance(value, bool | float | Real):
        return fill(value, DType.BOOL if isinstance(value, bool) else DType.FLOAT32)
    fits = all_of(value >= -(2**31), value < 2**31)
    supported(fits is not False, f"argument '{name}' is {value}, which is past 32 bits")
    need(fits, "argument '{}' is {}, which is past 32 bits", name, value)
    return fill(value, DType.INT32)


def _shapes(returned: Any, count: int) -> list[Shape]:
    shapes = [tuple(map(_size, shape)) for shape in (returned if count > 1 else [returned])]
    if len(shapes) != count:
        raise ValueError(f"the op has {count} results, not {len(shapes)}")
    return shapes


def _size(value: Any) -> Size:
    if not isinstance(value, Integral | Expr):
        raise TypeError(f"a size must be an integer, not {value!r:.80}")
    return value if isinstance(value, Expr) else int(value)
