"""The graph of primitives, as the rewrite passes and the scheduler see it."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from delegate.compiler.ir.host import Repeat
from delegate.compiler.ir.trace import Trace
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import HostCall


@dataclass(frozen=True)
class Graph:
    """The tensors that a method must compute. All others are found through their arguments."""

    calls: list[tuple[HostCall, list[Tensor]]]  # each with the tensors that it reads
    outputs: list[Tensor | None]  # None where it is no tensor
    states: list[tuple[Tensor, Tensor]]  # before and after a call

    @staticmethod
    def of(trace: Trace) -> Graph:
        calls = [(call, list(call.tensors)) for call in trace.tracing.host_calls]
        outputs = [output if isinstance(output, Tensor) else None for output in trace.outputs]
        return Graph(calls, outputs, trace.states)

    @property
    def results(self) -> list[Tensor]:
        return [*filter(None, self.outputs), *(x for pair in self.states for x in pair)]

    @property
    def roots(self) -> list[Tensor]:
        return [*(x for _, tensors in self.calls for x in tensors), *self.results]

    def mapped(self, rewrite: Callable[[Sequence[Tensor]], list[Tensor]]) -> Graph:
        """Applies `rewrite` to the roots, and to each loop's body on its own: what follows a loop
        must share nothing that the body computes."""

        def with_body(call: HostCall) -> HostCall:
            if not isinstance(loop := call.function, Repeat):
                return call
            return replace(call, function=replace(loop, updates=tuple(rewrite(loop.updates))))

        new = dict(zip(self.roots, rewrite(self.roots)))
        return Graph(
            [(with_body(call), [new[x] for x in tensors]) for call, tensors in self.calls],
            [output and new[output] for output in self.outputs],
            [(new[old], new[update]) for old, update in self.states],
        )


def in_order(roots: Sequence[Tensor], done: Container[Tensor]) -> list[Tensor]:
    """The tensors under `roots` that are not done, each after its arguments."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in done:
            seen.add(node)
            stack.append((node, True))
            stack += [(arg, False) for arg in reversed(node.args)]
    return order
