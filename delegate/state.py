"""A program's state as the user sees it: its names, its present values, and what trains it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes.scheduler import storage_of
from delegate.runtime.memory import PersistentMemory
from delegate.schema.content import read
from delegate.schema.graph import Method

Array: TypeAlias = np.ndarray[Any, Any]

LEARNING_RATES = "optimizer.lr"  # of `export_training`, with one for each parameter group


def present_values(traces: Iterable[Trace], memory: PersistentMemory | None) -> dict[str, Array]:
    """Each state by name."""
    values: dict[str, Array] = {}
    for state, _ in (pair for traced in traces for pair in traced.states):
        storage = storage_of(state)
        if storage.name not in values:
            flat = np.frombuffer(_content(storage, memory), state.dtype.numpy)
            values[storage.name] = flat.reshape(state.shape)
    return values


def _content(storage: Storage, memory: PersistentMemory | None) -> bytearray:
    """A state that no call has used yet has the file's value."""
    assert isinstance(storage.nbytes, int)
    if memory is None or storage not in memory:
        return bytearray(storage.nbytes) if storage.data is None else bytearray(read(storage.data))
    content = bytearray()
    for buffer, _, size in memory[storage].pieces(storage.nbytes):
        content += memory.device.gpu.read(buffer, 0, size)
    del content[storage.nbytes :]
    return content


def with_aliases(values: Mapping[str, Array], methods: Iterable[Method]) -> dict[str, Array]:
    """Adds a copy under each further name of a state, as a tied weight has."""
    names = {alias: s.name for method in methods for s in method.states for alias in s.aliases}
    return {
        **values,
        **{new: values[old].copy() for new, old in names.items() if new not in values},
    }


def as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def trains(traced: Trace) -> bool:
    """Whether a call changes weights, and not only other state, such as a cache."""
    is_written = {storage_of(old).name: old is not new for old, new in traced.states}
    if traced.method is None or not any(is_written.values()):
        return False
    return (
        is_written.get(LEARNING_RATES) is False
        or any(name.endswith(("weight", "bias")) for name in is_written if is_written[name])
        or any("adamw_step" in node.name for node in traced.method.nodes)
    )


def may_draw(traced: Trace) -> bool:
    """Whether a call may use the program's random stream, also in a block or on the host."""
    return bool(traced.tracing.random_ops or traced.tracing.host_calls)
