"""Feeds a program the tokens that its cache lacks, and gets the next one."""

import math
from functools import partial
from typing import Any, NamedTuple

from delegate.llm.sampling import Sampler, with_choice
from delegate.llm.signature import Signature
from delegate.program import Program
from delegate.runtime.tensors import GpuTensor
from delegate.schema.errors import UnsupportedError


class _Choice(NamedTuple):
    """The results of a call, which may still be running."""

    token: GpuTensor
    peak: GpuTensor


class Decoder:
    def __init__(self, program: Program, signature: Signature) -> None:
        self._program, self._signature = program, signature
        self._tokens: list[int] = []
        self._filled = 0  # how many of them are in the cache
        self._changes = -1  # `Program._changes` after our last call, to detect other callers
        # The queued call for the token after the one last returned.
        self._ahead: _Choice | None = None

    def next_token(self, tokens: list[int], sampler: Sampler, is_last: bool) -> int:
        """Returns the next token. The caller appends it to the same list before calling again.

        Unless it `is_last`, the call for the one after it is queued before this one is read, so
        that the GPU never waits for the host.
        """
        program, signature = self._program, self._signature
        with program._locked():  # nobody else may write to the cache between these calls
            is_current = tokens is self._tokens and self._changes == program._changes
            choice, self._ahead = self._ahead if is_current else None, None
            start = self._reusable(tokens)
            self._tokens, self._filled, self._changes = tokens, start, -1
            choice = choice or self._feed(tokens, start, sampler)
            has_room = signature.context is not None and len(tokens) < signature.context
            # The queued call is wasted if generation stops. That is harmless only if the state can
            # be rewound.
            if not is_last and has_room and signature.position and signature.rewinds:
                _, position = signature.inputs([0], len(tokens))
                self._ahead = self._choose([choice.token, position], sampler, len(tokens) + 1)
            token, peak = (result.numpy().item() for result in choice)
            if not math.isfinite(peak):
                raise UnsupportedError(
                    f"the logits after {len(tokens)} tokens hold {peak}; if the model overflows "
                    'float16, export it with precision="fp32"'
                )
            self._filled, self._changes = len(tokens), program._changes
        return int(token)

    def _feed(self, tokens: list[int], start: int, sampler: Sampler) -> _Choice:
        signature = self._signature
        while signature.position and len(tokens) - start > signature.tokens_per_call:
            end = start + signature.tokens_per_call
            inputs = signature.inputs(tokens[start:end], start)
            self._program._run_locked(inputs, signature.method, ())
            start = end
        return self._choose(signature.inputs(tokens[start:], start), sampler, len(tokens))

    def _choose(self, inputs: list[Any], sampler: Sampler, position: int) -> _Choice:
        program, signature = self._program, self._signature
        # Each form costs an executor, so all that rank the whole vocabulary share one.
        form = sampler.form._replace(ranked=min(sampler.form.ranked, signature.logits.shape[-1]))
        derive = partial(with_choice, form=form, dtype=signature.tokens.dtype)
        name = program._derived_method(f"{signature.method}, then {form}", signature.method, derive)
        return _Choice(*program._run_locked(inputs + sampler.inputs(position), name, on_gpu=True))

    def _reusable(self, tokens: list[int]) -> int:
        """How many leading tokens are cached already. The last is always fed, for its logits."""
        shared = 0
        if self._signature.position and self._changes == self._program._changes:
            shared = min(self._filled, len(tokens) - 1)
            if tokens is not self._tokens:
                pairs = zip(range(shared), tokens, self._tokens)
                shared = next((index for index, new, old in pairs if new != old), shared)
        if not self._signature.rewinds and not 0 < shared == self._filled:
            if self._signature.method == "forward":  # another's state may hold an encoder's output
                self._program._reset_locked()
            return 0
        return shared
