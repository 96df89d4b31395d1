"""Mends, for the time of an export, shape and dtype inference that torch gets wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._decomp import decompositions
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental import symbolic_shapes

from delegate.export.names import aten
from delegate.schema.errors import UnsupportedError

_Fake = Callable[..., Any]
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
        is_flat = dim is None or (dim, x.dim()) == (0, 1)  # then unasked results are empty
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
    """For a choice that torch makes only for speed, by strides that may be equal by chance."""

    def choose(*args: Any) -> Any:
        provable = symbolic_shapes.statically_known_true
        with mock.patch.object(symbolic_shapes, "guard_or_false", provable):
            return original(*args)

    return choose


def _tolerant(original: _Fake) -> _Fake:
    """Torch's solver for advice on dims fails where an equation holds over a whole range."""

    def solve(constraints: Any) -> None:
        try:
            original(constraints)
        except AssertionError as error:
            if "Expected an equality constraint" not in str(error):
                raise
            solve(constraints)  # it has dropped that symbol

    return solve


@contextlib.contextmanager
def mended_inference() -> Iterator[None]:
    mends = dict.fromkeys(_UNIQUES, _unique) | {
        aten.bincount.default: _bincount,
        aten.masked_select.default: _masked_select,
        aten.unique_consecutive.default: _unique_consecutive,
    }
    fakes = {op: mend(op_implementations_dict[op]) for op, mend in mends.items()}
    should_fold = _without_guards(decompositions.should_fold)
    solve = _tolerant(symbolic_shapes.DimConstraints.solve)
    with (
        mock.patch.dict(op_implementations_dict, fakes),
        mock.patch.object(_meta_registrations, "pooling_output_shape_pad_lr", _pooled_size),
        mock.patch.object(decompositions, "should_fold", should_fold),
        mock.patch.object(symbolic_shapes.DimConstraints, "solve", solve),
    ):
        yield


def refuse_unmended(program: torch.export.ExportedProgram) -> None:
    """In a program that the caller exported, a wrong dtype has spread through the graph."""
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
