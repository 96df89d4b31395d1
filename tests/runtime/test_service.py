"""Threads, interrupts, forks, and processes that lack torch or a GPU."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from harness import Dyn, exported, rand
from wgpu.backends.wgpu_native._helpers import generate_report

import delegate
from delegate.runtime.backends.c_api import MappedStaging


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


def test_large_arrays_are_copied_whole_by_several_callers():
    content = exported(lambda x: x + 1, rand(Dyn(1, 1 << 22)))

    def call(size):
        x = np.arange(size, dtype=np.float32)
        with delegate.load(content) as program:
            return all(np.array_equal(program(x + i), x + i + 1) for i in range(3))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(call, [(1 << 19) - 1, 1 << 19, 1_234_567, (1 << 22) - 3]))


@pytest.mark.parametrize("name", ["submit", "record", "view", "release", "request"])
def test_an_interrupt_leaves_the_program_usable(path, monkeypatch, device, name):
    owner = MappedStaging if hasattr(MappedStaging, name) else device.gpu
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


class Interrupt(BaseException):
    pass


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_signal_at_any_moment_leaves_the_program_usable(path, on_gpu):
    program, x = delegate.load(path), np.arange(300, dtype=np.float32)
    program(x)
    raised = []

    def interrupt(*_):
        raised.append(True)
        raise Interrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for step in range(300):
            raised.clear()
            with suppress(Interrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + step * 7e-6)
                while not raised:
                    np.asarray(delegate.run(program, [x], on_gpu=on_gpu)[0])
            (result,) = delegate.run(program, [x + step], on_gpu=on_gpu)
            np.testing.assert_array_equal(result, 2 * (x + step))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_signal_handler_that_uses_the_program_does_not_hang(path, monkeypatch, device):
    program, submit = delegate.load(path), device.gpu.submit

    def handled(*args):
        with pytest.raises(delegate.DelegateError, match="middle of its own call"):
            program.reset()
        program.close()
        return submit(*args)

    monkeypatch.setattr(device.gpu, "submit", handled)
    assert program([1.0]) == [2]
    with pytest.raises(delegate.DelegateError, match="closed"):
        program([1.0])


def test_changing_shapes_and_closing_leave_nothing_behind(path, device):
    def alive():
        gc.collect()
        device.gpu.finish()
        if device.gpu.library == "dawn":
            from wgpudawn.backends.dawn import extras

            usage = extras.get_memory_usage(device.gpu.native)
            return {kind: n for kind, n in usage.items() if "allocator" not in kind}  # live objects
        return {kind: counts["kept"] for kind, counts in generate_report()["hub"].items()}

    def cycle():
        with delegate.load(path) as program:
            for count in (1, 2, 3, 3):
                program(np.ones(count, np.float32))
                delegate.run(program, [np.ones(count, np.float32)], on_gpu=True)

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


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_saving_to_a_pipe_writes_into_it(path, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        saved = pool.submit(delegate.load(path).save, pipe)
        assert delegate.load(pipe)([1.0]) == [2] and pipe.is_fifo()
        saved.result()


def test_running_out_of_memory_is_a_device_error(device):
    with pytest.raises(delegate.DeviceError, match="could not allocate"):
        device.gpu.buffer(1 << 50)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_lost_device_of_the_caller_is_a_device_error(path, request_device, on_gpu):
    own = request_device()
    program = delegate.load(path, device=own)
    results = [delegate.run(program, [[1.0]], on_gpu=on_gpu)[0] for _ in range(6)]
    tensor = program.to_gpu([1.0])
    own.destroy()
    for use in (
        lambda: delegate.run(program, [[1.0]], on_gpu=on_gpu),
        lambda: program([1.0, 2.0]),
        lambda: program.warm_up([[1.0]]),
        lambda: delegate.load(path, device=own),
        tensor.numpy,
        *([results[-1].numpy, results[-1].wait] if on_gpu else []),
    ):
        with pytest.raises(delegate.DeviceError, match="lost"):
            use()
    assert delegate.load(program, device=0)([1.0]) == [2]
    program.close()
    assert delegate.run(path, [[1.0]]) == [2]


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_new_load_recovers_from_a_lack_of_memory_and_from_a_lost_device(path, tmp_path, device):
    large = tmp_path / "large.pte"
    large.write_bytes(exported(lambda x: x.softmax(0), rand(2**25)))
    code = """
import resource, sys, numpy as np, delegate
small, large = delegate.load(sys.argv[1], device=0), delegate.load(sys.argv[2], device=0)
assert small([1]) == 2
x, usual = np.zeros(2**25, np.float32), resource.getrlimit(resource.RLIMIT_AS)

def failure(use):
    try:
        use()
    except delegate.DeviceError as error:
        return str(error)

if "llvmpipe" in small._open().device.name:  # its memory is the process's
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20), usual[1]))
    assert "memory" in failure(lambda: large(x))
    assert small([2]) == 4
    resource.setrlimit(resource.RLIMIT_AS, usual)
small._open().device.gpu.native.destroy()
assert "lost" in failure(lambda: small([1]))
assert delegate.load(small)([2]) == 4
small.close()
assert delegate.load(sys.argv[1], device=0)([3]) == 6
"""
    done = python(code, path, large)
    assert done.returncode == 0, done.stderr


def test_a_thread_that_outlives_the_main_one_still_runs(tmp_path):
    path = tmp_path / "wide.pte"
    path.write_bytes(exported(lambda x: (x.sum(), x.cumsum(1)), rand(2**12, 2**8)))
    code = """
import sys, threading, numpy as np, delegate
program = delegate.load(sys.argv[1], device=0)

def serve():
    threading.main_thread().join()
    print(int(program(np.ones((2**12, 2**8), np.float32))[0]))

threading.Thread(target=serve).start()
"""
    done = python(code, path)
    assert (done.stdout, done.stderr) == ("1048576\n", "")


@pytest.mark.parametrize("host", ["raw", "public"])
def test_a_fresh_process_runs_silently_without_torch_and_refuses_a_fork(path, host):
    code = """
import os, sys
import delegate
assert not {"wgpu", "ml_dtypes"} & set(sys.modules)
program = delegate.load(sys.argv[1], device=0)
for count in (3, 3, 200):
    assert program([1.5] * count).tolist() == [3] * count
tensor = program.to_gpu([1, 2], "float32")
for _ in range(6):
    (tensor,) = delegate.run(program, [tensor], on_gpu=True)
assert tensor.numpy().tolist() == [64, 128]
assert "torch" not in sys.modules
if hasattr(os, "fork"):
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        refused = 0
        calls = lambda: program([1]), lambda: delegate.load(program)
        for use in (*calls, program.reset, program.close, tensor.numpy):
            try:
                use()
            except delegate.DeviceError as error:
                refused += "spawn" in str(error)
        sys.exit(refused != 5)
    assert os.wait()[1] == 0
for _ in range(3):  # the process ends with these in flight
    delegate.run(program, [tensor], on_gpu=True)
"""
    done = python(code, path, DELEGATE_HOST=host)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_without_an_adapter_the_error_says_what_to_install(path):
    # Metal and Direct3D cannot be hidden this way, so there the search itself is emptied.
    code = """
import sys, delegate
from delegate.runtime.backends import wgpu
if sys.platform != "linux":
    wgpu.adapters = list
delegate.load(sys.argv[1])
"""
    done = python(code, path, VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)
    for expected in ("DeviceError", "mesa-vulkan-drivers", "macOS", "Windows"):
        assert expected in done.stderr
