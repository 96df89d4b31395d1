"""The graphs that choose tokens, by transformers' rules and in its order: bias, penalties,
temperature, top-k, top-p, then min-p. Logits are [rows, vocabulary], and each row has its options.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from delegate.compiler.ir.trace import Trace
from delegate.llm.sampling import Form
from delegate.ops.aten.casts import cast
from delegate.ops.aten.norms import normalize
from delegate.ops.aten.reductions import reduce
from delegate.ops.aten.scans import cumsum
from delegate.ops.aten.sorting import topk
from delegate.ops.ir.addressing import flat, integers, take_along, take_at
from delegate.ops.ir.build import compute, iota
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.sizes import LARGEST_SIZE, Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Tracing, current, recording
from delegate.ops.ir.view import narrow, reshape
from delegate.ops.kernels.scatter import scatter
from delegate.schema.dtypes import DType

_SOURCE = "choosing a token"


def with_last_logits(model: Trace) -> Trace:
    """The model, giving only its last token's logits, in float32."""
    with recording(model.tracing):
        model.tracing.source = _SOURCE
        given = model.outputs[0]
        last = narrow(given, given.rank - 2, given.shape[-2] - 1, 1)
        logits = cast(reshape(last, (1, given.shape[-1])), DType.FLOAT32)
    return replace(model, inputs=[*model.inputs], outputs=[logits])


def with_choice(model: Trace, form: Form, dtype: DType) -> Trace:
    """The model, giving the next token [1, 1] and the largest logit in place of the logits."""
    graph = with_last_logits(model)
    with recording(graph.tracing):
        token, peak = _chosen(graph, graph.outputs[0], form)
        graph.outputs = [cast(token, dtype), peak]
    return graph


def choice_graph(most_rows: int, vocabulary: int, form: Form, dtype: DType) -> Trace:
    """Gives each row's token and largest logit, and the tokens that the next call feeds.

    Those come from the last input, in which -1 - i stands for row i's token. They are a vector, or
    [1, 1] for a model that does not batch.
    """
    with _graph(most_rows, vocabulary) as (graph, logits):
        token, peak = _chosen(graph, logits, form)
        feed = _input(graph, "feed", (_size(most_rows),), DType.INT32)
        own = take_at(flat(token), 0, integers("max(-1 - a, 0)", feed))
        fed = cast(integers("select(b, a, a >= 0)", feed, own), dtype)
        graph.outputs = [token, peak, fed if most_rows > 1 else reshape(fed, (1, 1))]
    return graph


def adjustment_graph(most_rows: int, vocabulary: int) -> Trace:
    """Applies `Penalties` at flat places in the logits, and then each row's bit mask."""
    with _graph(most_rows, vocabulary) as (graph, logits):
        count = current().new_symbol(1, LARGEST_SIZE, 256 * most_rows)
        places = _input(graph, "places", (count,), DType.INT32)  # a negative one is padding
        values = _input(graph, "values", (count, 3), DType.FLOAT32)
        masks = _input(graph, "masks", (_size(most_rows + 1), -(-vocabulary // 32)), DType.INT32)
        mask_of_row = _input(graph, "mask_of_row", (logits.shape[0], 1), DType.INT32)
        bias, factor, penalty = map(flat, _columns(values, 3))
        biased = compute("a + b", take_at(flat(logits), 0, integers("max(a, 0)", places)), bias)
        penalized = compute("select(a * b, a / b, a > 0.0) - c", biased, factor, penalty)
        logits = reshape(scatter(flat(logits), [None], places, penalized), logits.shape)
        token = iota(logits.shape, 1)
        word = take_at(masks, 0, mask_of_row, integers("a / 32", token))
        is_allowed = "((b >> u32(c % 32)) & 1) == 1"
        graph.outputs = [compute(f"select(d, a, {is_allowed})", logits, word, token, -math.inf)]
    return graph


def logprobs_graph(most_rows: int, vocabulary: int, count: int) -> Trace:
    """Gives the log-probability of each row's token, then the likeliest ones and their tokens."""
    with _graph(most_rows, vocabulary) as (graph, logits):
        token = _input(graph, "token", (logits.shape[0], 1), DType.INT32)
        logprobs = normalize(logits, [1], "log_softmax")
        top, ids = topk(logprobs, count)
        graph.outputs = [take_along(logprobs, 1, token), top, cast(ids, DType.INT32)]
    return graph


@contextmanager
def _graph(most_rows: int, vocabulary: int) -> Iterator[tuple[Trace, Tensor]]:
    """A graph of its own, whose first input is the logits."""
    graph = Trace(Tracing())
    graph.tracing.source = _SOURCE
    graph.tracing.seed = graph.tracing.new_symbol(0, LARGEST_SIZE, 0)  # every graph's first symbol
    with recording(graph.tracing):
        yield graph, _input(graph, "logits", (_size(most_rows), vocabulary), DType.FLOAT32)
    graph.input_symbols = len(graph.tracing.planning_values)


def _size(most: int) -> Size:
    return current().new_symbol(1, most, most)


def _input(graph: Trace, name: str, shape: tuple[Size, ...], dtype: DType) -> Tensor:
    tensor = Tensor(Stored("input", name, object()), (), shape, dtype)
    graph.inputs.append((name, tensor))
    return tensor


def _columns(x: Tensor, count: int) -> list[Tensor]:
    return [narrow(x, 1, column, 1) for column in range(count)]


def _chosen(graph: Trace, logits: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """Each row's int32 token and its largest logit, both [rows, 1]. Adds the inputs it needs."""
    if not (form.draws or form.ranked):
        token = reduce(logits, [1], "argmax", keepdim=True)
        return token, take_along(logits, 1, token)
    shape = logits.shape[0], 4
    scale, top_p, floor, noise = _columns(_input(graph, "reals", shape, DType.FLOAT32), 4)
    top_k, ranked, seed, position = _columns(_input(graph, "integers", shape, DType.INT32), 4)

    def drawn(scores: Tensor) -> Tensor:
        """Gumbel-max sampling: the argmax of the scores plus Gumbel noise follows their softmax."""
        noisy = "select(g, a - e * log(random_exponential(random_bits(b, c, d).x)), a >= f)"
        operands = scores, iota(scores.shape, 1), seed, position, noise, floor, -math.inf
        return reduce(compute(noisy, *operands), [1], "argmax", keepdim=True)

    if form.draws:
        peak = reduce(logits, [1], "max", keepdim=True)
        unsorted = drawn(compute("(a - b) * c", logits, peak, scale))
        if not form.ranked:
            return unsorted, peak
    top, tokens = topk(logits, form.ranked)
    peak = narrow(top, 1, 0, 1)
    scores = compute("(a - b) * c", top, peak, scale)
    least = take_along(top, 1, compute("min(a, b) - 1", top_k, form.ranked))
    # A row looks no further than it would alone, however many another row needs sorted.
    place = iota(top.shape, 1)
    odds = compute("select(0.0, exp(a), (b >= c) & (e > d))", scores, top, least, place, ranked)
    sums = cumsum(odds, 1, DType.FLOAT32)
    total = narrow(sums, 1, form.ranked - 1, 1)
    is_kept = "b > 0.0 && c - b <= d * e"  # the likelier ones do not yet reach top-p
    scores = compute(f"select(f, a, {is_kept})", scores, odds, sums, top_p, total, -math.inf)
    token = cast(take_along(tokens, 1, drawn(scores)), DType.INT32)
    return integers("select(a, b, c > 0)", unsorted, token, ranked) if form.draws else token, peak
