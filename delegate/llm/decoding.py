"""Feeds a program the tokens that its cache lacks, and gets the next one."""

import dataclasses
import math
import threading
from typing import Any

import numpy as np

from delegate.compiler.trace import trace
from delegate.llm.sampling import Sampler
from delegate.llm.signature import Signature
from delegate.program import Program
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Method, Node, Ref, TensorInfo

_GREEDY = "forward, then the likeliest token"


class Decoder:
    def __init__(self, program: Program, signature: Signature) -> None:
        self._program, self._signature = program, signature
        self._lock = threading.Lock()
        self._tokens: list[int] = []
        self._filled = 0  # how many of them are in the cache
        self._changes = -1  # the program's count after our last call; others may use it too

    def next_token(self, tokens: list[int], sampler: Sampler | None) -> int:
        """The token after `tokens`, a list that the caller may only append to."""
        program, signature = self._program, self._signature
        with self._lock:
            start = self._filled = self._reusable(tokens)
            self._tokens, self._changes = tokens, -1
            while signature.position and len(tokens) - start > signature.tokens_per_call:
                end = start + signature.tokens_per_call
                program._run(signature.inputs(tokens[start:end], start), "forward", ())
                start = end
            inputs = signature.inputs(tokens[start:], start)
            if sampler is None:
                peak, token = (value.item() for value in self._likeliest(inputs))
            else:
                logits = program._run(inputs, "forward")[0]
                logits = logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32, copy=False)
                peak = logits.max()
            self._filled, self._changes = len(tokens), program._changes
        if not math.isfinite(peak):
            raise UnsupportedError(
                f"the logits after {len(tokens)} tokens hold {peak}; if the model overflows "
                'float16, export it with precision="fp32"'
            )
        return token if sampler is None else sampler.draw(logits)

    def _reusable(self, tokens: list[int]) -> int:
        """How many of the tokens need not be fed again. The last is, for its logits."""
        shared = 0
        if self._signature.position and self._changes == self._program._changes:
            shared = min(self._filled, len(tokens) - 1)
            if tokens is not self._tokens:
                pairs = zip(range(shared), tokens, self._tokens)
                shared = next((index for index, new, old in pairs if new != old), shared)
        if not self._signature.rewinds and not 0 < shared == self._filled:
            self._program.reset()
            return 0
        return shared

    def _likeliest(self, inputs: list[np.ndarray]) -> list[Any]:
        """The largest logit and its token, found on the GPU so that no logits are read back."""
        program = self._program
        if _GREEDY not in program._traces:
            method = _with_choice(program._method("forward"), self._signature.logits)
            program._traces[_GREEDY] = trace(method)
        return program._run_traced(inputs, _GREEDY)


def _with_choice(method: Method, logits: TensorInfo) -> Method:
    last, peak, token = (Ref(len(method.values) + index) for index in range(3))
    batch = logits.shape[:-2]
    values = [
        TensorInfo(logits.dtype, (*batch, logits.shape[-1])),
        TensorInfo(logits.dtype, batch),
        TensorInfo(DType.INT64, batch),
    ]
    nodes = [
        Node("aten.select_copy.int", (method.outputs[0], -2, -1), (last,)),
        Node("aten.max.dim", (last, -1, False), (peak, token)),
    ]
    return dataclasses.replace(
        method, values=method.values + values, nodes=method.nodes + nodes, outputs=[peak, token]
    )
