"""The calls of one step: they feed the tokens that the caches lack, and choose the next ones.

The model's call for the following step is queued before this step's tokens are read, so that the
GPU never waits for the host. It takes them from the GPU, and is wasted on a sequence that stops.
"""

import math
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from delegate.llm.batching import batched
from delegate.llm.choosing import Chooser
from delegate.llm.options import Options
from delegate.llm.sampling import Form, Sampler
from delegate.llm.sampling_graphs import with_choice, with_last_logits
from delegate.llm.sequence import Sequence, Slot
from delegate.llm.signature import Signature
from delegate.program import Program
from delegate.runtime.tensors import GpuTensor
from delegate.schema.errors import UnsupportedError


class _Queued(NamedTuple):
    """A call of the model that computes the next token of each row."""

    rows: list[Sequence]
    choice: list[GpuTensor] | None  # its token and largest logit; None if it gives the logits


class Decoder:
    """Its methods need the program's lock held."""

    def __init__(self, program: Program, signature: Signature, max_sequences: int) -> None:
        self._program, self._signature = program, signature
        max_sequences = min(max_sequences, signature.tokens_per_call)
        self._batched = batched(program, max_sequences) if max_sequences > 1 else None
        self._method = self._batched.prefill if self._batched else signature.method
        self.slots = [Slot(index) for index in range(max_sequences if self._batched else 1)]
        self.extra_inputs: list[Any] = []  # what the method takes after the position
        self.chooser = Chooser(program, signature, len(self.slots))
        self._idle = Sampler(Options(), 1)  # for a queued row that has since left
        self._fused_methods: dict[Form, str] = {}
        self._ahead: _Queued | None = None
        self._changes = -1  # `Program._changes` after our last call, to detect other callers

    def notice_other_callers(self) -> None:
        """Forgets what the caches hold, if anybody else has used the program."""
        if self._changes != self._program._changes:
            for slot in self.slots:
                slot.filled = 0
            self._drop_queued_calls()

    def recover(self) -> None:
        """After a step that failed, keeps only what earlier steps have left in the caches."""
        if not self._signature.rewinds:
            for slot in self.slots:
                slot.filled = 0
        self._drop_queued_calls()
        if self._program._shared is not None:  # or a failure still in flight would reach the next
            self._program._shared.in_flight.forget_state()

    def reusable(self, slot: Slot, tokens: list[int]) -> int:
        """How many leading tokens the slot holds. The last is always fed, for its logits."""
        most = min(slot.filled, len(tokens) - 1) if self._signature.position else 0
        pairs = zip(range(most), tokens, slot.tokens)
        shared = next((index for index, new, old in pairs if new != old), most)
        return shared if self._signature.rewinds or shared == slot.filled else 0

    def seat(self, sequence: Sequence, slot: Slot) -> None:
        if previous := slot.owner:
            previous.slot = None
            if (ahead := self._ahead) and not previous.is_over:
                # It may come back before the queued call is read, so a copy takes over its row.
                rows = [replace(s) if s is previous else s for s in ahead.rows]
                self._ahead = ahead._replace(rows=rows)
        sequence.fed, sequence.seated_at = (
            self.reusable(slot, sequence.tokens),
            len(sequence.tokens),
        )
        slot.filled = sequence.fed if self._signature.rewinds else 0
        slot.tokens, slot.owner, sequence.slot = sequence.tokens, sequence, slot

    def step(self, rows: list[Sequence], looks_ahead: bool = True) -> None:
        """Feeds some of the prompts, and adds a token to each sequence that is past its prompt."""
        ahead, self._ahead = self._ahead, None
        looks_ahead &= self._signature.position is not None
        fuses = len(rows) == 1 and rows[0].sampler.fuses
        if ahead and not self._signature.rewinds:
            # A queued call cannot be made again. If this step would drop it, it is read instead.
            waiting = [s for s in ahead.rows if s.slot and not s.is_over]
            is_fused = ahead.choice is not None
            if waiting and (fuses != is_fused or not set(waiting) <= set(rows)):
                rows, fuses, looks_ahead = waiting, is_fused, False
        try:
            if fuses:
                self._step_alone(rows, ahead, looks_ahead)
            else:
                self._step_together(rows, ahead, looks_ahead)
        finally:
            self._changes = self._program._changes

    def _step_alone(self, rows: list[Sequence], ahead: _Queued | None, looks_ahead: bool) -> None:
        """The model's own call chooses the token, which halves the host's work."""
        (sequence,) = rows
        count = len(sequence.tokens)
        choice = ahead.choice if ahead and ahead.rows == rows else None
        if choice is None:
            if not self._prefill(rows, self._signature.tokens_per_call):
                return
            choice = self._run_fused(sequence, self._inputs(sequence, sequence.fed, count), count)
        token, peak = choice
        if looks_ahead and count + 1 < sequence.most_tokens:
            inputs = self._following_inputs(sequence, token)
            self._ahead = _Queued(rows, self._run_fused(sequence, inputs, count + 1))
        self._deliver(sequence, token.numpy().item(), peak.numpy().item())

    def _step_together(
        self, rows: list[Sequence], ahead: _Queued | None, looks_ahead: bool
    ) -> None:
        present = set(rows)
        queued = ahead.rows if ahead and ahead.choice is None else []
        places = {sequence: row for row, sequence in enumerate(queued) if sequence in present}
        last_call = 1 if self._batched else self._signature.tokens_per_call
        ready = self._prefill(rows, last_call, places)
        if not places:
            if not ready:
                return
            self._run_for_logits(ready, None, {})
            queued, ready, places = ready, [], {s: row for row, s in enumerate(ready)}
        going_on = [s for s in places if len(s.tokens) + 1 < s.most_tokens]
        feed = [-1 - places[s] for s in going_on] + [s.tokens[-1] for s in ready]
        options = [(s.sampler if s in places else self._idle, s.tokens) for s in queued]
        choice = self.chooser.choose(options, feed)
        if looks_ahead and feed:
            self._run_for_logits(going_on + ready, choice.fed, places)
            self._ahead = _Queued(going_on + ready, None)
            for sequence in () if self._signature.rewinds else ready:
                sequence.fed = 0  # where it must start, should that call be lost
        tokens, peaks = choice.token.numpy()[:, 0].tolist(), choice.peak.numpy()[:, 0].tolist()
        logprobs = choice.read_logprobs(options, tokens)
        for sequence, row in places.items():
            if entry := logprobs[row]:
                sequence.logprobs[len(sequence.tokens)] = entry
            self._deliver(sequence, tokens[row], peaks[row])

    def _prefill(
        self, rows: list[Sequence], last_call: int, queued: Container[Sequence] = ()
    ) -> list[Sequence]:
        """Feeds prompts, and returns the rows not `queued` that lack at most `last_call` tokens.

        If any row streams, it stops after one call's worth of tokens.
        """
        signature, ready = self._signature, []
        budget = signature.tokens_per_call
        for sequence in [s for s in rows if s not in queued]:
            count = len(sequence.tokens)
            if sequence.slot and not signature.rewinds:
                sequence.slot.filled = 0  # until it has a token, since its state moves on
                if not (sequence.fed or self._batched):
                    self._program._reset_locked()
            while signature.position and count - sequence.fed > last_call:
                if budget <= 0 and any(s.streams for s in rows):
                    break
                end = min(sequence.fed + signature.tokens_per_call, count - 1)
                inputs = self._inputs(sequence, sequence.fed, end)
                self._program._run_locked(inputs, self._method, (), on_gpu=True)
                budget, sequence.fed = budget - (end - sequence.fed), end
            else:
                ready.append(sequence)
        return ready

    def _inputs(self, sequence: Sequence, start: int, end: int) -> list[Any]:
        inputs = self._signature.inputs(sequence.tokens[start:end], start)
        return inputs + self._further_inputs(sequence)

    def _following_inputs(self, sequence: Sequence, token: GpuTensor) -> list[Any]:
        _, position = self._signature.inputs([0], len(sequence.tokens))
        return [token, position, *self._further_inputs(sequence)]

    def _further_inputs(self, sequence: Sequence) -> list[Any]:
        if self._batched and sequence.slot:
            return [np.array([sequence.slot.index], np.int64)]
        return self.extra_inputs

    def _run_fused(self, sequence: Sequence, inputs: list[Any], position: int) -> list[GpuTensor]:
        form = sequence.sampler.form
        if form not in self._fused_methods:
            derive = partial(with_choice, form=form, dtype=self._signature.tokens.dtype)
            name = f"{self._method}, then {form}"
            self._fused_methods[form] = self._program._derived_method(name, self._method, derive)
        inputs += sequence.sampler.inputs(position)
        return self._program._run_locked(inputs, self._fused_methods[form], on_gpu=True)

    def _run_for_logits(
        self, rows: list[Sequence], fed: GpuTensor | None, choosing: dict[Sequence, int]
    ) -> None:
        """Feeds `fed`, or else what the host has. The rows in `choosing` are a token further on."""
        if self._batched:
            name = self._batched.step
            inputs = [
                np.array([s.tokens[-1] for s in rows], np.int64) if fed is None else fed,
                np.array([len(s.tokens) - (s not in choosing) for s in rows], np.int64),
                np.array([s.slot.index for s in rows if s.slot], np.int64),
            ]
        else:
            (sequence,) = rows
            name = f"{self._method}, then its last logits"
            self._program._derived_method(name, self._method, with_last_logits)
            inputs = (
                self._inputs(sequence, sequence.fed, len(sequence.tokens))
                if fed is None
                else self._following_inputs(sequence, fed)
            )
        self._program._run_locked(inputs, name, on_gpu=[self.chooser.logits(len(rows))])

    def _deliver(self, sequence: Sequence, token: int, peak: float) -> None:
        slot, count = sequence.slot, len(sequence.tokens)
        assert slot is not None
        if not math.isfinite(peak):
            raise UnsupportedError(
                f"the logits after {count} tokens hold {peak}; if the model overflows "
                'float16, export it with precision="fp32"'
            )
        slot.filled = sequence.fed = count if self._signature.position else 0
        sequence.add(token)
        if not self._signature.rewinds and self._ahead and sequence in self._ahead.rows:
            # The queued call cannot be undone. Its token, even a stop token, is likely to come
            # next in the following prompt.
            if len(sequence.tokens) == count:
                slot.tokens = [*sequence.tokens, token]
            slot.filled, sequence.fed = count + 1, 0

    def _drop_queued_calls(self) -> None:
        self._ahead, self._changes = None, self._program._changes
        for slot in self.slots:
            if slot.owner:
                slot.owner.fed = min(slot.owner.fed, slot.filled)
