"""Lists every variant of every shader, from sample calls, without running anything.

Fusion composes shaders freely, so "every" means each template on each of its routes, each dtype's
storage, the expression of each op that takes only tensors, and the whole maths library.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from delegate.compiler.codegen.listing import Variant, of_plans
from delegate.compiler.codegen.shader import Shader
from delegate.compiler.ir.trace import Trace
from delegate.compiler.pipeline import make_plan
from delegate.ops import OPS
from delegate.ops.ir import arguments, tracing
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.sizes import LARGEST_SIZE, Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.attention import decode, problem, tiles
from delegate.ops.kernels.lu import LARGEST_MATRIX
from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES
from delegate.ops.kernels.matmul.tiles import NARROW, TILES
from delegate.ops.kernels.tuning.costs import ANY_MATRIX
from delegate.schema.dtypes import DType
from delegate.schema.errors import DelegateError
from delegate.shaders.render import library

F32, F16, I64 = DType.FLOAT32, DType.FLOAT16, DType.INT64
_ONE_OF_EACH_KIND = (F32, DType.INT32, I64, DType.BOOL, DType.COMPLEX64)


def every_variant(caps: Caps) -> list[Variant]:
    """The variants that a device with `caps` can run. This needs neither torch nor a GPU."""
    every_tile = frozenset(tile.name for tile in TILES)
    samples = [
        (_kernels, frozenset[str](), False),
        (_products, every_tile, False),
        (_products, every_tile, True),
        *((_attention, frozenset([block.name]), False) for block in tiles.TILES),
        (_attention, frozenset([problem.FORCED_SPLIT]), False),
        (_attention, frozenset([decode.ROUTE]), False),
        *((_quantized, frozenset[str](), half_precision) for half_precision in (False, True)),
        *(
            (sample, frozenset([ANY_MATRIX]), True)
            for sample in (_attention, _products)
            if caps.matrix
        ),
        (_router, frozenset([NARROW.name]), False),
        (_cached_attention, frozenset[str](), False),
        (_blocks, frozenset[str](), True),
        (_layers, frozenset[str](), False),
        (_geometry, frozenset[str](), False),
        (_storage, frozenset[str](), False),
        (_tensor_functions, frozenset[str](), False),
    ]
    plans = (
        make_plan(_traced(sample, half_precision), replace(caps, forced_routes=routes), {})
        for sample, routes, half_precision in samples
    )
    entry = "@compute @workgroup_size(1)\nfn main() {}\n"
    whole = Shader("\n".join([*library(caps.fast_math).values(), entry]), (), (), False)
    return [*of_plans(plans, caps), Variant(whole, "library", "library", 1, False, ())]


def _traced(sample: Callable[[Size, Size], Iterable[Any]], half_precision: bool) -> Trace:
    """Traces `sample`, which gets two sizes wide enough for every route, and yields op results."""
    context = tracing.Tracing(half_precision)
    context.seed = context.new_symbol(0, LARGEST_SIZE, 0)
    m, n = (context.new_symbol(2, 20_000, 8) for _ in range(2))
    result = Trace(context, input_symbols=len(context.planning_values))
    with tracing.recording(context):
        for returned in sample(m, n):
            results = returned if isinstance(returned, tuple | list) else [returned]
            result.outputs += [x for x in results if isinstance(x, Tensor)]
    return result


def _input(dtype: DType, *shape: Size) -> Tensor:
    return Tensor(Stored("input", "x", object()), (), shape, dtype)


def _weight(dtype: DType, *shape: int) -> Tensor:
    return Tensor(Stored("weight", "a weight", object()), (), shape, dtype)


def _call(name: str, *args: Any, dtype: DType = F32) -> Any:
    """Calls an op. `dtype` is its first result's, for the ops with a `ResultDType` parameter."""
    tracing.current().source = name
    return arguments.call(OPS[name].function, args, lambda ref: None, dtype)


def _kernels(m: Size, n: Size) -> Iterator[Any]:
    x, index = _input(F32, m, n), _input(I64, m, n)
    for name in ("_softmax", "_safe_softmax", "_log_softmax"):
        yield _call(f"aten.{name}.default", x, 1)
    yield _call("aten.native_layer_norm.default", x, (n,), None, None, 1e-5)
    yield _call("et_vk.rms_norm.default", x, _input(F32, n), 1e-5)
    for values in (x, index):
        for dim in (0, 1):
            yield _call("aten.sum.dim_IntList", values, (dim,), dtype=values.dtype)
            yield _call("aten.argmax.default", values, dim, dtype=I64)
            yield _call("aten.cumsum.default", values, dim, dtype=values.dtype)
        yield _call("aten.sort.default", values, dtype=values.dtype)
        yield _call("aten.scatter.src", values, 1, index, values, dtype=values.dtype)
    yield _call("aten.topk.default", x, 2)
    yield _call("aten.cummax.default", x, 1)
    yield _call("aten.searchsorted.Tensor", x, x, dtype=I64)
    yield _call("aten.scatter_add.default", x, 1, index, x)
    yield _call("aten.embedding.default", _input(F32, 9, 8), index)
    yield _call("aten.rand.default", (m, n))
    image, filters = _input(F32, 1, 8, 16, 16), _weight(F32, 8, 8, 3, 3)
    yield _call("aten.convolution.default", image, filters, None, (1,), (1,), (1,), False, (0,), 1)


def _layers(m: Size, n: Size) -> Iterator[Any]:
    image, filters = _input(F32, 1, 8, m + 2, n + 2), _weight(F32, 8, 1, 3, 3)
    yield _call("aten.convolution.default", image, filters, None, (1,), (1,), (1,), False, (0,), 8)
    x, state = _input(F32, m, n, 8), _input(F32, 1, n, 8)
    for cell, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
        first, weights = (
            (state, state) if cell == "lstm" else state,
            (_weight(F32, 8 * gates, 8),) * 2,
        )
        yield _call(f"aten.{cell}.input", x, first, weights, False, 1, 0.0, False, False, False)
    keys, beta = _input(F32, m, 2, 128), _input(F32, m, 2, 1)
    scanned = _input(F32, 2, 128, 128), n, keys, keys, keys
    yield _call("delegate.gated_delta_rule.default", *scanned, _input(F32, m, 2, 1, 1), beta, 1e-6)
    yield _call("delegate.selective_scan.default", *scanned, keys, _weight(F32, 2, 128, 128))
    rows, taps = _input(F32, m, 8), _weight(F32, 8, 4)
    yield _call("delegate.causal_conv.default", _input(F32, 3, 8), n, rows, taps, 1)
    places, states = _input(DType.INT32, m, 2), _input(F32, 4, 128, 128)
    yield _call("delegate.causal_conv.default", _input(F32, 6, 8), 0, rows, taps, 1, places)
    rates = _input(F32, m, 2, 1, 1), beta, None
    yield _call("delegate.gated_delta_rule.default", states, *scanned[1:], *rates, places)


def _geometry(m: Size, n: Size) -> Iterator[Any]:
    for size in (3, LARGEST_MATRIX):
        matrices = _input(F32, m, size, size)
        for left in (True, False):
            yield _call("aten.linalg_solve.default", matrices, matrices, left)
    maps, regions = _input(F32, 2, 8, 16, 16), _input(F32, n, 5)
    for samples in (0, 2):
        yield _call("torchvision.roi_align.default", maps, regions, 1.0, 7, 7, samples, True)
    yield _call("torchvision.nms.default", _input(F32, m, 4), _input(F32, m), 0.5)


def _quantized(m: Size, n: Size) -> Iterator[Any]:
    def layer(x: Tensor, group_size: int = 32) -> Any:
        packed, scales = (
            _weight(DType.UINT8, 64, 128),
            _weight(F16 if tracing.current().half_precision else F32, 256 // group_size, 64),
        )
        return _call("et_vk.linear_q4gsw.default", x, packed, scales, group_size)

    yield layer(_input(F32, m, 256))
    yield layer(_input(F32, m, 256), group_size=16)
    normed = _call("et_vk.rms_norm.default", _input(F32, m, 256), _weight(F32, 256), 1e-5)
    yield _call("aten.mul.Tensor", _call("aten.silu.default", layer(normed)), layer(normed))
    codes, scales = _weight(DType.INT8, 64, 256), _weight(F32, 64)
    yield _call("aten._weight_int8pack_mm.default", _input(F32, m, 256), codes, scales)


def _blocks(m: Size, n: Size) -> Iterator[Any]:
    """Between them, these two types have all that a decoder of GGUF's blocks can."""

    def words(kind: str, rows: int) -> Tensor:
        return _weight(DType.INT32, rows // 4, BLOCK_TYPES[kind].words(8))

    x = _input(F32, m, 256)
    for kind in ("Q5_K", "Q6_K"):
        yield _call("delegate.linear_blocks.default", x, words(kind, 64), kind, 64)
    yield _call("delegate.embedding_blocks.default", words(kind, 64), kind, 64, 256, _input(I64, m))
    _, ids = _call("delegate.top_experts.default", _input(F32, m, 4), 2, "chosen")
    yield _call("delegate.linear_experts.default", x, words("Q4_K", 256), "Q4_K", 64, 4, ids, True)


def _router(m: Size, n: Size) -> Iterator[Any]:
    normed = _call("et_vk.rms_norm.default", _input(F32, m, 256), _weight(F32, 256), 1e-5)
    yield normed, _call("aten.linear.default", normed, _weight(F32, 16, 256))


def _products(m: Size, n: Size) -> Iterator[Any]:
    if tracing.current().half_precision:
        weight = _call("aten._to_copy.default", _weight(F16, 256, 512))
        yield _call("aten.linear.default", _input(F32, m, 512), weight)
    else:
        yield _call("aten.mm.default", _input(F32, m, n), _input(F32, n, m))


def _attention(m: Size, n: Size) -> Iterator[Any]:
    name = "aten.scaled_dot_product_attention.default"
    for size in (8, 128):
        q, k = _input(F32, 1, 2, m, size), _input(F32, 1, 2, n, size)
        yield _call(name, q, k, k, None, 0.0, True)
        yield _call(name, q, k, k, _input(DType.BOOL, m, n))


def _cached_attention(m: Size, n: Size) -> Iterator[Any]:
    """With every option, for a batch, a prompt and one token, after a norm of the heads."""
    cache = Tensor(Stored("state", "cache", object()), (), (4, 600, 2, 8), F32)
    options = 0.3, 500, False, 30.0, _weight(F32, 2)
    places = _input(DType.INT32, 3, 2)
    rows = _call("et_vk.rms_norm.default", _input(F32, 1, 3, 2, 8), _weight(F32, 8), 1e-5)
    cache = _call("delegate.update_caches.default", rows, cache, places)
    yield _call("delegate.attend_batched.default", rows, cache, cache, places, 600, *options)
    yield _call("delegate.attend.default", _input(F32, 4, 99, 2, 8), cache, cache, 9, *options)
    own = Tensor(Stored("state", "own", object()), (), (1, 600, 2, 8), F32)
    row = _call("et_vk.rms_norm.default", _input(F32, 1, 1, 2, 8), _weight(F32, 8), 1e-5)
    _, keys = _call("llama.update_cache.default", row, own, 9)
    yield _call(
        "delegate.attend.default",
        _input(F32, 1, 1, 2, 8),
        keys,
        _input(F32, *own.shape),
        9,
        *options,
    )


def _storage(m: Size, n: Size) -> Iterator[Any]:
    """Loads and stores of each dtype: by vectors, and by single elements."""
    for dtype in DType:
        if dtype is not DType.UINT4:
            x = _input(dtype, m, n)
            yield _call("aten.cat.default", (x, x), 1, dtype=dtype)
            for other in (F32, I64):
                with contextlib.suppress(DelegateError):
                    yield _call("aten._to_copy.default", x, dtype=other)
                    yield _call("aten._to_copy.default", _input(other, m, n), dtype=dtype)
    too_large_for_a_binding = _input(F32, 2**26)
    yield _call("aten.neg.default", too_large_for_a_binding)


def _tensor_functions(m: Size, n: Size) -> Iterator[Any]:
    """Calls every op on tensors alone, and skips those that need other arguments or dtypes."""
    names = {op.function: name for name, op in reversed(OPS.items())}
    for function, name in names.items():
        parameters = inspect.signature(function).parameters.values()
        count = sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
        for dtype in _ONE_OF_EACH_KIND:
            with contextlib.suppress(DelegateError):
                yield _call(name, *(_input(dtype, 4, 4) for _ in range(count)), dtype=dtype)
