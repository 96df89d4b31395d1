"""Linear layers, embeddings and experts whose weights are in GGUF's block types.

Each takes the weights as int32 `words`, laid out as `BlockType` describes, with the name of the
type and the matrix's number of rows.
"""

from dataclasses import replace

from delegate.ops.aten.casts import cast
from delegate.ops.executorch.quantized_matmul import QuantizedProduct, kernel_for
from delegate.ops.ir import view
from delegate.ops.ir.addressing import checked, flat
from delegate.ops.ir.build import buffered, compute, pad
from delegate.ops.ir.registry import op
from delegate.ops.ir.sizes import product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, need, need_equal, supported
from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES
from delegate.ops.kernels.matmul.decoders import Decoder
from delegate.ops.kernels.matmul.experts import MOST_EXPERTS, Experts
from delegate.ops.kernels.matmul.lookup import QuantizedLookup
from delegate.ops.kernels.matmul.quantized_tiles import BLOCK
from delegate.ops.kernels.top_k import LARGEST_K, LONGEST_ROW, SOFTMAXES, TopK
from delegate.schema.dtypes import DType

F32 = DType.FLOAT32


def _decoder(words: Tensor, type_name: str, rows: int, columns: int, count: int = 1) -> Decoder:
    """For `count` matrices [rows, columns], one after another."""
    supported(type_name in BLOCK_TYPES, f"there is no block type {type_name!r:.40}")
    need(rows > 0 and columns > 0, "a matrix cannot be {} by {}", rows, columns)
    kind = BLOCK_TYPES[type_name]
    decoder = Decoder.of(kind, rows, -(-columns // BLOCK))
    shape = count * decoder.quads, kind.words(decoder.blocks)
    fits = words.dtype is DType.INT32 and words.shape == shape
    need(fits, "expected the weights as int32 {}, but found {}", shape, words)
    return decoder


def _in_blocks(x: Tensor) -> tuple[Tensor, int]:
    """x as rows of whole blocks, and how long they were."""
    is_float = x.rank > 0 and x.dtype.is_float and x.dtype.bits <= 32
    need(is_float, "the input must be rows of floats, but it is {}", x)
    length = fixed(x.shape[-1], "the input's last dim")
    rows = view.reshape(x, (product(x.shape[:-1]), length))
    return pad(rows, [(0, 0), (0, -length % BLOCK)]) if length % BLOCK else rows, length


@op("delegate.linear_blocks.default")
def linear(
    x: Tensor, words: Tensor, type_name: str, rows: int, bias: Tensor | None = None
) -> Tensor:
    matrix, length = _in_blocks(x)
    need(bias is None or bias.shape == (rows,), "the bias {} does not fit {} rows", bias, rows)
    layer = QuantizedProduct(kernel_for(_decoder(words, type_name, rows, length)), bool(bias))
    args = matrix, words, *([cast(bias, F32)] if bias else [])
    y = Tensor(layer, args, (matrix.shape[0], rows), F32)
    return cast(view.reshape(y, (*x.shape[:-1], rows)), x.dtype)


@op("delegate.embedding_blocks.default")
def embedding(words: Tensor, type_name: str, rows: int, columns: int, indices: Tensor) -> Tensor:
    decoder = _decoder(words, type_name, rows, columns)
    need(columns % BLOCK == 0, "the rows must be whole blocks, but they have {} columns", columns)
    args = words, flat(checked(indices, rows))
    y = Tensor(QuantizedLookup(decoder), args, (indices.numel, columns), F32)
    return view.reshape(y, (*indices.shape, columns))


@op("delegate.linear_experts.default")
def linear_experts(
    x: Tensor, words: Tensor, type_name: str, rows: int, count: int, ids: Tensor, summed: bool
) -> Tensor:
    """y[t, j] is x[t, j] times the matrix ids[t, j], of `count`. x may lack the dim j, and with
    `summed` y is summed over it. The ids are a router's: one out of range takes the last matrix."""
    need(ids.rank == 2 and ids.dtype is DType.INT64, "expected int64 [tokens, k], found {}", ids)
    tokens, chosen = ids.shape[0], fixed(ids.shape[1], "the number of experts for each token")
    supported(0 < count <= MOST_EXPERTS and chosen > 0, f"needs 1 to {MOST_EXPERTS} experts")
    need(x.rank == 2 or (x.rank == 3 and x.shape[1] == chosen), "{} does not fit {}", x, ids)
    need_equal(x.shape[0], tokens, "the input's and the ids' tokens")
    pairs, length = _in_blocks(x)
    pairs, width = buffered(pairs, half_storage=True), pairs.shape[1]
    if x.rank == 2:
        pairs = view.merge(view.expand(view.unsqueeze(pairs, 1), (tokens, chosen, width)), 2, 1)
    kernel = kernel_for(_decoder(words, type_name, rows, length, count))
    layer = QuantizedProduct(replace(kernel, experts=Experts(count, chosen, summed)))
    args = pairs, words, flat(compute("bitcast<i32>(a.x)", ids, dtype=DType.INT32, cheap=True))
    if summed:
        by_tokens = view.reshape(pairs, (tokens, chosen * width))
        return cast(Tensor(layer, (*args, by_tokens), (tokens, rows), F32), x.dtype)
    y = Tensor(layer, args, (tokens * chosen, rows), F32)
    return cast(view.reshape(y, (tokens, chosen, rows)), x.dtype)


@op("delegate.top_experts.default")
def top_experts(scores: Tensor, k: int, softmax: str) -> tuple[Tensor, Tensor]:
    """As `topk` along the last dim. The values may be those of a softmax of "all" the scores, or
    of the "chosen" ones."""
    need(scores.rank > 0 and scores.dtype is F32, "expected rows of float32, found {}", scores)
    length = fixed(scores.shape[-1], "the number of experts")
    need(softmax in SOFTMAXES, "there is no softmax of {!r}", softmax)
    fits = 0 < k <= min(length, LARGEST_K) and length <= LONGEST_ROW
    supported(fits, f"picks at most {LARGEST_K} of {LONGEST_ROW}")
    rows = view.merge(scores, scores.rank - 1, 1)
    both = Tensor(TopK(length, k, softmax), (rows,), (rows.shape[0], 2 * k), DType.INT32)
    both = view.reshape(both, (*scores.shape[:-1], 2 * k))
    bits, places = (view.narrow(both, scores.rank - 1, start, k) for start in (0, k))
    return (
        compute("bitcast<f32>(a)", bits, dtype=F32, cheap=True),
        compute("vec2u(u32(a), 0u)", places, dtype=DType.INT64, cheap=True),
    )
