"""Fuses an RMS norm that is stored, with its epilogue, into the matvec that follows.

Gemma 3 normalizes each block's result and adds it to the residual, which later steps read too.
A mixture's experts read the same norm as its router.
Only the route for a few tokens can do that work, so this joins dispatches and not jobs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Load, Produced
from delegate.compiler.ir.plan import Dispatch, Port
from delegate.compiler.passes.scheduler import fits_one_shader
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.sizes import all_of, negate
from delegate.ops.kernels.matmul.after_norm import after_norm, input_name


def norms_in_products(dispatches: Sequence[Dispatch], caps: Caps) -> Iterator[Dispatch]:
    """The dispatches. A fused norm keeps its own for the sizes at which another route runs."""
    pending = list(reversed(dispatches))
    while pending:
        dispatch = pending.pop()
        if caps.fuse and pending and (fused := _fused(dispatch, pending[-1], caps)):
            pending[-1] = fused
            dispatch = replace(dispatch, when=all_of(dispatch.when, negate(fused.when)))
        if dispatch.when is not False:
            yield dispatch


def _fused(norm: Dispatch, product: Dispatch, caps: Caps) -> Dispatch | None:
    launch = after_norm(product.launch, norm.launch)
    if launch is None or norm.loop or product.loop:
        return None
    accesses, name = {**launch.reads, **launch.writes}, input_name(product.launch)
    raw, normed, x = norm.ports["x"], norm.ports["y"], product.ports[name]
    others = {k: replace(p, access=accesses[k]) for k, p in product.ports.items() if k != name}
    assert normed.target is not None
    if not _reads_exactly(x, normed.target) or norm.writes[0].is_updated:
        return None
    epilogue = normed.expr or Produced(normed.target.dtype)
    # A gather would need the norm's result in the first half of a staged load.
    if any(isinstance(each, Load) and each.gathers for each in expressions.walk(epilogue)):
        return None
    ports = others | {
        "raw": Port(launch.reads["raw"], raw.expr),
        "x": Port(launch.reads["x"], epilogue),
        "kept": Port(launch.writes["kept"], None, normed.target),
    }
    fused = Dispatch.of(launch, product.when, ports, f"{norm.source}+{product.source}")
    fits = fits_one_shader(fused.reads + fused.writes, caps)
    return fused if fits and set(fused.reads).isdisjoint(fused.writes) else None


def _reads_exactly(port: Port, stored: Load) -> bool:
    load = port.expr
    if not isinstance(load, Load) or load.gathers or stored.gathers or load.reinterpreted:
        return False
    layout = load.layout._replace(dims=load.layout.dims[-2:])  # without a batch of 1
    return (load.storage, layout, load.dtype) == (stored.storage, stored.layout, stored.dtype)
