"""Computes a plan's constants, such as packed weights, once and on the GPU."""

from collections.abc import Collection

from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Plan
from delegate.compiler.passes.liveness import batches, constants_to_make
from delegate.ops.ir.sizes import highest
from delegate.runtime.linker import Linker, error_for
from delegate.runtime.pacing import Pacer
from delegate.runtime.resize import check_limits
from delegate.runtime.shared import Shared
from delegate.runtime.workload import Submitter, Workload


def compute_constants(plan: Plan, shared: Shared, needed: Collection[Storage]) -> None:
    """Computes `needed`, and frees the weights that it was made from."""
    persistent, stamps = shared.persistent, shared.stamps
    dispatches, wanted = constants_to_make(plan, needed, persistent)
    if not dispatches:
        return
    device, gpu = persistent.device, persistent.device.gpu
    part = device.caps.binding_bytes
    last_use = {s: d for d in dispatches for s in d.reads + d.writes if s in wanted}
    # Sizes stay out of these shaders: each runs once, and a few then serve every weight.
    linker = Linker(device, persistent.__getitem__, lambda s: s.most_parts(part), False)
    try:
        linker.compile(dispatches)
        gpu.write(linker.parameters, linker.parameter_image(dispatches)(()).data)
        for batch in batches(dispatches):
            for dispatch in batch:
                check_limits(device, dispatch, highest(dispatch.launch.loops))
            submitter = Submitter(device, linker, stamps, Pacer(device.peak_flops, batch))
            workload = Workload(submitter, batch, [highest(d.launch.groups) for d in batch], [], ())
            stamps.check_landed(workload.submit([], [], stamps.landing, waits=True))
            for done in batch:
                for storage in done.reads:
                    if last_use.get(storage) is done and storage not in needed:
                        persistent.drop(storage)
        if linker.can_fail(dispatches) and (failure := linker.failure_in(gpu.read(linker.failure))):
            raise error_for(failure)
    except BaseException:
        for storage in wanted:  # half-made constants must not pass for finished ones
            persistent.drop(storage)
        raise
    finally:
        linker.close()
