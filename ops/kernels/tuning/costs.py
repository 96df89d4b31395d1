"""Chooses a kernel's variant, and how many workgroups share its sums, by estimated time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from delegate.ops.ir.sizes import Condition, Size, ceil_div, clamp, equal, minimum, select

_Variant = TypeVar("_Variant")


class Cost(NamedTuple):
    """A variant's time on one core, in nanoseconds. The tuning benchmarks fit these."""

    resident: int  # how many workgroups a core runs at once: a wave
    wave: int
    wave_step: int  # for each step, the latency that a wave cannot hide
    group: int
    group_step: int

    def of(self, groups: Size, steps: Size) -> Size:
        waves = ceil_div(groups, self.resident)
        return waves * (self.wave + steps * self.wave_step) + groups * (
            self.group + steps * self.group_step
        )


def split_options(cores: int, waves: Iterable[int], count: Size, most: Size) -> list[Size]:
    """No split, and those that make of `count` workgroups so many for each core."""
    options: list[Size] = [1, *(clamp(wave * cores // count, 1, most) for wave in waves)]
    return list(dict.fromkeys(options))


def best_split(
    options: Sequence[Size], working: Callable[[Size], Size], merging: Callable[[Size], Size]
) -> tuple[Size, Size]:
    """The least time, and the option that takes it."""
    return _cheapest([(working(n) + select(n > 1, merging(n), 0), n) for n in options])


def fastest(timed: Mapping[_Variant, tuple[Size, Size]]) -> list[tuple[_Variant, Condition, Size]]:
    """From each variant's `best_split`: those that may run, with when, and with their splits."""
    _, best = _cheapest([(time, number) for number, (time, _) in enumerate(timed.values())])
    choices = ((variant, equal(best, i), timed[variant][1]) for i, variant in enumerate(timed))
    return [choice for choice in choices if choice[1] is not False]


def _cheapest(options: Sequence[tuple[Size, Size]]) -> tuple[Size, Size]:
    least, best = options[0]
    for time, option in options[1:]:
        least, best = minimum(time, least), select(time < least, option, best)
    return least, best
