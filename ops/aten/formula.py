"""A pointwise op as one WGSL expression for each kind of dtype."""

from dataclasses import dataclass

from delegate.ops.aten.casts import cast, wrap_or_round
from delegate.ops.aten.promotion import float_dtype, result_dtype
from delegate.ops.ir.build import compute
from delegate.ops.ir.registry import op
from delegate.ops.ir.tensor import Operand, Tensor
from delegate.ops.ir.tracing import supported
from delegate.schema.dtypes import DType


@dataclass(frozen=True)
class Formula:
    """Calling a formula promotes and broadcasts the operands. A dtype without WGSL is
    unsupported."""

    name: str
    f32: str = ""  # also for float16 and bfloat16
    i32: str = ""  # also for the smaller integers
    i64: str = ""
    boolean: str = ""
    c64: str = ""
    f64: str = ""
    c128: str = ""
    floats: bool = False  # integers and bools become float32 first
    predicate: bool = False  # the result is a bool
    closed: bool = False  # the result always fits a dtype under 32 bits, with no rounding or wrap
    cheap: bool = False

    def __call__(
        self, *operands: Operand, dtype: DType | None = None, factors: tuple[Operand, ...] = ()
    ) -> Tensor:
        """`factors` are further operands, which stay float32 when the dtype is a 16-bit float."""
        dtype = dtype or (float_dtype if self.floats else result_dtype)(*operands)
        code = self._code(dtype)
        supported(bool(code), f"{self.name} is not computed in {dtype}")
        precise = DType.FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype
        return compute(
            code if self.closed or self.predicate else wrap_or_round(code, dtype),
            *(cast(x, dtype) for x in operands),
            *(cast(x, precise) for x in factors),
            dtype=DType.BOOL if self.predicate else dtype,
            name=self.name,
            cheap=self.cheap or self.predicate,
        )

    def _code(self, dtype: DType) -> str:
        return {
            DType.BOOL: self.boolean,
            DType.INT64: self.i64,
            DType.FLOAT64: self.f64,
            DType.COMPLEX64: self.c64,
            DType.COMPLEX128: self.c128,
        }.get(dtype, self.f32 if dtype.is_float else self.i32)


def register(formula: Formula, arity: int, *overloads: str) -> None:
    """Makes a formula of one or two operands the ATen op of its name."""

    def unary(x: Tensor) -> Tensor:
        return formula(x)

    def binary(a: Operand, b: Operand) -> Tensor:
        return formula(a, b)

    names = [f"aten.{formula.name}.{overload}" for overload in overloads or ["default"]]
    op(*names)(unary if arity == 1 else binary)
