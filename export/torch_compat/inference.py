"""Patches for the shape and dtype inference that torch gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes

from delegate.export.names import aten
from delegate.export.torch_compat.divisions import SHORT_DIVISIONS
from delegate.export.torch_compat.patches import Patch, patched
from delegate.schema.errors import UnsupportedError

_Fake = Callable[..., Any]
_FAKE_KERNELS = "torch._subclasses.fake_impls:op_implementations_dict"
_SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"
_UNIQUES = (aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)


def _bincount(original: _Fake) -> _Fake:
    def infer(mode: Any, op: Any, x: Any, weights: Any = None, *rest: Any, **named: Any) -> Any:
        counts = original(mode, op, x, weights, *rest, **named)
        if weights is None:
            return counts.new_empty(counts.shape, dtype=torch.int64)
        dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
        return counts.new_empty(counts.shape, dtype=dtype)

    return infer


def _unique(original: _Fake) -> _Fake:
    def infer(*args: Any, **named: Any) -> Any:
        values, *indices = original(*args, **named)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in indices)

    return infer


def _unique_consecutive(original: _Fake) -> _Fake:
    def infer(
        mode: Any, op: Any, x: Any, inverse: bool = False, counts: bool = False, dim: Any = None
    ) -> Any:
        is_flat = dim is None or (dim, x.dim()) == (
            0,
            1,
        )  # then results that were not asked for are empty
        dim = None if is_flat else dim % max(x.dim(), 1)
        return _unique(original)(mode, op, x, inverse, counts, dim)

    return infer


def _masked_select(original: _Fake) -> _Fake:
    """Torch bounds the result by the tensor's size, though the mask may broadcast it."""

    def infer(mode: Any, op: Any, x: Any, mask: Any) -> Any:
        return original(mode, op, x.new_empty(torch.broadcast_shapes(x.shape, mask.shape)), mask)

    return infer


def _pooled_size(
    size: Any, kernel: Any, before: Any, after: Any, stride: Any, dilation: Any, ceil_mode: bool
) -> Any:
    """Torch's formula branches on remainders, which ties the graph to a size's parity."""
    slack = before + after - dilation * (kernel - 1) - 1
    if ceil_mode:  # the last window still starts before the input's end
        slack = min(slack + stride - 1, before - 1)
    return (size + slack) // stride + 1


def _without_guards(original: _Fake) -> _Fake:
    """Torch picks matmul's form by comparing strides, and a guard on that would fix a dim."""

    def choose(*args: Any) -> Any:
        provable = symbolic_shapes.statically_known_true
        with patched([Patch(_SYMBOLIC_SHAPES, "guard_or_false", lambda _: provable)]):
            return original(*args)

    return choose


def _tolerant(original: _Fake) -> _Fake:
    """The solver behind torch's suggested fixes raises if an equation holds for a whole range."""

    def solve(constraints: Any) -> None:
        try:
            original(constraints)
        except AssertionError as error:
            if "Expected an equality constraint" not in str(error):
                raise
            solve(constraints)  # the failed attempt removed that symbol

    return solve


INFERENCE_PATCHES = (
    Patch(_FAKE_KERNELS, aten._unique2.default, _unique),
    Patch(_FAKE_KERNELS, aten.unique_dim.default, _unique),
    Patch(_FAKE_KERNELS, aten.unique_consecutive.default, _unique_consecutive),
    Patch(_FAKE_KERNELS, aten.bincount.default, _bincount),
    Patch(_FAKE_KERNELS, aten.masked_select.default, _masked_select),
    Patch("torch._meta_registrations", "pooling_output_shape_pad_lr", lambda _: _pooled_size),
    Patch("torch._decomp.decompositions", "should_fold", _without_guards),
    Patch(f"{_SYMBOLIC_SHAPES}:DimConstraints", "solve", _tolerant),
    SHORT_DIVISIONS,
)


def refuse_wrong_dtypes(program: torch.export.ExportedProgram) -> None:
    """A program that the caller traced without these patches may have wrong dtypes throughout."""
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.target is aten.bincount.default:
            weighted = len(node.args) > 1 and node.args[1] is not None
            wrong = not value.dtype.is_floating_point if weighted else value.dtype != torch.int64
        else:
            wrong = node.target in _UNIQUES and any(x.dtype != torch.int64 for x in value[1:])
        if wrong:
            raise UnsupportedError(
                f"{node.target}: torch {torch.__version__} inferred a wrong dtype for it; "
                "pass the module itself to export, or use a newer torch"
            )
