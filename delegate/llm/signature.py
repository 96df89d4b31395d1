"""What a language model's file takes and holds, from its graph and its constant getters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.loading import run
from delegate.program import Program
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.schema.graph import Argument, Method, Ref, TensorInfo

# The arguments that are caches [B, positions, H, D], by the op's name without its namespace.
_CACHE_ARGUMENTS = {"update_cache.default": (1,), "sdpa_with_kv_cache.default": (3, 4)}


def constants(program: Program, getter: str) -> list[Any]:
    """What a getter returns, flat; nothing if the file lacks it."""
    if getter not in program.methods:
        return []
    outputs = program._method(getter).outputs
    if not any(isinstance(output, Ref | tuple) for output in outputs):
        return list(outputs)
    return [item for output in run(program, [], getter) for item in np.ravel(output).tolist()]


@dataclass(frozen=True)
class Signature:
    method: str
    tokens: TensorInfo
    position: TensorInfo | None  # None: there is no cache, so every call takes all the tokens
    logits: TensorInfo
    tokens_per_call: int
    context: int | None  # None: the file does not say
    rewinds: bool  # whether all state is caches, so that a call may start at an earlier position

    def inputs(self, tokens: list[int], start: int) -> list[np.ndarray]:
        ids = np.array([tokens], self.tokens.dtype.numpy)
        if self.position is None:
            return [ids]
        count = len(tokens) if self.position.shape[0] > 1 else 1  # some files take every position
        return [ids, np.arange(start, start + count, dtype=self.position.dtype.numpy)]


def read_signature(program: Program, name: str = "forward") -> Signature:
    method = program._method(name)
    inputs = [_tensor(method, item.value) for item in method.inputs]
    logits = _tensor(method, method.outputs[0]) if method.outputs else None
    tokens, position = [*inputs, None, None][:2]
    takes_tokens = tokens is not None and _holds_ids(tokens, 2)
    if len(inputs) != 1:
        takes_tokens &= position is not None and _holds_ids(position, 1)
        takes_tokens &= len(inputs) == 2 or name != "forward"
    gives_logits = logits is not None and logits.dtype.is_float and len(logits.shape) in (2, 3)
    if tokens is None or logits is None or not (takes_tokens and gives_logits):
        raise UnsupportedError(
            f"this is no language model: expected a `{name}` from tokens [1, S] and a start "
            f"position [1] to logits, found one from {_describe(inputs)} to {_describe([logits])}"
        )
    per_call = tokens.shape[1]
    if per_call > 1 and (tokens.sizes or tokens.shape)[1] == per_call:
        raise UnsupportedError(f"the file takes exactly {per_call} tokens; that length must vary")

    caches = {
        node.args[index]
        for node in method.nodes
        for index in _CACHE_ARGUMENTS.get(node.name.removeprefix("llama."), ())
    }
    lengths = [info.shape[1] for cache in caches if (info := _tensor(method, cache))]
    stated = constants(program, "get_max_seq_len")
    limits = [*constants(program, "get_max_context_len"), *lengths] or stated
    if position is None:
        declared = method.symbols.get(str((tokens.sizes or tokens.shape)[1]))
        limits = limits if declared and declared.high is None else [per_call]
    rewinds = all(state.value in caches for state in method.states)
    return Signature(name, tokens, position, logits, per_call, min(limits, default=None), rewinds)


def _tensor(method: Method, value: Argument) -> TensorInfo | None:
    info = method.values[value.id] if isinstance(value, Ref) else None
    return info if isinstance(info, TensorInfo) else None


def _holds_ids(info: TensorInfo, rank: int) -> bool:
    return len(info.shape) == rank and info.dtype in (DType.INT32, DType.INT64)


def _describe(infos: list[TensorInfo | None]) -> str:
    described = (f"{x.dtype.value} {list(x.shape)}" if x else "no tensor" for x in infos)
    return ", ".join(described) or "nothing"
