"""The steps of a scheduled method: jobs for the GPU, and calls on the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from delegate.compiler.ir.expressions import FusedExpr, Load, Storage, storages
from delegate.ops.ir.layout import Shape
from delegate.ops.ir.sizes import Size
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import HostCall


@dataclass(eq=False)
class Job:
    """A kernel on its operands. With no `node`, a pointwise job that stores its one operand."""

    node: Tensor | None
    operands: list[FusedExpr]
    shape: Shape
    target: Load
    epilogue: FusedExpr | None = None
    half_storage: bool = False
    source: str = ""

    @property
    def exprs(self) -> list[FusedExpr]:
        epilogue = [self.epilogue] if self.epilogue else []
        return [*self.operands, *epilogue, *self.target.children]

    @property
    def reads(self) -> list[Storage]:
        return storages(*self.exprs)

    @property
    def written(self) -> Storage:
        assert self.target.storage is not None
        return self.target.storage

    @property
    def is_in_place(self) -> bool:
        """Whether it reads what it overwrites."""
        return self.written.is_updated and self.written in self.reads


@dataclass(eq=False)
class HostStep:
    call: HostCall
    operands: list[Load]
    results: list[Storage | None]  # None for a number

    @property
    def exprs(self) -> list[FusedExpr]:
        return list(self.operands)

    @property
    def reads(self) -> list[Storage]:
        return storages(*self.operands)


@dataclass(eq=False)
class LoopStep:
    count: Size
    body: Schedule  # its `outputs` are the outer storages that it reads, which keeps them alive

    @property
    def exprs(self) -> list[FusedExpr]:
        return [expr for step in self.body.steps for expr in step.exprs]

    @property
    def reads(self) -> list[Storage]:
        return storages(*self.exprs)


Step: TypeAlias = Job | HostStep | LoopStep


@dataclass
class Schedule:
    at_load: list[Job] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    stored: dict[object, Storage] = field(default_factory=dict)  # by `stored_key`
    outputs: list[Load | None] = field(default_factory=list)  # None where it is no tensor

    @property
    def returned(self) -> list[Storage]:
        return storages(*filter(None, self.outputs))

    @property
    def bodies(self) -> list[Schedule]:
        return [step.body for step in self.steps if isinstance(step, LoopStep)]

    def readers(self) -> Counter[Storage]:
        """How many steps read each storage. Returning it counts as one."""
        return Counter([*(s for step in self.steps for s in step.reads), *self.returned])

    def jobs(self) -> Iterator[Job]:
        """Every job in order, with those at load first and those in loop bodies included."""
        yield from self.at_load
        for step in self.steps:
            if isinstance(step, LoopStep):
                yield from step.body.jobs()
            elif isinstance(step, Job):
                yield step
