"""A device is measured at its first use, and the cache of that can come to no harm."""

import copy
import dataclasses
import itertools
import math
import random

import pytest

from delegate.ops.ir.caps import Cost
from delegate.runtime import tunings
from delegate.runtime.calibration import Calibration, calibrate, count_cores
from delegate.runtime.capabilities import capabilities


@pytest.fixture
def fresh(device, tmp_path, monkeypatch):
    """Gives the device as a new process sees it, and lists each calibration."""
    monkeypatch.setattr(tunings, "cache_folder", lambda: tmp_path / "cache")

    def gpu(**adapter):
        found = copy.copy(device.gpu)
        found.adapter = dataclasses.replace(found.adapter, **adapter)
        return found

    gpu.calibrations = []
    monkeypatch.setattr(tunings, "calibrate", lambda g: gpu.calibrations.append(g) or calibrate(g))
    return gpu


@pytest.mark.parametrize("cores", [1, 3, 10, 24, 108, 132, 170])
def test_the_step_in_noisy_times_gives_the_cores(cores):
    noise = random.Random(cores)

    def seconds(groups):
        return 0.0015 * (0.15 + 0.85 * math.ceil(groups / cores)) * noise.uniform(1, 1.1)

    assert count_cores(seconds, 0.97 * cores / 0.0015) == (cores, True)


def test_a_gpu_that_fills_one_core_first_is_counted_by_its_throughput():
    def seconds(groups):
        return 0.001 * min(groups, 4)

    assert count_cores(seconds, 40 / 0.001) == (40, False)


def test_a_count_beside_another_process_is_in_doubt_even_if_both_ways_agree():
    waits = itertools.cycle([0.002, 0.004, 0.005])

    def seconds(groups):
        return 0.0015 * math.ceil(groups / 132) + next(waits)

    assert count_cores(seconds, 264 / 0.0035) == (264, False)


def test_the_first_use_measures_and_later_ones_read(fresh):
    first = tunings.of(fresh(kind="CPU"))
    assert first.cores >= 1 and 1e8 < first.peak_flops < 1e16
    assert tunings.of(fresh(kind="CPU")) == first and len(fresh.calibrations) == 1
    tunings.of(fresh(kind="CPU", driver="newer"))
    assert len(fresh.calibrations) == 2


def test_the_name_has_no_say(fresh):
    assert 1 <= tunings.of(fresh(name="H100", kind="DiscreteGPU")).cores <= 1024
    assert len(fresh.calibrations) == 1


def test_a_busy_gpu_is_counted_again_and_the_best_count_stays(fresh, monkeypatch):
    counts = iter([(60, 6e12), (130, 13e12), (90, 9e12)])
    monkeypatch.setattr(tunings, "calibrate", lambda gpu: Calibration(*next(counts), False))
    assert [tunings.of(fresh()).cores for _ in range(4)] == [60, 130, 130, 130]
    monkeypatch.setattr(tunings, "calibrate", lambda gpu: Calibration(132, 12e12, True))
    assert tunings.of(fresh()).cores == 130
    later = tunings.time.time() + 3601
    monkeypatch.setattr(tunings.time, "time", lambda: later)
    assert tunings.of(fresh()) == tunings.Tuning(132, 12e12)


TUNED = tunings.Tuning(7, 1e11, 0, {"matmul/rows-1": Cost(1, 2, 3, 4, 5)}, frozenset(["a/b"]))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b": 7", b": 0"), lambda b: b"\xff" + b],
)
def test_a_damaged_cache_is_measured_again(fresh, monkeypatch, damage):
    monkeypatch.setattr(tunings, "calibrate", lambda gpu: Calibration(5, 1e10, True))
    tunings.save(fresh(), TUNED)
    assert tunings.of(fresh()) == TUNED
    path = tunings.path_of(fresh())
    path.write_bytes(damage(path.read_bytes()))
    assert tunings.of(fresh()) == tunings.Tuning(5, 1e10)


def test_a_cache_that_cannot_be_written_is_harmless(fresh, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert tunings.of(fresh(kind="CPU")).cores >= 1


def test_a_user_with_no_home_folder_needs_no_cache(fresh, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(tunings, "cache_folder", homeless)
    assert tunings.of(fresh(kind="CPU")).cores >= 1


def test_fixed_choices_ignore_what_was_measured(device, monkeypatch):
    monkeypatch.setenv("DELEGATE_TUNING", "auto")
    caps = capabilities(device.gpu, False, TUNED)
    assert (caps.cores, caps.costs.kernels) == (7, TUNED.kernels)
    monkeypatch.setenv("DELEGATE_TUNING", "fixed")
    other = tunings.Tuning(99, 1e13, barred_routes=TUNED.barred_routes)
    assert capabilities(device.gpu, False, TUNED) == capabilities(device.gpu, False, other)
