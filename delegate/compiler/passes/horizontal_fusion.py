"""Horizontal fusion: independent pointwise jobs share one launch."""

from collections.abc import Iterator, Sequence

from delegate.compiler.ir.schedule import Job, Step
from delegate.compiler.passes.scheduler import fits_one_shader
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Kernel

_MOST_SIBLINGS = 4


def siblings_together(
    steps: Sequence[Step], caps: Caps, unrelated_too: bool
) -> Iterator[Step | list[Job]]:
    """The steps, with each run of copies that can share a launch as a list.

    Related copies read one temporary, as the rotary embeddings and cache writes read Q, K and V.
    Updates in place are related too.
    """
    siblings: list[Job] = []
    for step in steps:
        copy = step if isinstance(step, Job) and _is_pointwise(step) else None
        if siblings and not (copy and _joins(siblings, copy, caps, unrelated_too)):
            yield siblings
            siblings = []
        if copy:
            siblings.append(copy)
        else:
            yield step
    if siblings:
        yield siblings


def _is_pointwise(job: Job) -> bool:
    kernel = job.node and job.node.primitive
    return kernel is None or (isinstance(kernel, Kernel) and kernel.joins_pointwise)


def _joins(siblings: list[Job], job: Job, caps: Caps, unrelated_too: bool) -> bool:
    earlier = {storage for sibling in siblings for storage in sibling.reads}
    reads, writes = earlier.union(job.reads), [each.written for each in (*siblings, job)]
    related = unrelated_too or any(s.role == "temporary" for s in earlier.intersection(job.reads))
    related |= job.is_in_place and siblings[-1].is_in_place
    independent = job.written not in earlier and {*job.reads, job.written}.isdisjoint(writes[:-1])
    fits = fits_one_shader(reads.union(writes), caps) and len(writes) <= _MOST_SIBLINGS
    return caps.fuse and related and independent and fits
