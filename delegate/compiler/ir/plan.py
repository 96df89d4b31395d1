"""A method as data: launches whose sizes are expressions, in segments parted by host calls."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, FusedExpr, Load, Storage
from delegate.compiler.ir.schedule import HostStep, LoopStep
from delegate.compiler.ir.trace import Trace
from delegate.ops.ir.kernel import Access, Launch
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.primitives import UnlessFailed
from delegate.ops.ir.sizes import Condition
from delegate.ops.ir.tracing import Check


@dataclass(frozen=True)
class Port:
    """A launch's access to a tensor: the expression that it loads, or its store's epilogue."""

    access: Access
    expr: FusedExpr | None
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
    loop: LoopStep | None = None  # consecutive dispatches with one loop repeat as a group

    @staticmethod
    def of(launch: Launch, when: Condition, ports: dict[str, Port], source: str) -> Dispatch:
        targets = [port.target for port in ports.values() if port.target]
        indices = [index for target in targets for index in target.children]
        reads = expressions.storages(*indices, *(port.expr for port in ports.values() if port.expr))
        writes = expressions.storages(*(replace(target, gathers=()) for target in targets))
        return Dispatch(launch, when, ports, source, reads, writes)

    @property
    def ops(self) -> list[str]:
        """The ops that this dispatch does the work of."""
        roots = [port.expr for port in self.ports.values() if port.expr]
        fused = [expr.source for expr in expressions.walk(*roots) if isinstance(expr, Apply)]
        joined = "+".join([self.source, *reversed(fused)])  # rules also join with "+"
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

    @property
    def spares_state(self) -> bool:
        """Whether a call that sets the failure flag writes no state. That holds for all or none."""
        ports = (port for d in self.segments[-1].dispatches for port in d.ports.values())
        return any(
            isinstance(getattr(port.expr, "primitive", None), UnlessFailed) for port in ports
        )
