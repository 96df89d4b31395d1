"""Fuses the making of one token's queries, keys and values into the attention that follows.

Those are their norms and rotations, and the writes into the cache. Only the route for one token
can do that work, so this joins dispatches and not jobs.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Load, Produced, Storage
from delegate.compiler.ir.plan import Dispatch, Port
from delegate.compiler.passes.scheduler import fits_one_shader
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.layout import coalesced
from delegate.ops.ir.sizes import Condition, Size, all_of, any_of, equal, negate, product
from delegate.ops.kernels.attention.with_heads import with_heads


class _Rows(NamedTuple):
    """One job of a pointwise dispatch, which stores a row for each head."""

    values: Port
    store: Port
    raw: Port | None  # what a norm takes its mean square of
    epsilon: float | None

    @property
    def target(self) -> Load:
        assert self.store.target is not None
        return self.store.target

    def ports(self, name: str) -> dict[str, Port]:
        """As `with_heads` names them."""
        kept = {} if name == "q" else {f"kept_{name}": replace(self.store, expr=None)}
        if self.raw is None:
            return {f"new_{name}": self.values, **kept}
        new = Port(self.store.access, self.store.expr or Produced(self.target.dtype))
        return {f"raw_{name}": self.raw, f"values_{name}": self.values, f"new_{name}": new, **kept}


def heads_in_attention(
    heads: Dispatch, attention: Sequence[Dispatch], readers: Mapping[Storage, int], caps: Caps
) -> list[Dispatch]:
    """A pointwise dispatch, and those of the attention after it. All stay, for the sizes at which
    they are not fused. `readers` counts the steps that read each storage."""
    # Fused queries are never stored, so no epilogue may read them, in any dispatch.
    others = (p.expr for d in attention for name, p in d.ports.items() if name != "q" and p.expr)
    private = {s for s in heads.writes if s.role == "temporary" and readers[s] == 1}
    private.difference_update(expressions.storages(*others))
    fused, apart = [], []
    for dispatch in attention:
        joined = _fused(heads, dispatch, private, caps)
        if joined is None:
            apart.append(dispatch)
            continue
        fused.append(joined)
        if joined.when is not dispatch.when:
            apart.append(_unless(dispatch, joined.when))
    alone = _unless(heads, any_of(*(dispatch.when for dispatch in fused)))
    return [dispatch for dispatch in (alone, *fused, *apart) if dispatch.when is not False]


def _unless(dispatch: Dispatch, condition: Condition) -> Dispatch:
    return replace(dispatch, when=all_of(dispatch.when, negate(condition)))


def _fused(
    heads: Dispatch, attention: Dispatch, private: Container[Storage], caps: Caps
) -> Dispatch | None:
    made = _by_operand(heads, attention)
    if not made or "offset" not in attention.launch.sizes:
        return None
    if "q" in made and made["q"].target.storage not in private:
        return None
    sizes, (batch, count, _, _) = attention.launch.sizes, attention.ports["q"].shape
    caches = [attention.ports[name].expr for name in made if name != "q"]
    sharing = {_shared_heads(cache) for cache in caches if isinstance(cache, Load)} or {1}
    shared = sharing.pop()
    if sharing or not isinstance(shared, int):
        return None
    when = all_of(
        attention.when,
        equal(batch, 1),
        equal(sizes["S"], 1),
        equal(sizes["L"], sizes["offset"] + 1),
        *(
            _is_row(rows, attention.ports[name], count, 0)
            if name == "q"
            else _is_row(rows, attention.ports[name], count // shared, sizes["offset"])
            for name, rows in made.items()
        ),
    )
    epsilons = {name: rows.epsilon for name, rows in made.items()}
    launch = with_heads(caps, attention.launch, epsilons, shared)
    if launch is None or when is False:
        return None
    ports = {name: port for name, port in attention.ports.items() if name != "q" or "q" not in made}
    for name, rows in made.items():
        ports |= rows.ports(name)
    fused = Dispatch.of(launch, when, ports, f"{heads.source}+{attention.source}")
    fits = fits_one_shader({*fused.reads, *fused.writes}, caps)
    return fused if fits and set(heads.reads).isdisjoint(fused.writes) else None


def _by_operand(heads: Dispatch, attention: Dispatch) -> dict[str, _Rows] | None:
    """Each job, by the attention's only operand that reads it. None if any job has no such."""
    made = {}
    for number in range(sum(port.target is not None for port in heads.ports.values())):
        x, store = heads.ports[f"x{number}"], heads.ports[f"y{number}"]
        epsilon = heads.launch.floats.get(f"epsilon{number}")
        values = heads.ports.get(f"values{number}")
        rows = _Rows(values, store, x, epsilon) if values else _Rows(x, store, None, None)
        readers = [
            name
            for name, port in attention.ports.items()
            if port.expr and rows.target.storage in expressions.storages(port.expr)
        ]
        if readers not in (["q"], ["k"], ["v"]) or readers[0] in made:
            return None
        made[readers[0]] = rows
    return made


def _shared_heads(cache: Load) -> Size:
    """How many neighbouring heads read one row."""
    runs = coalesced(cache.layout.dims[1])
    return runs[-1][0] if runs and runs[-1][1] == 0 else 1


def _is_row(rows: _Rows, operand: Port, count: Size, position: Size) -> Condition:
    """Whether the job stores exactly the `count` heads that the operand has at that position, in
    their order, and nothing that it has before."""
    load, target, size = operand.expr, rows.target, operand.shape[3]
    if not isinstance(load, Load) or any(x.gathers or x.reinterpreted for x in (load, target)):
        return False
    stored = coalesced(run for runs in target.layout.dims for run in runs)
    _, heads, positions, along = map(coalesced, load.layout.dims)
    distinct = heads[:-1] if heads and heads[-1][1] == 0 else heads
    is_in_vectors = isinstance(size, int) and size % 4 == 0 and rows.store.access.vector is not None
    is_contiguous = len(stored) == 1 and stored[0][1] == 1 and along == ((size, 1),)
    if not (is_in_vectors and is_contiguous) or len(distinct) > 1 or len(positions) > 1:
        return False
    found, head_stride = distinct[0] if distinct else (1, size)
    step = positions[0][1] if positions else 0
    return all_of(
        rows.raw is None or equal(rows.raw.shape[1], size),
        equal(product(rows.store.shape), count * size),
        equal(found, count),
        equal(head_stride, size),
        equal(load.layout.offset + position * step, target.layout.offset),
        any_of(equal(position, 0), step >= count * size),
    )
