"""Layers whose weights are in GGUF's block types, and mixtures of them, with numpy's results."""

import numpy as np

from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES, QUAD, SUPER_BLOCK, BlockType
from delegate.ops.kernels.matmul.quantized_tiles import BLOCK
from delegate.schema.graph import Ref
from delegate.selftest.graph import Array, Graph
from delegate.selftest.layers import Result, log_softmax

_ROWS, _COLUMNS = 44, 512  # no tile divides the rows


def linear(type_name: str, tokens: int, graph: Graph) -> Result:
    x = graph.random(tokens, _COLUMNS)
    words, weights = _matrix(graph, type_name)
    args = graph.input(x), words, type_name, _ROWS
    y = graph.call("delegate.linear_blocks.default", args, (tokens, _ROWS))
    return Result(y, lambda: x @ weights.T)


def after_norm(graph: Graph) -> Result:
    """A norm that is added to the residual, which the product both stores and multiplies."""
    x, residual = graph.random(2, _COLUMNS, scale=3), graph.random(2, _COLUMNS)
    words, weights = _matrix(graph, "Q4_0")
    normed = graph.call("aten.rms_norm.default", [graph.input(x), (_COLUMNS,), None, 0.5], x.shape)
    total = graph.call("aten.add.Tensor", [normed, graph.input(residual), 1], x.shape)
    y = graph.call("delegate.linear_blocks.default", [total, words, "Q4_0", _ROWS], (2, _ROWS))
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) + residual
    both = graph.call("aten.cat.default", [(y, total), 1], (2, _ROWS + _COLUMNS))
    return Result(both, lambda: np.concatenate([expected @ weights.T, expected], 1))


def lookup(type_name: str, graph: Graph) -> Result:
    rows = graph.integers(_ROWS, 9)
    words, weights = _matrix(graph, type_name)
    args = words, type_name, _ROWS, _COLUMNS, graph.input(rows)
    y = graph.call("delegate.embedding_blocks.default", args, (len(rows), _COLUMNS))
    return Result(y, lambda: weights[rows])


def experts(tokens: int, graph: Graph) -> Result:
    """Each token has two of five. The last has no token, and of many the first fills two tiles."""
    x, ids = graph.random(tokens, 2, _COLUMNS), graph.integers(3, tokens, 2) * [0, 1] + [0, 1]
    words, weights = _matrix(graph, "Q6_K", 5)
    args = graph.input(x), words, "Q6_K", _ROWS, 5, graph.input(ids), True
    y = graph.call("delegate.linear_experts.default", args, (tokens, _ROWS))
    return Result(y, lambda: np.einsum("tjk,tjnk->tn", x, weights.reshape(5, _ROWS, -1)[ids]))


def scores_after_norm(graph: Graph) -> Result:
    """A router's float product, which also stores the norm that the experts read."""
    x, weights = graph.random(2, _COLUMNS, scale=3), graph.random(_ROWS, _COLUMNS, scale=0.05)
    normed = graph.call("aten.rms_norm.default", [graph.input(x), (_COLUMNS,), None, 0.5], x.shape)
    y = graph.call("aten.linear.default", [normed, graph.weight(weights), None], (2, _ROWS))
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5)
    both = graph.call("aten.cat.default", [(y, normed), 1], (2, _ROWS + _COLUMNS))
    return Result(both, lambda: np.concatenate([expected @ weights.T, expected], 1))


def router(graph: Graph) -> Result:
    scores, shape = graph.random(3, 300, scale=3), (3, 8)
    args, dtypes = (graph.input(scores), shape[1], "all"), [np.float32, np.int64]
    shares, ids = graph.results("delegate.top_experts.default", args, shape, shape, dtype=dtypes)
    best = np.argsort(-scores)[:, : shape[1]]
    expected = np.take_along_axis(np.exp(log_softmax(scores)), best, 1) * best
    return Result(graph.call("aten.mul.Tensor", [shares, ids], shape), lambda: expected)


def _matrix(graph: Graph, type_name: str, count: int = 1) -> tuple[Ref, Array]:
    """Random words, laid out as `BlockType` describes, and the weights that they stand for."""
    kind, rows = BLOCK_TYPES[type_name], count * _ROWS
    codes = graph.integers(2**kind.bits, rows, _COLUMNS, dtype=np.uint8)
    tables, factors = _factors(graph, kind, rows)
    levels = codes.view(np.int8).reshape(rows, -1, BLOCK).astype(np.float64)
    if kind.has_offsets:
        weights = levels * factors[..., :1] + factors[..., 1:] * (-1 if kind.has_supers else 1)
    else:
        levels -= 0 if kind.bits == 8 else 2 ** (kind.bits - 1)
        weights = levels.reshape(*factors.shape, -1) * factors[..., None]
    if kind.high_bits:
        # A byte has the high bits of the pairs whose nibbles have its place in their words.
        high = (codes >> 4).reshape(rows, -1, 4 // kind.high_bits, 4, 2)
        shifts = np.arange(0, 8, kind.high_bits).reshape(-1, 1, 2)
        tables.insert(0, (high << shifts).sum((2, 4)).astype(np.uint8))
    low = codes if kind.bits == 8 else (codes[:, ::2] & 15) | (codes[:, 1::2] << 4)
    quads = [x.reshape(rows // QUAD, QUAD, -1).view(np.int32) for x in (low, *tables)]
    parts = [x.reshape(rows // QUAD, -1) for x in (quads[0], *(table.mT for table in quads[1:]))]
    return graph.constant(np.concatenate(parts, 1)), weights.reshape(rows, -1)


def _factors(graph: Graph, kind: BlockType, rows: int) -> tuple[list[Array], Array]:
    """The tables of scales, and the one or two factors that they give each block."""
    blocks, scale = _COLUMNS // BLOCK, 2.0**-kind.bits * _COLUMNS**-0.5
    if not kind.has_supers:
        halves = graph.random(rows, blocks, 1 + kind.has_offsets, scale=scale).astype(np.float16)
        return [halves], halves.astype(np.float64)
    scales = graph.integers(64, rows, blocks, 2, dtype=np.int8) - np.int8(32 * kind.has_halves)
    # As in real files, most of these are subnormal, which a GPU must not flush.
    supers = graph.random(rows, blocks // SUPER_BLOCK, 2, scale=scale / 32).astype(np.float16)
    return [scales, supers], scales * supers.astype(np.float64).repeat(SUPER_BLOCK, 1)
