"""The state of one shader while it is generated: parameters, bindings and helper functions."""

from __future__ import annotations

from collections.abc import Container
from string import ascii_lowercase

from delegate.compiler.codegen.bindings import Binding
from delegate.compiler.codegen.parameters import Parameter, words_of
from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, Load, Storage
from delegate.ops.ir.kernel import wgsl_type
from delegate.ops.ir.primitives import Require, UnlessFailed
from delegate.ops.ir.sizes import Expr, Real, Size
from delegate.ops.ir.tensor import Scalar
from delegate.schema.dtypes import DType


class ShaderWriter:
    """Collects what the generated functions of one shader share."""

    def __init__(
        self, failures: list[str], specialise: bool, written: Container[Storage], fxc: bool
    ) -> None:
        self._written = written
        self._inlines_integers = specialise and not fxc  # FXC would miscompile a model's masks
        self.failures = failures
        self.specialise = specialise
        self.parameters: list[Parameter] = []
        self.bindings: dict[tuple[Storage, DType], Binding] = {}
        self.functions: dict[str, str] = {}
        self.can_fail = False
        self.hides = False
        self.watches_range = False  # whether it rounds to float16, and so calls `watch_range`

    def size(self, size: Size) -> str:
        # A literal 0 could make a constant expression that does not compile, such as n / 0u.
        if isinstance(size, int) and self.specialise and size != 0:
            return f"{size & 0xFFFFFFFF}u"
        return self._parameter(Parameter(size))

    def literal(self, value: Scalar, dtype: DType, hidden: bool = False) -> str:
        """Floats are always parameters: compilers fold x * 0.0 and the like, NaN or not.

        `hidden` ORs in a zero that the compiler cannot see. Without it, Mesa explores every path of
        a formula made of parameters alone, which can take hours.
        """
        kind = wgsl_type(dtype)
        if isinstance(value, Expr | Real):
            count = max(1, dtype.bits // 32)
            words = [self._parameter(Parameter(value, dtype, word)) for word in range(count)]
        elif dtype.is_float or dtype.is_complex or not self._inlines_integers:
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

    def binding(self, load: Load) -> Binding:
        """The load's binding. WebGPU needs a storage that is read and written to have only one."""
        assert load.storage is not None
        key, writable = (load.storage, load.element), load.storage in self._written
        if key not in self.bindings:
            self.bindings[key] = Binding(load.storage, load.element, len(self.bindings), writable)
        return self.bindings[key]

    def function(self, expr: Apply) -> str:
        self.can_fail |= isinstance(expr.primitive, UnlessFailed)  # which binds the failure flag
        typed = (f"{n}: {wgsl_type(x.dtype)}" for n, x in zip(ascii_lowercase, expr.children))
        rest = (
            f"({', '.join(typed)}) -> {wgsl_type(expr.dtype)} {{ return {expr.primitive.code}; }}"
        )
        return self.functions.setdefault(rest, f"op{len(self.functions)}")

    def failure_code(self, expr: Apply) -> str:
        assert isinstance(expr.primitive, Require)
        names = [s.name for s in expressions.storages(expr.children[0]) if s.role == "input"]
        culprits = "".join(f"input '{name}': " for name in names)
        return self.failure(f"{culprits}{expr.source}: {expr.primitive.message}")

    def failure(self, message: str) -> str:
        """Registers a failure message, and returns WGSL for the code that the shader reports it
        by."""
        if message not in self.failures:
            self.failures.append(message)
        self.can_fail = True
        return self._parameter(Parameter(self.failures.index(message) + 1))

    def _parameter(self, parameter: Parameter) -> str:
        if not isinstance(parameter.number, Expr) or parameter not in self.parameters:
            self.parameters.append(parameter)
            return f"parameters.v{len(self.parameters) - 1}"
        return f"parameters.v{self.parameters.index(parameter)}"
