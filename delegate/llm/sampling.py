"""Chooses a token on the GPU, by transformers' rules: temperature, then top-k, then top-p."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.trace import Trace
from delegate.ops.aten.casts import cast
from delegate.ops.aten.reductions import reduce
from delegate.ops.aten.scans import cumsum
from delegate.ops.aten.sorting import topk
from delegate.ops.ir.addressing import take_at
from delegate.ops.ir.build import compute, iota
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.sizes import LARGEST_SIZE
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import fixed, recording
from delegate.ops.ir.view import narrow, reshape
from delegate.schema.dtypes import DType
from delegate.schema.errors import InputError

_NUMBERS = (int, float, np.integer, np.floating)
_FEWEST_RANKED = 128


def check_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, int | np.integer) and value >= 0):
        raise InputError(f"{name}: expected None or an integer of 0 or more, found {value!r}")


class Form(NamedTuple):
    """The sampling options that change the graph. The rest are inputs, so few graphs are needed."""

    draws: bool
    ranked: int = 0  # how many of the likeliest tokens are sorted, for top-k and top-p


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not (isinstance(temperature, _NUMBERS) and 0 <= temperature < math.inf):
            raise InputError(f"temperature: expected a number of 0 or more, found {temperature!r}")
        if top_p is not None and not (isinstance(top_p, _NUMBERS) and 0 <= top_p <= 1):
            raise InputError(f"top_p: expected None or a number from 0 to 1, found {top_p!r}")
        check_count("top_k", top_k)
        check_count("seed", seed)
        self.form = Form(draws=not (temperature == 0 or top_k == 1 or top_p == 0))
        self._top_k = min(int(top_k or LARGEST_SIZE), LARGEST_SIZE)
        if self.form.draws and (top_k or top_p not in (None, 1)):
            # Ranking at least twice top-k leaves room for tokens that tie with the k-th.
            self.form = Form(True, max(_FEWEST_RANKED, 2 << (self._top_k - 1).bit_length()))
        share = 2 if top_p in (None, 1) else top_p  # rounding must not cut what p = 1 keeps
        self._reals = np.array([1 / min(max(float(temperature), 1e-30), 1e30), share], np.float32)
        self._seed = np.random.default_rng(seed).integers(LARGEST_SIZE)

    def inputs(self, position: int) -> list[np.ndarray]:
        """The inputs that `with_choice` adds. A draw depends only on the seed and the position."""
        if not self.form.draws:
            return []
        return [self._reals, np.array([self._top_k, self._seed, position], np.int32)]


def with_choice(forward: Trace, form: Form, dtype: DType) -> Trace:
    """`forward`, giving the next token [1, 1] and the largest logit in place of the logits."""
    with recording(forward.tracing):
        forward.tracing.source = "choosing a token"
        given = forward.outputs[0]
        last = narrow(given, given.rank - 2, given.shape[-2] - 1, 1)
        logits = cast(reshape(last, given.shape[-1:]), DType.FLOAT32)
        settings = {"reals": _input("reals", 2, DType.FLOAT32)} if form.draws else {}
        if form.draws:
            settings["integers"] = _input("integers", 3, DType.INT32)
            token, peak = _drawn(logits, form.ranked, **settings)
        else:
            token = reduce(logits, [0], "argmax", keepdim=True)
            peak = take_at(logits, 0, token)
        outputs = [reshape(cast(token, dtype), (1, 1)), peak]
    return replace(forward, inputs=[*forward.inputs, *settings.items()], outputs=outputs)


def _input(name: str, count: int, dtype: DType) -> Tensor:
    return Tensor(Stored("input", name, object()), (), (count,), dtype)


def _drawn(logits: Tensor, ranked: int, reals: Tensor, integers: Tensor) -> tuple[Tensor, Tensor]:
    """Gumbel-max sampling: the argmax of the scores plus Gumbel noise follows their softmax."""
    inverse_temperature, top_p = (narrow(reals, 0, place, 1) for place in range(2))
    top_k, seed, position = (narrow(integers, 0, place, 1) for place in range(3))
    ranked = min(ranked, fixed(logits.shape[0], "the size of the vocabulary"))
    if ranked:
        logits, tokens = topk(logits, ranked)
    peak = narrow(logits, 0, 0, 1) if ranked else reduce(logits, [0], "max", keepdim=True)
    scores = compute("(a - b) * c", logits, peak, inverse_temperature)
    if ranked:
        least = take_at(logits, 0, compute("min(a, b) - 1", top_k, ranked))
        odds = compute("select(0.0, exp(a), b >= c)", scores, logits, least)
        sums = cumsum(odds, 0, DType.FLOAT32)
        total = narrow(sums, 0, ranked - 1, 1)
        is_kept = "b > 0.0 && c - b <= d * e"  # the likelier ones do not yet reach top-p
        scores = compute(f"select(f, a, {is_kept})", scores, odds, sums, top_p, total, -math.inf)
    noisy = "a - log(random_exponential(random_bits(b, c, d).x))"
    place = reduce(compute(noisy, scores, iota(scores.shape), seed, position), [0], "argmax", True)
    return take_at(tokens, 0, place) if ranked else place, peak
