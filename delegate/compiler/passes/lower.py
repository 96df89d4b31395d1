"""Lowers a schedule to a plan: each kernel's launches, in segments that end at host calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard, TypeVar

from delegate.compiler.ir.expressions import FusedExpr, Load, Storage, check_count
from delegate.compiler.ir.plan import Dispatch, Plan, Port, Segment
from delegate.compiler.ir.schedule import HostStep, Job, LoopStep, Schedule
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes.head_fusion import heads_in_attention
from delegate.compiler.passes.horizontal_fusion import siblings_together
from delegate.compiler.passes.iteration_order import flattened
from delegate.compiler.passes.norm_fusion import norms_in_products
from delegate.compiler.passes.scheduler import stored_key
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch
from delegate.ops.ir.layout import dense
from delegate.ops.ir.sizes import Size, all_of, ceil_div, divides, lowest, product
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.attention.kernel import Attention
from delegate.schema.dtypes import DType

_Value = TypeVar("_Value")


def lower(steps: Schedule, trace: Trace, caps: Caps) -> Plan:
    for job in steps.jobs():
        for storage in [*job.reads, job.written]:
            check_count(storage, lowest(storage.count))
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
    for segment in segments:
        segment.dispatches = list(norms_in_products(segment.dispatches, caps))
    for check in trace.tracing.checks.values():
        ready = (s for s, count in zip(segments, bound) if check.condition.last_symbol < count)
        next(ready).checks.append(check)
    return Plan(trace, [d for job in steps.at_load for d in _dispatches(job, caps)], segments)


def _launched(steps: Schedule, caps: Caps, in_loop: bool = False) -> Iterator[Dispatch | HostStep]:
    readers, may_fuse = steps.readers(), caps.fuse and not in_loop
    pending = list(siblings_together(steps.steps, caps, unrelated_too=in_loop))[::-1]
    while pending:
        step = pending.pop()
        if isinstance(step, list) and may_fuse and pending and _is_attention(after := pending[-1]):
            pending.pop()
            attention = list(_dispatches(after, caps))
            yield from heads_in_attention(_pointwise(step, caps), attention, readers, caps)
        elif isinstance(step, list):
            yield _pointwise(step, caps)
        elif isinstance(step, Job):
            yield from _dispatches(step, caps)
        elif isinstance(step, HostStep):
            yield step
        else:
            for dispatch in _launched(step.body, caps, in_loop=True):
                assert isinstance(dispatch, Dispatch)
                yield replace(dispatch, when=all_of(dispatch.when, step.count > 0), loop=step)


def _is_attention(step: object) -> TypeGuard[Job]:
    return isinstance(step, Job) and isinstance(step.node and step.node.primitive, Attention)


def _dispatches(job: Job, caps: Caps) -> Iterator[Dispatch]:
    if job.node is None:
        yield _pointwise([job], caps)
        return
    kernel = job.node.primitive
    assert isinstance(kernel, Kernel)
    operands: dict[Tensor | Scratch, FusedExpr] = dict(zip(job.node.args, job.operands))
    operands[job.node] = job.target
    has_results = product(job.shape) > 0

    def expr(tensor: Tensor | Scratch) -> FusedExpr:
        if tensor not in operands:
            assert isinstance(tensor, Scratch)
            role = job.written.role if job.written.role == "constant" else "temporary"
            stored = DType.FLOAT16 if tensor.half_storage else tensor.dtype
            storage = Storage(role, stored, product(tensor.shape), job.source, tensor)
            storage.reserve = tensor.capacity
            operands[tensor] = Load(storage, dense(tensor.shape), tensor.dtype)
        return operands[tensor]

    for launch in kernel.launches(caps, job.node, *job.node.args):
        ports = {name: Port(access, expr(access.tensor)) for name, access in launch.reads.items()}
        for name, access in launch.writes.items():
            target = expr(access.tensor)
            assert isinstance(target, Load)
            ports[name] = Port(access, job.epilogue if target is job.target else None, target)
        when = all_of(launch.when, has_results)
        if when is not False:
            loop = None if launch.repeats is None else LoopStep(launch.repeats, Schedule())
            yield replace(Dispatch.of(launch, when, ports, job.source), loop=loop)


def _pointwise(jobs: Sequence[Job], caps: Caps) -> Dispatch:
    ports: dict[str, Port] = {}
    sizes: dict[str, Size] = {}
    floats: dict[str, float] = {}
    widths: list[int] = []
    norms: dict[int, Launch] = {}
    groups: Size = 0
    for number, job in enumerate(jobs):
        if job.node is None:
            ports[f"x{number}"], ports[f"y{number}"] = source, _ = _flat_ports(job)
            widths.append(1 if source.access.vector is None else 4)
            threads = ceil_div(source.shape[0], widths[-1])
        else:
            (part,) = _dispatches(job, caps)
            norms[number] = part.launch
            ports |= _numbered(part.ports, number)
            sizes |= _numbered(part.launch.sizes, number)
            floats |= _numbered(part.launch.floats, number)
            widths.append(4)
            threads = 256 * part.launch.groups
        sizes[f"threads{number}"] = threads
        if number:
            sizes[f"first{number}"] = groups
        groups = groups + ceil_div(threads, 256)
    options = {"widths": widths, "norms": {n: norm.options for n, norm in norms.items()}}
    launch = Launch("pointwise", "pointwise", {}, {}, groups, 256, options, sizes, floats)
    if shuffling := next((norm for norm in norms.values() if norm.by_subgroups), None):
        launch = replace(launch, enables=shuffling.enables, by_subgroups=True)
    return Dispatch.of(launch, groups > 0, ports, "+".join(job.source for job in jobs))


def _numbered(named: Mapping[str, _Value], number: int) -> dict[str, _Value]:
    return {f"{name}{number}": value for name, value in named.items()}


def _flat_ports(job: Job) -> tuple[Port, Port]:
    """A pointwise job's load and store in one dim, as vectors of four if the target is
    contiguous."""
    expr, target = flattened(job)
    count, runs = product(job.shape), target.layout.dims[0]
    adjoin = bool(runs) and runs[-1][1] == 1 and divides(4, runs[-1][0])
    is_vector = (adjoin or job.written.count == count) and target.dtype.bits <= 32
    access = Access(Scratch((count,), target.dtype), 0 if is_vector else None)
    return Port(access, expr), Port(access, None, target)
