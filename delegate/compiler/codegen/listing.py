"""Lists the shaders of plans without running anything."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from delegate.compiler.codegen.shader import Shader, write_shader
from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Plan
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.evaluation import evaluator


@dataclass(frozen=True)
class Variant:
    shader: Shader
    template: str
    route: str
    threads: int
    at_load: bool
    ops: tuple[str, ...]


def of_plans(plans: Iterable[Plan], caps: Caps) -> list[Variant]:
    """Each distinct shader that the plans can run, at any size."""
    found: dict[str, Variant] = {}
    for variant in (variant for plan in plans for variant in _of_plan(plan, caps)):
        first = found.get(variant.shader.code, variant)
        ops = tuple(dict.fromkeys(first.ops + variant.ops))
        found[variant.shader.code] = replace(first, ops=ops)
    return list(found.values())


def _of_plan(plan: Plan, caps: Caps) -> Iterator[Variant]:
    def parts(storage: Storage) -> int:
        (nbytes,) = evaluator([storage.nbytes])(plan.trace.tracing.planning_values)
        return max(1, -(-int(nbytes) // caps.binding_bytes))

    in_calls = [dispatch for segment in plan.segments for dispatch in segment.dispatches]
    failures: list[str] = []
    for at_load, dispatches in ((True, plan.at_load), (False, in_calls)):
        for dispatch in dispatches:
            shader = write_shader(dispatch, parts, caps, failures, not at_load)
            launch, ops = dispatch.launch, tuple(dispatch.ops)
            yield Variant(shader, launch.template, launch.route, launch.threads, at_load, ops)
