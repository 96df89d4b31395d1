"""Decides which tensors are materialized. The others stay fused expressions in their readers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, FusedExpr, Load, Storage, Uniform
from delegate.compiler.ir.graph import Graph, in_order
from delegate.compiler.ir.host import Repeat
from delegate.compiler.ir.schedule import HostStep, Job, LoopStep, Schedule
from delegate.ops.ir import primitives
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Kernel
from delegate.ops.ir.layout import Layout, dense, expanded, restrided
from delegate.ops.ir.primitives import Pointwise, Stored
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import HostCall
from delegate.ops.ir.view import unviewed

_MOST_FUSED_NODES = 96
_MOST_FUSED_STORAGES = 12
_RESERVED_BINDINGS = 3  # the result, scratch memory and the failure flag
_IDENTITY = Pointwise("a", cheap=True)


def bindings_for(read: Sequence[Storage], caps: Caps) -> int:
    """How many bindings the storages take. A large weight takes several."""
    return sum(s.most_parts(caps.binding_bytes) if isinstance(s.count, int) else 1 for s in read)


def binding_budget(caps: Caps) -> int:
    return min(caps.storage_bindings - _RESERVED_BINDINGS, _MOST_FUSED_STORAGES)


def fits_one_shader(used: Iterable[Storage], caps: Caps) -> bool:
    """Whether it can bind them all at their largest, and the failure flag."""
    return sum(storage.most_parts(caps.binding_bytes) for storage in used) < caps.storage_bindings


def stored_key(node: Tensor) -> object:
    """Equal for inputs, weights and states that are the same memory."""
    assert isinstance(node.primitive, Stored)
    return node.primitive.role, node.primitive.identity, node.dtype, node.numel


def storage_of(node: Tensor) -> Storage:
    """The memory of an input, a weight or a state."""
    source = node.primitive
    assert isinstance(source, Stored)
    return Storage(source.role, node.dtype, node.numel, source.name, stored_key(node), source.data)


def schedule(graph: Graph, caps: Caps) -> Schedule:
    scheduler = _Scheduler(caps, graph.roots)
    plan = scheduler.result
    for call, tensors in graph.calls:
        scheduler.compute(tensors)
        if isinstance(call.function, Repeat):
            scheduler.loop(call, tensors)
            continue
        operands = [scheduler.for_host(tensor) for tensor in tensors]
        made = [scheduler.stored(r) if isinstance(r, Tensor) else None for r in call.results]
        plan.steps.append(HostStep(call, operands, made))
    scheduler.compute(graph.results)
    plan.outputs = [None if x is None else scheduler.snapshot(x) for x in graph.outputs]
    scheduler.update(graph.states, "state update")
    return plan


class _Scheduler:
    def __init__(self, caps: Caps, roots: Sequence[Tensor]) -> None:
        self.caps = caps
        self.result = Schedule()
        self.exprs: dict[Tensor, FusedExpr] = {}
        self.copies: dict[tuple[Tensor, Layout], Load] = {}
        self.final_states: dict[Tensor, Load] = {}  # by the result of the kernel that carries each
        # A tensor's readers, where a connected run of pointwise ops counts as one.
        self.readers: dict[Tensor, set[Tensor | None]] = {root: {None} for root in roots}
        for node in reversed(in_order(roots, ())):
            reader: Tensor | None = node
            if isinstance(node.primitive, Pointwise) and len(self.readers[node]) == 1:
                (only,) = self.readers[node]
                reader = only if only and isinstance(only.primitive, Pointwise) else node
            for arg in node.args:
                self.readers.setdefault(arg, set()).add(reader)

    def compute(self, roots: Sequence[Tensor]) -> None:
        for node in in_order(roots, self.exprs):
            if not node.is_constant and not isinstance(node.primitive, primitives.Inline):
                for arg in node.args:
                    if arg.is_constant and not self._outgrows_its_table(arg):
                        self.materialize(arg)
            self.exprs[node] = self._expr(node)
            if not self.caps.fuse and isinstance(node.primitive, Pointwise | primitives.Take):
                self.exprs[node] = self.in_memory(node, node.order)
            elif len(self.readers[node]) > 1:
                self.materialize(node)

    def update(self, pairs: Iterable[tuple[Tensor, Tensor]], source: str) -> None:
        """For each (old, new), overwrites old with new. All new values are read before any
        write."""
        for old, new in [(old, self.snapshot(new)) for old, new in pairs if old is not new]:
            target = self.exprs[old]
            assert isinstance(target, Load)
            self._add(old, Job(None, [new], old.shape, replace(target), source=source))

    def loop(self, call: HostCall, tensors: Sequence[Tensor]) -> None:
        loop: Repeat = call.function
        inner = _Scheduler(self.caps, [*loop.carried, *loop.updates])
        # The body shares the outer tables, so that each constant is computed once.
        inner.exprs, inner.copies = self.exprs, self.copies
        inner.result.stored = self.result.stored
        for placeholder, first, last in zip(loop.carried, tensors, call.results):
            assert isinstance(last, Tensor)
            storage = Storage("carried", first.dtype, first.numel, call.source, exact=True)
            whole = self.exprs[placeholder] = Load(storage, dense(first.shape), first.dtype)
            self.exprs[last] = replace(whole)
            job = Job(None, [self.exprs[first]], first.shape, replace(whole), source=call.source)
            self._add(last, job)
        for placeholder, tensor in zip(loop.others, tensors[len(loop.carried) :]):
            self.materialize(tensor)
            expr = self.exprs[placeholder] = self.exprs[tensor]
            inner.result.outputs += [t for t in expressions.walk(expr) if isinstance(t, Load)]
        inner.compute(loop.updates)
        inner.update(zip(loop.carried, loop.updates), call.source)
        self.result.at_load += inner.result.at_load
        self.result.steps.append(LoopStep(loop.count, replace(inner.result, at_load=[])))

    def stored(self, node: Tensor) -> Storage:
        return self.result.stored.setdefault(stored_key(node), storage_of(node))

    def materialize(self, node: Tensor) -> None:
        """Stores the tensor in memory, unless it is cheap to recompute or must stay packed."""
        expr = self.exprs[node]
        if not expressions.is_cheap(expr) and not self._feeds_inline(node):
            self.exprs[node] = self.in_memory(node, node.order)

    def in_memory(
        self, node: Tensor, order: tuple[int, ...] | None, half_storage: bool = False
    ) -> Load:
        expr, layout = self.exprs[node], dense(node.shape, order)
        if isinstance(expr, Load) and expressions.is_plain(expr) and expr.layout == layout:
            return expr
        if (node, layout) not in self.copies:
            self.copies[node, layout] = self._copy(node, layout, half_storage)
        return self.copies[node, layout]

    def for_host(self, node: Tensor) -> Load:
        """The tensor as the host can read it: row-major, unless it is part of an input."""
        expr = self.exprs[node]
        if isinstance(expr, Load) and expr.storage and expr.storage.role == "input":
            simple = all(len(runs) <= 1 for runs in expr.layout.dims)
            if simple and not expr.gathers and not expr.reinterpreted:
                return expr
        load = self.in_memory(node, None)
        assert load.storage is not None
        load.storage.exact = True
        return load

    def snapshot(self, node: Tensor) -> Load:
        """The tensor in row-major memory that no state update overwrites."""
        load = self.in_memory(node, None)
        if load.storage is None or load.storage.is_updated:
            load = self._copy(node, dense(node.shape))
        assert load.storage is not None
        load.storage.exact = True
        return load

    def _outgrows_its_table(self, node: Tensor) -> bool:
        """Whether the tensor is a gather or broadcast that is larger than the storage that it
        reads."""
        expr = self.exprs[node]
        while isinstance(expr, Apply) and expr.primitive.name == "cast":
            (expr,) = expr.children
        table = expr.storage if isinstance(expr, Load) else None
        return table is not None and (node.numel > table.count) is True

    def _feeds_inline(self, node: Tensor) -> bool:
        """Whether the tensor is a step in unpacking a weight that has to stay packed."""
        reader: Tensor | None = node
        while reader is not None and reader.is_constant and len(self.readers[reader]) == 1:
            (reader,) = self.readers[reader]
        return reader is not None and isinstance(reader.primitive, primitives.Inline)

    def _copy(self, node: Tensor, layout: Layout, half_storage: bool = False) -> Load:
        target = self._allocate(node, layout)
        if half_storage and target.storage and expressions.is_half(self.exprs[node]):
            target.storage.exact = False  # a wide op loses nothing by a copy of float16 weights
        job = Job(
            None,
            [self.exprs[node]],
            node.shape,
            target,
            half_storage=half_storage,
            source=node.source,
        )
        return self._add(node, job)

    def _allocate(self, node: Tensor, layout: Layout) -> Load:
        storage = Storage("constant" if node.is_constant else "temporary", node.dtype, node.numel)
        storage.name, storage.identity = node.source, (node, layout)
        storage.exact = node.is_wide or unviewed(node).is_wide
        return Load(storage, layout, node.dtype)

    def _add(self, node: Tensor, job: Job) -> Load:
        if 0 not in job.shape:
            (self.result.at_load if node.is_constant else self.result.steps).append(job)
        return replace(job.target)

    def _expr(self, node: Tensor) -> FusedExpr:
        primitive = node.primitive
        match primitive:
            case Stored():
                return Load(self.stored(node), dense(node.shape), node.dtype)
            case primitives.Fill():
                return Uniform(primitive.value, node.dtype)
            case primitives.Iota():
                return Load(None, dense(node.shape), node.dtype)
            case Pointwise():
                return Apply(primitive, tuple(self._within_limits(node)), node.dtype, node.source)
            case primitives.View():
                return self._view(node, primitive)
            case primitives.Take():
                return self._take(node)
            case primitives.Put():
                return self._put(node)
            case primitives.Buffered():
                may_halve = not node.is_wide or expressions.is_half(self.exprs[node.args[0]])
                half_storage = primitive.half_storage and may_halve
                return self.in_memory(node.args[0], primitive.order, half_storage)
            case primitives.Inline():
                return Apply(_IDENTITY, (self.exprs[node.args[0]],), node.dtype, node.source, True)
            case primitives.Reinterpret():
                storage = self.in_memory(node.args[0], None).storage
                assert storage is not None
                storage.exact = True
                return Load(storage, dense(node.shape), node.dtype, reinterpreted=True)
            case primitives.Assemble():
                return self._assemble(node, primitive)
            case primitives.FinalState():
                return replace(self.final_states[node.args[0]])
        assert isinstance(primitive, Kernel), primitive
        return self._kernel(node, primitive)

    def _within_limits(self, node: Tensor) -> list[FusedExpr]:
        """The arguments' expressions. The largest are materialized until all fit one shader."""

        def load(arg: Tensor) -> tuple[int, int]:
            found = list(expressions.walk(self.exprs[arg]))
            return len(expressions.storages(*found)), len(found)

        def fits() -> bool:
            found = list(expressions.walk(*(self.exprs[arg] for arg in node.args)))
            bindings = bindings_for(expressions.storages(*found), self.caps)
            return len(found) <= _MOST_FUSED_NODES and bindings <= binding_budget(self.caps)

        if not fits():
            for arg in sorted(node.args, key=load, reverse=True):
                if self.exprs[arg].children and not fits():
                    self.exprs[arg] = self.in_memory(arg, arg.order)
        return [self.exprs[arg] for arg in node.args]

    def _view(self, node: Tensor, view: primitives.View) -> FusedExpr:
        (arg,) = node.args
        # An index that is broadcast along a gathered row stays fused. Its bounds check then runs
        # for each element, which costs less than a dispatch.
        gathers_rows = isinstance(view, primitives.Expand) and all(
            reader and isinstance(reader.primitive, primitives.Take) and reader.args[0] is not node
            for reader in self.readers[node]
        )
        if view.repeats() and not (
            gathers_rows and len(expressions.storages(self.exprs[arg])) <= 1
        ):
            self.materialize(arg)
        expr = expressions.viewed(self.exprs[arg], lambda layout: view.apply(layout, node.shape))
        if expr is None:
            expr = expressions.viewed(
                self.in_memory(arg, None), lambda old: view.apply(old, node.shape)
            )
        assert expr is not None
        return expr

    def _take(self, node: Tensor) -> FusedExpr:
        self.materialize(node.args[0])
        source, *indices = self._within_limits(node)

        def gather(load: Load) -> Load:
            indexed, rest = load.layout.dims[: len(indices)], load.layout.dims[len(indices) :]
            load.gathers += tuple((index, runs) for index, runs in zip(indices, indexed) if runs)
            load.layout = Layout(rest, load.layout.offset)
            return load

        expr = expressions.transformed(source, gather)
        assert expr is not None
        if any(expressions.can_fail(index) for index in indices) and not expressions.can_fail(expr):
            # The value does not depend on the index, which must be checked all the same.
            expr = Apply(Pointwise("a"), (expr, *indices), node.dtype, node.source)
        return expr

    def _put(self, node: Tensor) -> Load:
        old, rows, *indices = self._within_limits(node)
        whole, shape = self._allocate(node, node.layout), node.args[1].shape
        self._add(node, Job(None, [old], node.shape, replace(whole), source=node.source))
        dims = whole.layout.dims
        layout = expanded(Layout(((), *dims[len(indices) :])), shape)
        gathers = tuple((index, runs) for index, runs in zip(indices, dims) if runs)
        target = replace(whole, layout=layout, gathers=gathers)
        self._add(node, Job(None, [rows], shape, target, source=node.source))
        return whole

    def _assemble(self, node: Tensor, primitive: primitives.Assemble) -> Load:
        whole = self._allocate(node, node.layout)
        for piece, place in zip(node.args, primitive.places):
            layout: Layout | None = whole.layout
            for dim, (start, step) in enumerate(place):
                assert layout is not None
                layout = restrided(layout, dim, start, ((piece.shape[dim], step),))
            assert layout is not None
            target = replace(whole, layout=layout)
            self._add(node, Job(None, [self.exprs[piece]], piece.shape, target, source=node.source))
        return whole

    def _kernel(self, node: Tensor, kernel: Kernel) -> Load:
        if not kernel.streams:
            for arg in node.args:
                self.materialize(arg)
        operands = self._within_limits(node)
        target = self._allocate(node, node.layout)
        if kernel.updates_first:
            self._add(
                node, Job(None, operands[:1], node.shape, replace(target), source=node.source)
            )
            operands[0] = Uniform(0, node.dtype)
        if kernel.carries_first:
            state = node.args[0]
            storage = Storage("temporary", state.dtype, state.numel, node.source, exact=True)
            copy = Load(storage, dense(state.shape), state.dtype)
            job = Job(None, operands[:1], state.shape, copy, source=node.source)
            operands[0] = self.final_states[node] = self._add(node, job)
        job = Job(
            node, operands, node.shape, target, half_storage=kernel.half_storage, source=node.source
        )
        return self._add(node, job)
