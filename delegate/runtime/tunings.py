"""What has been measured of each device, kept in the user's cache folder."""

from __future__ import annotations

import hashlib
import json
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from delegate.ops.ir.caps import Cost, CostTable
from delegate.ops.kernels.tuning.costs import REFERENCE_CORES, REFERENCE_FILE, reference
from delegate.runtime.backends.interface import Gpu
from delegate.runtime.cache import cache_folder, version
from delegate.runtime.calibration import calibrate
from delegate.schema.atomic import write_atomically

_NO_CACHE = OSError, RuntimeError  # the second if the user has no home folder
_RECOUNTS = 2  # later processes that count again, if the GPU seemed busy
_DOUBT_SECONDS = 3600  # after those, a count that is still in doubt lasts this long


@dataclass(frozen=True)
class Tuning:
    cores: int
    peak_flops: float
    recounts: int = 0  # how many more times the cores are to be counted
    # From `delegate tune`:
    kernels: Mapping[str, Cost] = field(default_factory=dict)
    barred_routes: frozenset[str] = frozenset()
    expires: float | None = None  # when a count that is in doubt is to be made again

    @cached_property
    def costs(self) -> CostTable:
        """Merging is bound by memory, whose bandwidth goes roughly with the cores."""
        merges = {
            route: cost._replace(
                floats_per_nanosecond=-(-cost.floats_per_nanosecond * self.cores // REFERENCE_CORES)
            )
            for route, cost in reference().merges.items()
        }
        return CostTable(self.kernels, merges)


_known: weakref.WeakKeyDictionary[Gpu, Tuning] = weakref.WeakKeyDictionary()


def of(gpu: Gpu) -> Tuning:
    """From the cache, or else from a quick calibration."""
    if gpu not in _known:
        tuning = _read(gpu)
        if tuning is None or tuning.recounts or (tuning.expires and tuning.expires < time.time()):
            tuning = calibrated(gpu, tuning)
            with suppress(*_NO_CACHE):  # it is measured again by the next process
                save(gpu, tuning)
        _known[gpu] = tuning
    return _known[gpu]


def calibrated(gpu: Gpu, earlier: Tuning | None = None) -> Tuning:
    cores, peak_flops, is_confirmed = calibrate(gpu)
    found = Tuning(cores, peak_flops)
    if is_confirmed:
        return found
    if earlier and not (earlier.recounts or earlier.expires):
        return earlier
    best = max(earlier or found, found, key=lambda tuning: tuning.peak_flops)
    recounts = max(earlier.recounts - 1, 0) if earlier else _RECOUNTS
    return replace(best, recounts=recounts, expires=time.time() + _DOUBT_SECONDS)


def save(gpu: Gpu, tuning: Tuning) -> None:
    """Programs that are loaded from now on use it."""
    _known[gpu] = tuning
    body = json.dumps(asdict(tuning), default=sorted)
    path = path_of(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, [f"{_digest(body)}\n{body}\n".encode()])


def path_of(gpu: Gpu) -> Path:
    """The reference costs are in the key, since they change whenever the kernels do."""
    adapter = gpu.adapter
    key = adapter.name, adapter.api, adapter.driver, gpu.library, sorted(gpu.features), version()
    digest = _digest(repr(key) + REFERENCE_FILE.read_text(encoding="utf-8"))
    return cache_folder() / "devices" / f"{digest[:24]}.txt"


def _read(gpu: Gpu) -> Tuning | None:
    """The first line is the digest of the second, so that damage cannot pass for a measurement."""
    with suppress(*_NO_CACHE, ValueError, TypeError, KeyError):
        digest, body = path_of(gpu).read_text(encoding="utf-8").splitlines()
        if digest == _digest(body):
            data = json.loads(body)
            data["kernels"] = {route: Cost(*numbers) for route, numbers in data["kernels"].items()}
            return Tuning(**data | {"barred_routes": frozenset(data["barred_routes"])})
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
