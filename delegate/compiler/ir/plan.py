"""A method as data: launches whose sizes are expressions, in segments parted by host calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from delegate.compiler.frontend.trace import Trace
from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, Load, Storage, Term, check_count
from delegate.compiler.ir.host import Repeat
from delegate.compiler.ir.steps import HostStep, Job, LoopStep, Schedule
from delegate.compiler.passes import fuse
from delegate.compiler.passes.iteration_order import flattened
from delegate.compiler.passes.rewrite import Canonical, rewrite
from delegate.compiler.passes.schedule import schedule, stored_key
from delegate.ops.ir.kernel import Access, Caps, Kernel, Launch, Scratch
from delegate.ops.ir.layout import Shape, dense
from delegate.ops.ir.sizes import Condition, Size, all_of, ceil_div, divides, lowest, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Check, HostCall, recording


@dataclass(frozen=True)
class Port:
    """A launch's access to a tensor, with the term that it loads or the epilogue that it stores."""

    access: Access
    term: Term | None
    target: Load | None = None

    @property
    def shape(self) -> Shape:
        return self.access.tensor.shape


@dataclass(eq=False)
class Dispatch:
    launch: Launch
    when: Condition
    ports: dict[str, Port]
    source: str
    reads: list[Storage]
    writes: list[Storage]
    loop: LoopStep | None = None  # neighbours with the same one run in turn, `loop.count` times

    @property
    def ops(self) -> list[str]:
        """The ops that this dispatch does the work of."""
        roots = [port.term for port in self.ports.values() if port.term]
        fused = [term.source for term in expressions.walk(*roots) if isinstance(term, Apply)]
        joined = "+".join([self.source, *reversed(fused)])  # a rule joins its sources so too
        return list(dict.fromkeys(joined.split("+")))


@dataclass
class Segment:
    """One submit: uploads, dispatches, a read-back, and then a host call or the method's end."""

    uploads: list[Storage | None]  # for each input, or each result of the last host call
    dispatches: list[Dispatch] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    # What the host gets: a tensor with the load that finds it, a number, or a fixed value.
    results: list[tuple[Any, Load | None]] = field(default_factory=list)
    host: HostStep | None = None


@dataclass
class Plan:
    trace: Trace
    at_load: list[Dispatch]
    segments: list[Segment]


def make_plan(trace: Trace, caps: Caps, constants: Canonical) -> Plan:
    steps = _scheduled(trace, caps, constants)
    inputs = [stored_key(x) if isinstance(x, Tensor) else None for _, x in trace.inputs]
    segments = [Segment([steps.stored.get(key) for key in inputs])]
    bound = [trace.input_symbols]
    for step in _launched(steps, caps):
        if isinstance(step, Dispatch):
            segments[-1].dispatches.append(step)
            continue
        segments[-1].host = step
        segments[-1].results = [*zip(step.call.tensors, step.operands)]
        segments[-1].results += [(number, None) for number in step.call.numbers]
        segments.append(Segment(step.results))
        bound.append(step.call.symbols_after)
    segments[-1].results = list(zip(trace.outputs, steps.outputs))
    for check in trace.tracing.checks.values():
        ready = (s for s, count in zip(segments, bound) if check.condition.last_symbol < count)
        next(ready).checks.append(check)
    return Plan(trace, [d for job in steps.at_load for d in _dispatches(job, caps)], segments)


def _scheduled(trace: Trace, caps: Caps, constants: Canonical) -> Schedule:
    def with_body_rewritten(call: HostCall) -> HostCall:
        """On its own, so that what follows a loop shares nothing that the body computes."""
        if not isinstance(call.function, Repeat):
            return call
        updates = tuple(rewrite(call.function.updates, constants, caps.fuse))
        return replace(call, function=replace(call.function, updates=updates))

    outputs = [output if isinstance(output, Tensor) else None for output in trace.outputs]
    roots = [t for call in trace.tracing.host_calls for t in call.tensors]
    roots += [*filter(None, outputs), *(t for pair in trace.states for t in pair)]
    with recording(trace.tracing):
        new = dict(zip(roots, rewrite(roots, constants, caps.fuse)))
        calls = [with_body_rewritten(call) for call in trace.tracing.host_calls]
    steps = schedule(
        caps,
        [(call, [new[t] for t in call.tensors]) for call in calls],
        [output and new[output] for output in outputs],
        [(new[old], new[update]) for old, update in trace.states],
    )
    for part in [*steps.bodies, steps]:
        if caps.fuse:
            fuse.fuse_epilogues(part, caps)
        fuse.update_in_place(part)
    if trace.tracing.half_precision:
        fuse.narrow_storage(steps)
    for job in steps.jobs():
        for storage in [*job.reads, job.written]:
            check_count(storage, lowest(storage.count))
    return steps


def _launched(steps: Schedule, caps: Caps, in_loop: bool = False) -> Iterator[Dispatch | HostStep]:
    for step in fuse.siblings_together(steps.steps, caps, unrelated_too=in_loop):
        if isinstance(step, list):
            yield _pointwise(step)
        elif isinstance(step, Job):
            yield from _dispatches(step, caps)
        elif isinstance(step, HostStep):
            yield step
        else:
            for dispatch in _launched(step.body, caps, in_loop=True):
                assert isinstance(dispatch, Dispatch)
                yield replace(dispatch, when=all_of(dispatch.when, step.count > 0), loop=step)


def _dispatches(job: Job, caps: Caps) -> Iterator[Dispatch]:
    if job.node is None:
        yield _pointwise([job])
        return
    kernel = job.node.primitive
    assert isinstance(kernel, Kernel)
    operands: dict[Tensor | Scratch, Term] = dict(zip(job.node.args, job.operands))
    has_results = product(job.shape) > 0

    def term(tensor: Tensor | Scratch) -> Term:
        if tensor not in operands:
            assert isinstance(tensor, Scratch)
            role = job.written.role if job.written.role == "constant" else "temporary"
            storage = Storage(role, tensor.dtype, product(tensor.shape), job.source, tensor)
            storage.reserve = tensor.capacity
            operands[tensor] = Load(storage, dense(tensor.shape), tensor.dtype)
        return operands[tensor]

    for launch in kernel.launches(caps, job.node, *job.node.args):
        ports = {name: Port(access, term(access.tensor)) for name, access in launch.reads.items()}
        for name, access in launch.writes.items():
            target = job.target if access.tensor is job.node else term(access.tensor)
            assert isinstance(target, Load)
            ports[name] = Port(access, job.epilogue if target is job.target else None, target)
        when = all_of(launch.when, has_results)
        if when is not False:
            yield _dispatch(launch, when, ports, job.source)


def _pointwise(jobs: Sequence[Job]) -> Dispatch:
    ports: dict[str, Port] = {}
    sizes: dict[str, Size] = {}
    widths: list[int] = []
    groups: Size = 0
    for number, job in enumerate(jobs):
        ports[f"x{number}"], ports[f"y{number}"] = source, _ = _flat_ports(job)
        widths.append(1 if source.access.vector is None else 4)
        threads = sizes[f"threads{number}"] = ceil_div(source.shape[0], widths[-1])
        if number:
            sizes[f"first{number}"] = groups
        groups = groups + ceil_div(threads, 256)
    launch = Launch("pointwise", "pointwise", {}, {}, groups, 256, {"widths": widths}, sizes)
    return _dispatch(launch, groups > 0, ports, "+".join(job.source for job in jobs))


def _flat_ports(job: Job) -> tuple[Port, Port]:
    """Four elements a thread, where they adjoin."""
    term, target = flattened(job)
    count, runs = product(job.shape), target.layout.dims[0]
    adjoin = bool(runs) and runs[-1][1] == 1 and divides(4, runs[-1][0])
    is_wide = (adjoin or job.written.count == count) and target.dtype.bits <= 32
    access = Access(Scratch((count,), target.dtype), 0 if is_wide else None)
    return Port(access, term), Port(access, None, target)


def _dispatch(launch: Launch, when: Condition, ports: dict[str, Port], source: str) -> Dispatch:
    reads = expressions.storages(*(port.term for port in ports.values() if port.term))
    writes = expressions.storages(*(port.target for port in ports.values() if port.target))
    return Dispatch(launch, when, ports, source, reads, writes)
