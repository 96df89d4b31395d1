"""The reduction kernel: x[rows, n] to y[rows]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch, vector_type, wgsl_type
from delegate.ops.ir.layout import inner_stride
from delegate.ops.ir.sizes import (
    Condition,
    Size,
    all_of,
    any_of,
    ceil_div,
    divides,
    highest,
    maximum,
    minimum,
    round_up,
)
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.tuning.costs import first_of
from delegate.schema.dtypes import DType

Kind: TypeAlias = Literal["sum", "prod", "max", "min", "argmax", "argmin"]

_MOST_UNROLLED = 49
_MOST_SPLITS = 1024
# The fewest elements of a row for each workgroup of a split reduction. Columns need a 16th of it.
_LEAST_CHUNK = 4096

# By WGSL type: the code that combines or compares two values, then the identity.
# Float infinities are parameters.
_FOLDS = {
    "sum": {"f32": "a + b", "i32": "a + b", "vec2u": "i64_add(a, b)", "vec2f": "a + b"},
    "prod": {"f32": "a * b", "i32": "a * b", "vec2u": "i64_mul(a, b)"},
    "max": {"f32": "nan_max(a, b)", "i32": "max(a, b)", "vec2u": "i64_max(a, b)"},
    "min": {"f32": "nan_min(a, b)", "i32": "min(a, b)", "vec2u": "i64_min(a, b)"},
}
_BEATS = {
    "max": {"f32": "!is_nan(b) & (is_nan(a) | (a > b))", "i32": "a > b", "vec2u": "i64_less(b, a)"},
    "min": {"f32": "!is_nan(b) & (is_nan(a) | (a < b))", "i32": "a < b", "vec2u": "i64_less(a, b)"},
}
_FLOAT_IDENTITIES = {"sum": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}
_IDENTITIES = {
    "sum": {"i32": "0i", "vec2u": "vec2u()", "vec2f": "vec2f()"},
    "prod": {"i32": "1i", "vec2u": "vec2u(1u, 0u)"},
    "max": {"i32": "i32(-2147483648)", "vec2u": "vec2u(0u, 0x80000000u)"},
    "min": {"i32": "2147483647i", "vec2u": "vec2u(0xffffffffu, 0x7fffffffu)"},
}


def can_reduce(kind: Kind, dtype: DType) -> bool:
    return dtype is not DType.FLOAT64 and wgsl_type(dtype) in _FOLDS[kind.removeprefix("arg")]


@dataclass(frozen=True)
class _Division:
    """How a workgroup's threads divide: over rows, over n, and which axis their vectors span."""

    across: int
    along: int
    vector: int

    @property
    def rows(self) -> int:
        return self.across * (1 if self.vector else 4)


_DIVISIONS = {
    "reduce/serial": _Division(128, 1, 0),
    "reduce/columns": _Division(16, 16, 0),
    "reduce/short-rows": _Division(16, 16, 1),
    "reduce/long-rows": _Division(1, 256, 1),
}


@dataclass(frozen=True)
class Reduce(Kernel):
    kind: Kind

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        (x,) = args
        rows, n = x.shape
        row_stride, step_stride = map(inner_stride, x.layout.dims)
        by_columns = row_stride != 0 and (step_stride == 0 or row_stride < step_stride)
        # With many rows, each thread reduces a whole one, if that keeps the reads coalesced.
        overlap = by_columns or row_stride == step_stride == 1
        plenty = all_of(rows >= 512 * caps.cores, n <= (1024 if overlap else 32))
        routes = first_of(
            caps,
            {
                "reduce/serial": any_of(n <= (25 if by_columns else 9), plenty),
                "reduce/columns": by_columns,
                "reduce/short-rows": n <= 512,
                "reduce/long-rows": True,
            },
        )
        for route, when in routes.items():
            division = _DIVISIONS[route]
            wanted = ceil_div(4 * caps.cores, maximum(ceil_div(rows, division.rows), 1))
            worthwhile = n // (_LEAST_CHUNK if division.vector else _LEAST_CHUNK // 16)
            splits = maximum(minimum(minimum(wanted, worthwhile), _MOST_SPLITS), 1)
            splits = maximum(splits, ceil_div(n, division.along * 16384))  # bounds a thread's loop
            if all_of(when, splits <= 1) is not False:
                yield self._launch(caps, route, division, x, out, all_of(when, splits <= 1))
            when = all_of(when, splits > 1)
            if when is not False:
                reserve = 0 if isinstance(splits, int) else 8 * caps.cores * division.rows
                partial = Scratch((rows, splits), x.dtype, reserve)
                at = Scratch(partial.shape, DType.INT32, reserve) if "arg" in self.kind else None
                yield self._launch(caps, route, division, x, partial, when, at)
                yield self._launch(
                    caps, f"{route} merge", _DIVISIONS["reduce/short-rows"], partial, out, when, at
                )

    def _launch(
        self,
        caps: Caps,
        route: str,
        division: _Division,
        x: Tensor | Scratch,
        y: Tensor | Scratch,
        when: Condition,
        at: Scratch | None = None,
    ) -> Launch:
        rows, n = x.shape
        fold, kind = self.kind.removeprefix("arg"), wgsl_type(x.dtype)
        merges, partial = isinstance(x, Scratch), isinstance(y, Scratch)
        splits: Size = y.shape[1] if partial else 1
        chunk = round_up(ceil_div(n, splits), 4) if partial else n
        unrolls = division.along == 1 and not partial and isinstance(n, int) and n <= _MOST_UNROLLED
        loops = ceil_div(chunk, division.along * (4 if division.vector else 1))
        rolled = caps.fxc and fold != self.kind  # FXC is slow on the code that compares indices
        stored = None if division.vector else 0
        reads, writes = {"x": Access(x, division.vector)}, {"y": Access(y, stored)}
        if at is not None:
            (reads if merges else writes)["at"] = Access(at, division.vector if merges else stored)
        options = {
            "T": kind,
            "V": vector_type(x.dtype),
            "step": _FOLDS[fold][kind],
            "beats": _BEATS[fold][kind] if fold != self.kind else "",
            "identity": _IDENTITIES[fold].get(kind),
            "across": division.across,
            "along": division.along,
            "vector": division.vector,
            "ragged": not divides(4, n),
            "unrolled": n if unrolls else 0,
            "long": highest(loops) >= 4 and not rolled,
            "merges": merges,
            "partial": partial,
        }
        launch = Launch(
            "reduce",
            route,
            reads,
            writes,
            groups=ceil_div(rows, division.rows) * splits,
            threads=division.across * division.along,
            options=options,
            sizes={"rows": rows, "n": n, "splits": splits, "chunk": chunk},
            floats={"identity": _FLOAT_IDENTITIES[fold]} if kind == "f32" else {},
            when=when,
            loops=loops,
            flops=rows * n,
        )
        stride = 1 if division.vector else division.across
        along_n = Fold(launch.threads, division.along, stride, caps.subgroup, rolled=rolled)
        return with_folds(caps, launch, along_n=along_n)


@dataclass(frozen=True)
class ReduceWindow(Reduce):
    """A reduction over a few neighbours, whose result is an activation like its input."""

    half_storage: ClassVar[bool] = True
