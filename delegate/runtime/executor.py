"""Runs one method's plan: binds the inputs, and alternates its stages with their host calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.host import Branch, HostOp, Loop
from delegate.compiler.ir.plan import Plan
from delegate.compiler.ir.trace import Trace
from delegate.compiler.pipeline import make_plan
from delegate.ops.ir.tracing import Advance
from delegate.runtime import fallback
from delegate.runtime.inputs import Binder
from delegate.runtime.io_binding import IoBinding, OnGpu
from delegate.runtime.profile import Profile
from delegate.runtime.shared import Shared
from delegate.runtime.stage import Stage, downloads_of
from delegate.runtime.stamps import DROPPED
from delegate.runtime.tensors import GpuTensor
from delegate.runtime.workspace import Workspace
from delegate.schema.errors import DelegateError


class Executor:
    def __init__(self, trace: Trace, shared: Shared) -> None:
        self._shared = shared
        self.plan: Plan = make_plan(trace, shared.device.caps, shared.constants)
        self._children: list[Executor] = []
        self._advice = "; the state may have changed, so call reset()" if trace.states else ""
        segments = self.plan.segments
        used = {s for seg in segments for d in seg.dispatches for s in d.reads + d.writes}
        used.update(s for segment in segments for s in downloads_of(segment) if s)
        self.workspace = Workspace(self.plan, shared, used)
        self._stages = self._make_stages(used)
        self._binders = self._make_binders()
        self._hosts = [
            self._host_function(s.host.call.function) if s.host else None for s in segments
        ]
        self._reads_back = any(stage.transfer for stage in self._stages[:-1])

    def run(
        self,
        inputs: Sequence[Any],
        profile: Profile | None = None,
        on_gpu: OnGpu = False,
        order: Sequence[int] | None = None,
    ) -> list[Any]:
        """`order` has each output's place in the results and in `on_gpu`, if that differs."""
        io, in_flight = None, self._shared.in_flight
        if on_gpu is not False or GpuTensor in map(type, inputs):
            io = IoBinding(self._shared.device, self.plan.trace, inputs, on_gpu, order)
        if in_flight.unchecked:
            in_flight.report(wait=io is None or io.waits or self._reads_back)
        tracing = self.plan.trace.tracing
        symbols = list(tracing.planning_values)
        if tracing.random_ops:
            symbols[0] = self._shared.seeds.getrandbits(31)
        arrays: dict[Storage | None, Any] = {}
        values = inputs
        advice = ""
        try:
            for stage, binder, host in zip(self._stages, self._binders, self._hosts):
                arrays.update(zip(stage.segment.uploads, binder.bind(values, symbols)))
                results = stage.run(symbols, arrays, profile, io)
                if host is not None:
                    advice = self._advice if stage.writes_state else advice
                    values = host(*results)
        except DelegateError as error:
            advice = self._advice if str(error) == DROPPED else advice
            error.args = (str(error).removesuffix(advice) + advice,)
            raise
        if order is None:
            return results
        return [result for _, result in sorted(zip(order, results), key=itemgetter(0))]

    def lasting(self) -> list[Storage]:
        """The weights, constants and states that it uses."""
        return self.workspace.lasting + [s for child in self._children for s in child.lasting()]

    def compile_every_route(self) -> None:
        self.workspace.linker.compile(
            [d for segment in self.plan.segments for d in segment.dispatches]
        )
        for child in self._children:
            child.compile_every_route()

    def close(self) -> None:
        for stage in self._stages:
            stage.close()
        for child in self._children:
            child.close()
        self.workspace.close()

    def _make_stages(self, used: set[Storage]) -> list[Stage]:
        """A stage for each segment. One with no GPU work defers its uploads to the next."""
        stages: list[Stage] = []
        for segment in self.plan.segments:
            deferred = stages[-1].uploads if stages and not stages[-1].transfer else []
            uploads = deferred + [s for s in segment.uploads if s is not None and s in used]
            stages.append(Stage(segment, uploads, self.workspace, self._shared, self._advice))
        return stages

    def _make_binders(self) -> list[Binder]:
        """A binder for the inputs, and then one for the results of each host call."""
        trace = self.plan.trace
        binders = [Binder([(f"input '{name}'", value) for name, value in trace.inputs], 1)]
        first_symbol = trace.input_symbols
        for call in (segment.host.call for segment in self.plan.segments if segment.host):
            slots = [(f"result {i} of {call.source}", r) for i, r in enumerate(call.results)]
            binders.append(Binder(slots, first_symbol))
            first_symbol = call.symbols_after
        return binders

    def _host_function(self, function: Any) -> Callable[..., Sequence[Any]]:
        if isinstance(function, Advance):
            return partial(function.run, self._shared.persistent)
        if isinstance(function, Branch | Loop):
            children = [Executor(block, self._shared) for block in function.blocks]
            self._children += children
            return partial(function.run, [child.run for child in children])
        if not isinstance(function, HostOp):
            plain: Callable[..., Sequence[Any]] = function
            return plain
        in_torch = fallback.host_function(function.name, allowed=self._shared.custom_ops)
        return lambda *values: in_torch(function.arguments(values))
