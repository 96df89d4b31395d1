"""Threads, interrupts, forks, and processes that lack torch or a GPU."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import Dyn, exported, rand
from wgpu.backends.wgpu_native._helpers import generate_report

import delegate
from delegate.runtime import gpu


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("service") / "double.pte"
    path.write_bytes(exported(lambda x: x * 2, rand(Dyn(1, 300))))
    return path


def python(code, *args, **environment):
    command = [sys.executable, "-c", code, *map(str, args)]
    root, env = Path(__file__).parents[2], {**os.environ, **environment}
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=120)


def test_many_threads_on_several_programs(path):
    programs = [delegate.load(path) for _ in range(2)]

    def call(number):
        x = np.full(1 + number % 300, number, np.float32)
        return np.array_equal(programs[number % 2](x), x * 2)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(400)))


@pytest.mark.parametrize(
    "owner, name",
    [
        (gpu.Gpu, "submit"),
        (gpu.Gpu, "record"),
        *((gpu.Staging, name) for name in ("view", "release", "request")),
    ],
)
def test_an_interrupt_leaves_the_program_usable(path, monkeypatch, owner, name):
    program, x = delegate.load(path), np.arange(5, dtype=np.float32)
    program(x)
    original = getattr(owner, name)

    def interrupted(*args):
        original(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        program(x)
    np.testing.assert_array_equal(program(-x), -2 * x)


def test_changing_shapes_and_closing_leave_nothing_behind(path, device):
    def alive():
        gc.collect()
        device.gpu.finish()
        return {kind: counts["kept"] for kind, counts in generate_report()["hub"].items()}

    def cycle():
        with delegate.load(path) as program:
            for count in (1, 2, 3, 3):
                program(np.ones(count, np.float32))

    cycle()
    before = alive()
    cycle()
    assert alive() == before
    assert device.gpu.can_discard, "calls are no longer recorded ahead"


def test_saving_over_a_loaded_file_harms_neither(path, tmp_path):
    target, x = tmp_path / "model.pte", np.ones(3, np.float32)
    weights = np.arange(3, dtype=np.float32)
    target.write_bytes(exported(lambda x: x + x.new_tensor(weights.tolist()), rand(3)))
    old = delegate.load(target)
    delegate.load(path).save(target)
    np.testing.assert_array_equal(old(x), x + weights)
    np.testing.assert_array_equal(delegate.load(target)(x), x * 2)


def test_running_out_of_memory_is_a_device_error(device):
    with pytest.raises(delegate.DeviceError, match="could not allocate"):
        device.gpu.buffer(1 << 50)


@pytest.mark.parametrize("host", ["raw", "public"])
def test_a_fresh_process_runs_silently_without_torch_and_refuses_a_fork(path, host):
    code = """
import os, sys
import delegate
assert not {"wgpu", "ml_dtypes"} & set(sys.modules)
program = delegate.load(sys.argv[1], device=0)
for count in (3, 3, 200):
    assert program([1.5] * count).tolist() == [3] * count
assert "torch" not in sys.modules
if hasattr(os, "fork"):
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        try:
            program([1])
        except delegate.DeviceError as error:
            os._exit("spawn" not in str(error))
        os._exit(1)
    assert os.wait()[1] == 0
"""
    done = python(code, path, DELEGATE_HOST=host)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_without_an_adapter_the_error_says_what_to_install(path):
    # Metal and Direct3D cannot be hidden this way, so there the search itself is emptied.
    code = """
import sys, delegate
from delegate.runtime import gpu
if sys.platform != "linux":
    gpu.adapters = list
delegate.load(sys.argv[1])
"""
    done = python(code, path, VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)
    for expected in ("DeviceError", "mesa-vulkan-drivers", "macOS", "Windows"):
        assert expected in done.stderr
