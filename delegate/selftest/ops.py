"""Ops with numpy's results: the other kernels, index arithmetic, and the values that GPUs and their
compilers are known to get wrong. Each entry is a function from a `Graph` to a `Result`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from delegate.runtime.tensors import dtype_of
from delegate.schema.graph import Argument
from delegate.selftest.graph import Array, Graph
from delegate.selftest.layers import Result, log_softmax

Sample: TypeAlias = Callable[[Graph], Result]

# Subnormals are left out, as GPUs flush them.
_FLOATS = np.array([0, 1e-30, 1e-4, 0.5, 1, 1.5, 2.5, 3, 20, 88, 100, 1e4, 1e10, 3e38, np.inf])
_HARD = np.concatenate([_FLOATS, -_FLOATS, [np.nan]]).astype(np.float32)
_INTEGERS = np.array([1, 2, 3, 7, 2**16 + 1, 2**31 - 1, 2**31, 2**32 + 5, 2**53 + 1, 2**62 + 3])


def _call(graph: Graph, name: str, args: Sequence[Any], expected: Array, *more: Array) -> Result:
    """Arrays among `args` become inputs. `more` are the op's further results."""
    given: list[Argument] = [graph.input(x) if isinstance(x, np.ndarray) else x for x in args]
    results = [x.astype(np.float32) if x.dtype == np.float64 else x for x in (expected, *more)]
    shapes, dtypes = [x.shape for x in results], [x.dtype for x in results]
    return Result(graph.call(name, given, *shapes, dtype=dtypes), lambda: results[0])


def _on_values(name: str, function: Callable[..., Array], values: Array, count: int) -> Sample:
    """An op on every combination of `count` of the values."""
    operands = list(map(np.array, zip(*itertools.product(values, repeat=count))))
    return lambda graph: _call(graph, f"aten.{name}", operands, function(*operands))


def _along(
    name: str, function: Callable[..., Array], shape: tuple[int, int], dim: int, graph: Graph
) -> Result:
    x = graph.random(*shape)
    dims = (dim,) if name in ("sum.dim_IntList", "amax.default") else dim
    return _call(graph, f"aten.{name}", [x, dims], function(x.astype(np.float64), dim))


def _softmax(length: int, graph: Graph) -> Result:
    x = graph.random(3, length, scale=4)
    x[0, ::2], x[1, 3:] = -np.inf, np.finfo(np.float32).min
    return _call(graph, "aten._log_softmax.default", [x, 1, False], log_softmax(x))


def _masked_attention(graph: Graph) -> Result:
    q, k, mask = graph.random(1, 2, 20, 8), graph.random(1, 2, 90, 8), graph.random(20, 90)
    mask[::2, :70], mask[1::2, 5:] = -np.inf, np.finfo(np.float32).min
    expected = np.exp(log_softmax(q @ k.mT / 8**0.5 + mask)) @ k
    return _call(graph, "aten.scaled_dot_product_attention.default", [q, k, k, mask], expected)


def _layer_norm(graph: Graph) -> Result:
    x = graph.random(5, 301) + 100
    centred = x - x.mean(1, np.float64, keepdims=True)
    expected, row = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5), x[:, :1]
    args = x, (301,), None, None, 1e-5
    return _call(graph, "aten.native_layer_norm.default", args, expected, row, row)


def _sort(graph: Graph) -> Result:
    x = graph.random(2, 3001)
    return _call(graph, "aten.sort.default", [x, 1], np.sort(x), np.argsort(x))


def _search(graph: Graph) -> Result:
    edges, x = np.sort(graph.random(100)), graph.random(300)
    return _call(graph, "aten.searchsorted.Tensor", [edges, x], np.searchsorted(edges, x))


def _scatter_add(graph: Graph) -> Result:
    x, index, source = graph.random(7), graph.integers(7, 900), graph.random(900)
    expected = x + np.bincount(index, source, 7)
    return _call(graph, "aten.scatter_add.default", [x, 0, index, source], expected)


def _padding(graph: Graph) -> Result:
    x = graph.random(3, 5, 6)
    expected = np.pad(x, [(0, 0), (1, 2), (3, 1)])
    return _call(graph, "aten.constant_pad_nd.default", [x, (3, 1, 1, 2), 0.0], expected)


def _rotary(size: int, graph: Graph) -> Result:
    x, cos, sin = graph.random(1, 5, 3, size), *(graph.random(5, size // 2) for _ in range(2))
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * (cos + 1j * sin)[:, None]
    expected = np.stack([turned.real, turned.imag], -1).reshape(x.shape)
    return _call(graph, "et_vk.apply_rotary_emb.default", [x, x, cos, sin], expected, expected)


def _packed_lookup(width: int, graph: Graph) -> Result:
    codes, ids = graph.integers(256, 9, width // 2, dtype=np.uint8), graph.integers(9, 7)
    scales = graph.random(9, 2)
    levels = np.stack([codes // 16, codes % 16], -1).reshape(9, width) - 8.0
    expected = (levels * scales.repeat(width // 2, 1))[ids]
    args = graph.constant(codes), graph.constant(scales), width // 2, ids
    return _call(graph, "et_vk.embedding_q4gsw.default", args, expected)


def _bit_field(graph: Graph) -> Result:
    x = graph.integers(2**20, 64, dtype=np.int32)
    value = graph.input(x)
    for name, number in (("mul", 6), ("add", 3), ("bitwise_and", 3), ("mul", 2)):
        args: list[Argument] = [value, number, *[1] * (name == "add")]
        value = graph.call(f"aten.{name}.Scalar", args, x.shape, dtype=x.dtype)
    return Result(value, lambda: (x * 6 + 3 & 3) * 2)


def _cast(values: Array, dtype: Any, graph: Graph) -> Result:
    args = values, dtype_of(dtype), None, None, None, False, None
    return _call(graph, "aten._to_copy.default", args, values.astype(dtype))


_SIGNED = np.concatenate([_INTEGERS, -_INTEGERS])
_UNARY: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "round", "isnan")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_FLOAT_BINARY: dict[str, Callable[..., Array]] = {
    "div.Tensor": np.divide,
    "maximum.default": np.maximum,
    "pow.Tensor_Tensor": np.power,
    "eq.Tensor": np.equal,
}
_INTEGER_BINARY: dict[str, Callable[..., Array]] = {
    "mul.Tensor": np.multiply,
    "floor_divide.default": np.floor_divide,
    "remainder.Tensor": np.remainder,
}
_ALONG: dict[str, tuple[Callable[..., Array], list[tuple[tuple[int, int], int]]]] = {
    "sum.dim_IntList": (np.sum, [((50, 7), 1), ((5, 700), 1), ((700, 50), 0), ((1, 70_000), 1)]),
    "amax.default": (np.max, [((5, 700), 1)]),
    "argmax.default": (np.argmax, [((5, 700), 1)]),
    "cumsum.default": (np.cumsum, [((20, 30), 0), ((2, 3001), 1)]),
}
KERNELS: dict[str, Sample] = {
    **{
        f"{name.split('.')[0]} of {list(shape)} along {dim}": partial(_along, name, f, shape, dim)
        for name, (f, forms) in _ALONG.items()
        for shape, dim in forms
    },
    "layer norm": _layer_norm,
    "sort": _sort,
    "searchsorted": _search,
    "scatter_add": _scatter_add,
}
INDEXING: dict[str, Sample] = {
    "padding": _padding,
    "a bit field": _bit_field,
    **{f"rotary of {size}": partial(_rotary, size) for size in (6, 8, 24)},
    **{f"4-bit lookup of {width}": partial(_packed_lookup, width) for width in (12, 24, 64)},
}
HARD_VALUES: dict[str, Sample] = {
    **{name: _on_values(f"{name}.default", f, _HARD, 1) for name, f in _UNARY.items()},
    **{name: _on_values(name, f, _HARD, 2) for name, f in _FLOAT_BINARY.items()},
    **{f"{name} of int64": _on_values(name, f, _SIGNED, 2) for name, f in _INTEGER_BINARY.items()},
    "float32 to float16": partial(_cast, np.append(_HARD, [1 + 2**-11, 65520]).astype("f4"), "f2"),
    "int64 to float32": partial(_cast, _SIGNED, np.float32),
    **{f"masked softmax of {n}": partial(_softmax, n) for n in (70, 9001)},
    "masked attention": _masked_attention,
}
