"""Completes a dispatch's template into a shader. The text is the pipeline's cache key."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from delegate.compiler.codegen.accessors import accessor
from delegate.compiler.codegen.bindings import Binding
from delegate.compiler.codegen.parameters import Parameter, words_of
from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, Load, Storage
from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.kernel import wgsl_type
from delegate.ops.ir.primitives import Require
from delegate.ops.ir.sizes import Expr, Real, Size, highest
from delegate.ops.ir.tensor import Scalar
from delegate.schema.dtypes import DType
from delegate.shaders.render import render, with_library

MOST_GROUPS_PER_AXIS = 65535


@dataclass(frozen=True)
class Shader:
    code: str
    # In binding order; the parameters and the failure flag follow, if there are any.
    buffers: tuple[tuple[Storage, int, bool], ...]  # storage, part, writable
    parameters: tuple[Parameter, ...]
    can_fail: bool

    @property
    def bindings(self) -> tuple[str, ...]:
        """The type of each binding, as WebGPU names it."""
        kinds = ["storage" if writable else "read-only-storage" for _, _, writable in self.buffers]
        return (*kinds, *["uniform"] * bool(self.parameters), *["storage"] * self.can_fail)


def write_shader(
    dispatch: Dispatch,
    parts: Callable[[Storage], int],
    part_bytes: int,
    failures: list[str],
    specialise: bool,
) -> Shader:
    """`failures` collects the message for each failure code. Fixed sizes go into the text if
    `specialise`: that is faster to run, but is compiled again for each shape."""
    writer, launch = ShaderWriter(failures, specialise), dispatch.launch
    variables: dict[str, Any] = dict(launch.options)
    sizes = {name: writer.size(size) for name, size in launch.sizes.items()}
    variables.update(sizes, sizes=sizes)
    variables.update((name, writer.literal(x, DType.FLOAT32)) for name, x in launch.floats.items())
    pieces = [render(launch.template, **variables)]
    pieces += [accessor(writer, name, port) for name, port in dispatch.ports.items()]
    pieces += [f"fn {name}{rest}" for rest, name in writer.functions.items()]
    buffers: list[tuple[Storage, int, bool]] = []
    for binding in writer.bindings.values():
        count = parts(binding.storage)
        pieces.append(binding.declarations(len(buffers), count, part_bytes))
        buffers += [(binding.storage, part, binding.writable) for part in range(count)]
    folds = not specialise or highest(launch.groups) > MOST_GROUPS_PER_AXIS
    groups = writer.size(launch.groups) if folds else None
    entry = render(
        "entry",
        groups=groups,
        threads=launch.threads,
        first=len(buffers),
        parameters=len(writer.parameters),
        can_fail=writer.can_fail,
        hides=writer.hides,
    )
    code = _completed("\n".join([*pieces, entry]))
    return Shader(code, tuple(buffers), tuple(writer.parameters), writer.can_fail)


_completed = lru_cache(maxsize=256)(with_library)  # a model's layers repeat their shaders


class ShaderWriter:
    """Collects what the generated functions of one shader share."""

    def __init__(self, failures: list[str], specialise: bool) -> None:
        self.failures = failures
        self.specialise = specialise
        self.parameters: list[Parameter] = []
        self.bindings: dict[tuple[Storage | None, DType, bool], Binding] = {}
        self.functions: dict[str, str] = {}
        self.can_fail = False
        self.hides = False

    def size(self, size: Size) -> str:
        # A literal 0 could make a constant expression that does not compile, such as n / 0u.
        if isinstance(size, int) and self.specialise and size != 0:
            return f"{size & 0xFFFFFFFF}u"
        return self._parameter(Parameter(size))

    def literal(self, value: Scalar, dtype: DType, hidden: bool = False) -> str:
        """Floats are always parameters: compilers fold x * 0.0 and the like, NaN or not.

        Mesa follows every path of a formula made of parameters alone, which can take hours,
        unless they are `hidden`.
        """
        kind = wgsl_type(dtype)
        if isinstance(value, Expr | Real):
            count = max(1, dtype.bits // 32)
            words = [self._parameter(Parameter(value, dtype, word)) for word in range(count)]
        elif dtype.is_float or dtype.is_complex or not self.specialise:
            words = [self._parameter(Parameter(word)) for word in words_of(value, dtype)]
        elif kind == "i32":
            return f"i32({(words_of(value, dtype)[0] ^ 2**31) - 2**31})"
        else:
            words = [f"{word}u" for word in words_of(value, dtype)]
        if hidden and words[0].startswith("parameters"):
            self.hides, words = True, [f"({word} | hidden_zero)" for word in words]
        bits = words[0] if len(words) == 1 else f"vec{len(words)}u({', '.join(words)})"
        if kind == "bool":
            return f"({bits} != 0u)"
        return bits if kind.endswith("u") else f"bitcast<{kind}>({bits})"

    def binding(self, load: Load, writable: bool) -> Binding:
        assert load.storage is not None
        key = (load.storage, load.element, writable)
        if key not in self.bindings:
            self.bindings[key] = Binding(load.storage, load.element, len(self.bindings), writable)
        return self.bindings[key]

    def function(self, term: Apply) -> str:
        typed = (f"{n}: {wgsl_type(x.dtype)}" for n, x in zip(ascii_lowercase, term.children))
        rest = (
            f"({', '.join(typed)}) -> {wgsl_type(term.dtype)} {{ return {term.primitive.code}; }}"
        )
        return self.functions.setdefault(rest, f"op{len(self.functions)}")

    def failure_code(self, term: Apply) -> str:
        assert isinstance(term.primitive, Require)
        names = [s.name for s in expressions.storages(term.children[0]) if s.role == "input"]
        culprits = "".join(f"input '{name}': " for name in names)
        message = f"{culprits}{term.source}: {term.primitive.message}"
        if message not in self.failures:
            self.failures.append(message)
        self.can_fail = True
        return self._parameter(Parameter(self.failures.index(message) + 1))

    def _parameter(self, parameter: Parameter) -> str:
        if not isinstance(parameter.number, Expr) or parameter not in self.parameters:
            self.parameters.append(parameter)
            return f"parameters.v{len(self.parameters) - 1}"
        return f"parameters.v{self.parameters.index(parameter)}"
