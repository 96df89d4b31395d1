"""The compiler's passes, in order: from a trace's graph, by way of a schedule, to a plan."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from delegate.compiler import dump
from delegate.compiler.ir.graph import Graph
from delegate.compiler.ir.plan import Plan
from delegate.compiler.ir.schedule import Schedule
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes import rewrite
from delegate.compiler.passes.concat_chains import share_concat_buffers
from delegate.compiler.passes.epilogue_fusion import fuse_epilogues
from delegate.compiler.passes.half_storage import store_as_half
from delegate.compiler.passes.in_place import update_in_place
from delegate.compiler.passes.lower import lower
from delegate.compiler.passes.prologue_fusion import fuse_prologues
from delegate.compiler.passes.rewrite import Canonical
from delegate.compiler.passes.scheduler import schedule
from delegate.compiler.passes.state_updates import update_states_directly
from delegate.compiler.printer import Form
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import recording
from delegate.ops.rewrites import (
    activations,
    attention,
    heads,
    norms,
    one_position,
    quantized,
    rotary,
    siblings,
)
from delegate.ops.rewrites.rules import Rule


class Context(NamedTuple):
    trace: Trace
    caps: Caps
    constants: Canonical


class Pass(NamedTuple):
    name: str
    run: Callable[[Any, Context], Form]  # takes the form that the pass before it gives
    applies: Callable[[Context], bool] = lambda context: True


def _fuses(context: Context) -> bool:
    return context.caps.fuse


def _is_fp16(context: Context) -> bool:
    return context.trace.tracing.half_precision


def _on_graph(
    change: Callable[[Sequence[Tensor], Canonical], list[Tensor]],
) -> Callable[[Graph, Context], Graph]:
    return lambda graph, context: graph.mapped(lambda roots: change(roots, context.constants))


def _rules(name: str, *rules: Rule) -> Pass:
    """One sweep over the graph. Its rules are not called on its own replacements."""
    return Pass(name, _on_graph(partial(rewrite.apply_rules, rules)), _fuses)


def _on_schedule(
    change: Callable[[Schedule, Caps], None], loops_too: bool = True
) -> Callable[[Schedule, Context], Schedule]:
    def run(steps: Schedule, context: Context) -> Schedule:
        for part in [*steps.bodies * loops_too, steps]:
            change(part, context.caps)
        return steps

    return run


PASSES = (
    Pass("cse", _on_graph(rewrite.eliminate_common)),
    _rules(
        "simplify",
        norms.fold_batch_norm,
        attention.recognise_safe_softmax,
        attention.fold_attention_scale,
        rotary.rotate_half_as_view,
        activations.tanh_as_sigmoid,
    ),
    _rules("recognise", norms.recognise_norm, attention.recognise_attention, quantized.fuse_gate),
    _rules("join_layers", siblings.join_sibling_layers),
    _rules("fuse_norms", quantized.fuse_rms_norm),
    _rules("fuse_heads", heads.fuse_heads),
    _rules("one_position", one_position.compute_one_position),
    Pass("concat_chains", _on_graph(share_concat_buffers), _fuses),
    Pass("expand_composites", _on_graph(rewrite.expand_composites)),
    Pass("schedule", lambda graph, context: schedule(graph, context.caps)),
    Pass("state_updates", _on_schedule(update_states_directly, loops_too=False), _fuses),
    Pass("fuse_epilogues", _on_schedule(fuse_epilogues), _fuses),
    Pass("fuse_prologues", _on_schedule(fuse_prologues), _fuses),
    Pass("update_in_place", _on_schedule(update_in_place)),
    Pass("store_as_half", _on_schedule(store_as_half, loops_too=False), _is_fp16),
    Pass("lower", lambda steps, context: lower(steps, context.trace, context.caps)),
)


def stages(trace: Trace, caps: Caps, constants: Canonical) -> Iterator[tuple[str, Form]]:
    """The name and the result of each pass. The next pass may change that result in place."""
    context = Context(trace, caps, constants)
    form: Form = Graph.of(trace)
    yield "trace", form
    for each in PASSES:
        if each.applies(context):
            with recording(trace.tracing):
                form = each.run(form, context)
            yield each.name, form


def make_plan(trace: Trace, caps: Caps, constants: Canonical) -> Plan:
    """`constants` is shared by a program's plans, so that they share weights in memory."""
    *_, (_, plan) = dump.written(stages(trace, caps, constants), trace, caps)
    assert isinstance(plan, Plan)
    return plan
