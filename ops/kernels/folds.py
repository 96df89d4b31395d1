"""The shape of a reduction across a workgroup's threads, for `shaders/parts/fold.wgsl`."""

from dataclasses import dataclass, replace

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Launch


@dataclass(frozen=True)
class Fold:
    """Each `count` threads that lie `stride` apart combine their values. All are powers of two."""

    threads: int
    count: int
    stride: int
    subgroup: int
    most_read: int = 16  # entries of workgroup memory that one thread combines
    rolled: bool = False  # whether it does so in a loop, which FXC compiles sooner

    @property
    def shuffled(self) -> int:
        """How many of them are in one subgroup, and so combine by shuffles."""
        return max(1, min(self.count, self.subgroup // self.stride))

    @property
    def shared(self) -> int:
        """How many partial results then pass through workgroup memory."""
        return self.count // self.shuffled

    @property
    def last(self) -> int:
        """How many of those a thread combines at the end. The rest are first added to these."""
        return min(self.shared, self.most_read)


def with_folds(caps: Caps, launch: Launch, **folds: Fold) -> Launch:
    """The launch with these template variables, and with subgroups if a fold needs them."""
    launch = replace(launch, options={**launch.options, **folds})
    if all(fold.shuffled == 1 for fold in folds.values()):
        return launch
    enables = ("subgroups",) * (caps.enables_subgroups and "subgroups" not in launch.enables)
    return replace(launch, enables=launch.enables + enables, by_subgroups=True)
