"""Chooses tokens from logits that are on the GPU, in calls apart from the model's.

Such a call is queued once the host knows each sequence's last token, which penalties and grammars
need, while the model's call still runs. Its graph is small, so a new mix of options is cheap.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.ir.trace import Trace
from delegate.llm import sampling_graphs as graphs
from delegate.llm.sampling import FEWEST_RANKED, Form, Sampler
from delegate.llm.signature import Signature
from delegate.program import Program
from delegate.runtime.io_binding import OnGpu
from delegate.runtime.tensors import GpuTensor
from delegate.schema.dtypes import DType

_FEWEST_LOGPROBS = 20  # all that OpenAI's API allows share one graph

Row = tuple[Sampler, list[int]]  # a sequence's options, and its tokens so far


class Choice(NamedTuple):
    """The results of calls that may still be running."""

    token: GpuTensor
    peak: GpuTensor  # the largest logit
    fed: GpuTensor  # the tokens for the model's next call
    logprobs: list[GpuTensor]

    def read_logprobs(self, rows: list[Row], tokens: list[int]) -> list[dict[int, float] | None]:
        if not self.logprobs:
            return [None] * len(rows)
        own, tops, ids = (result.numpy().tolist() for result in self.logprobs)
        return [
            None
            if sampler.logprobs is None
            else {**dict(zip(ids[row][: sampler.logprobs], tops[row])), tokens[row]: own[row][0]}
            for row, (sampler, _) in enumerate(rows)
        ]


class Chooser:
    """Its methods need the program's lock held."""

    def __init__(self, program: Program, signature: Signature, most_rows: int) -> None:
        self._program, self._signature, self._most_rows = program, signature, most_rows
        self._vocabulary = signature.logits.shape[-1]
        self._buffers: dict[tuple[str, int], GpuTensor] = {}

    def logits(self, rows: int, use: str = "model") -> GpuTensor:
        """Room for that many rows. Every call reuses it, which is safe as the queue is in order."""
        if (use, rows) not in self._buffers:
            shape, shared = (rows, self._vocabulary), self._program._open()
            if rows == self._most_rows:
                tensor = shared.buffer_cache.tensor(shared.device, shape, DType.FLOAT32)
            else:
                tensor = GpuTensor(
                    self.logits(self._most_rows, use)._buffer.native, shape, "float32"
                )
            # With a free list it counts as the runtime's own, which no call has to validate. With
            # this one, the buffer that they share is never handed out again.
            tensor._free_list, self._buffers[use, rows] = [], tensor
        return self._buffers[use, rows]

    def choose(self, rows: list[Row], feed: list[int]) -> Choice:
        """Chooses from `logits(len(rows))`. `choice_graph` explains `feed`."""
        samplers = [sampler for sampler, _ in rows]
        logits = adjusted = self.logits(len(rows))
        unfused = [sampler for sampler in samplers if not sampler.fuses]
        if any(sampler.penalties or sampler.grammar for sampler in unfused):
            adjusted = self.logits(len(rows), "adjusted")
            inputs = [logits, *self._penalties(rows), *self._masks(rows)]
            self._run(graphs.adjustment_graph, (), inputs, [adjusted])
        form, inputs = self._shared_form(samplers), [adjusted]
        if form.draws or form.ranked:
            inputs.append(np.concatenate([sampler.reals for sampler in samplers]))
            inputs.append(np.array([(*s.integers, len(tokens)) for s, tokens in rows], np.int32))
        inputs.append(np.array(feed or [0], np.int32))
        settings = form, self._signature.tokens.dtype
        token, peak, fed = self._run(graphs.choice_graph, settings, inputs)
        logprobs = []
        if asked := [sampler.logprobs for sampler in unfused if sampler.logprobs is not None]:
            count = _FEWEST_LOGPROBS if max(asked) <= _FEWEST_LOGPROBS else _power_of_2(max(asked))
            count = min(count, self._vocabulary)
            logprobs = self._run(graphs.logprobs_graph, (count,), [logits, token])
        return Choice(token, peak, fed, logprobs)

    def close(self) -> None:
        self._buffers.clear()

    def _shared_form(self, samplers: list[Sampler]) -> Form:
        """Each form costs an executor, so there are three lengths to sort."""
        forms = {sampler.form for sampler in samplers}
        ranked = max(form.ranked for form in forms)
        lengths = 0, FEWEST_RANKED, 8 * FEWEST_RANKED, self._vocabulary
        ranked = min(length for length in lengths if length >= ranked)
        return Form(any(form.draws for form in forms), ranked)

    def _penalties(self, rows: list[Row]) -> list[np.ndarray]:
        tables = {
            row: s.penalties.table(tokens) for row, (s, tokens) in enumerate(rows) if s.penalties
        }
        places = [ids + row * self._vocabulary for row, (ids, _) in tables.items()]
        values = [table for _, table in tables.values()]
        count = sum(map(len, places))
        padding = _power_of_2(max(count, 64)) - count  # a call of a known shape is cheaper
        return [
            np.concatenate([*places, np.full(padding, -1, np.int32)]),
            np.concatenate([*values, np.ones((padding, 3), np.float32)]),
        ]

    def _masks(self, rows: list[Row]) -> list[np.ndarray]:
        masks = [np.full(-(-self._vocabulary // 32), -1, np.int32)]  # for rows with no grammar
        mask_of_row = np.zeros((len(rows), 1), np.int32)
        for row, (sampler, _) in enumerate(rows):
            if sampler.grammar:
                mask_of_row[row] = len(masks)
                masks.append(sampler.grammar.mask())
        return [np.stack(masks), mask_of_row]

    def _run(
        self,
        build: Callable[..., Trace],
        settings: tuple[Any, ...],
        inputs: list[Any],
        on_gpu: OnGpu = True,
    ) -> list[GpuTensor]:
        arguments = self._most_rows, self._vocabulary, *settings
        name = self._program._derived_method(
            f"{build.__name__}{arguments}", self._signature.method, lambda _: build(*arguments)
        )
        return self._program._run_locked(inputs, name, on_gpu=on_gpu)


def _power_of_2(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()
