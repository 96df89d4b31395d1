"""Generates a dispatch's shaders ahead of time, since the player cannot generate any."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from delegate.compiler.codegen.shader import Shader, write_shader
from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Dispatch
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.evaluation import evaluator
from delegate.ops.ir.sizes import Condition, all_of, highest, lowest


def shaders_by_size(
    dispatch: Dispatch,
    caps: Caps,
    planning_values: Sequence[float],
    failures: list[str],
    specialise: bool,
) -> Iterator[tuple[Shader, Condition]]:
    """Up to two shaders, each with the condition under which its bindings suffice.

    A shader's text fixes how many buffers each tensor spans. The first has the fewest. If tensors
    can outgrow those, the second uses every binding.
    """

    def written(parts: Mapping[Storage, int]) -> tuple[Shader, Condition]:
        shader = write_shader(dispatch, parts.__getitem__, caps, failures, specialise)
        return shader, all_of(*(s.nbytes <= n * caps.binding_bytes for s, n in parts.items()))

    storages = dispatch.reads + dispatch.writes
    parts = {s: max(1, -(-lowest(s.nbytes) // caps.binding_bytes)) for s in storages}
    shader, suffices = written(parts)
    unused = caps.storage_bindings - len(shader.buffers) - shader.can_fail
    if unused < 0:
        return
    yield shader, suffices
    if suffices is True:
        return
    costs = Counter(storage for storage, part, _ in shader.buffers if part == 0)
    planned = dict(zip(costs, evaluator([s.nbytes for s in costs])(planning_values)))
    wider = dict(parts)
    while wanting := [
        s for s in costs if costs[s] <= unused and highest(s.nbytes) > wider[s] * caps.binding_bytes
    ]:
        fullest = max(wanting, key=lambda s: planned[s] / wider[s])
        wider[fullest] += 1
        unused -= costs[fullest]
    if wider != parts:
        yield written(wider)
