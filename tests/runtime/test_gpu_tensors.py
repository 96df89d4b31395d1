"""Tensors that stay on the GPU, the caller's own device and buffers, and warming up."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import Dyn, assert_matches, exported, load, rand
from torch import nn

import delegate
from delegate import DeviceError, GpuTensor, InputError
from delegate.export import export
from delegate.runtime.adapters import adapters
from delegate.runtime.backends.c_api import MappedStaging

TABLE = torch.arange(24.0).view(6, 4)
COPIES = "COPY_SRC|COPY_DST"


class Walk(nn.Module):
    """Adds up the rows that it is given, and names the next."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, index):
        self.total.add_(nn.functional.embedding(index, TABLE)[0])
        return index + 1, self.total + 0


@pytest.fixture(scope="module")
def files():
    ids = rand(Dyn(1, 500), dtype=torch.int64, low=0, high=6)
    return {
        "lookup": exported(lambda ids: nn.functional.embedding(ids, TABLE), ids),
        "double": exported(lambda x: x * 2, rand(Dyn(1, 500), 4)),
        "walk": exported(Walk(), torch.tensor([0])),
    }


@pytest.fixture
def lookup(files):
    return delegate.load(files["lookup"])


@pytest.fixture
def double(files):
    return delegate.load(files["double"])


@pytest.fixture
def walk(files):
    return delegate.load(files["walk"])


@pytest.fixture(scope="module")
def own(request_device):
    limits = {"max-buffer-size": 1 << 20, "max-storage-buffer-binding-size": 1 << 20}
    return request_device(required_limits=limits)


def kept(program, *inputs):
    return delegate.run(program, inputs, on_gpu=True)[0]


def ones(rows):
    return np.ones((rows, 4), np.float32)


@pytest.mark.parametrize("rows", [3, 500])  # with a copy in the future, and without
def test_two_chained_programs_make_no_read_back(lookup, double, monkeypatch, rows):
    ids, views, view = np.arange(rows) % 6, [], MappedStaging.view
    monkeypatch.setattr(MappedStaging, "view", lambda s, *a: views.append(s._upload) or view(s, *a))
    lookup.warm_up(), double.warm_up()
    result = kept(double, kept(lookup, ids))
    assert views and all(views), "something was mapped for reading"
    assert (result.shape, result.dtype) == ((rows, 4), np.float32)
    np.testing.assert_array_equal(result, TABLE[ids] * 2, strict=True)
    np.testing.assert_array_equal(double(result), TABLE[ids] * 4)


def test_the_caller_owns_tensors_past_later_calls_and_close(double):
    with double:
        results = [kept(double, ones(1 + n % 2) * n) for n in range(12)]
    for n, result in enumerate(results):
        result.numpy().fill(-1)
        np.testing.assert_array_equal(result.numpy(), ones(1 + n % 2) * 2 * n)


def test_a_steady_loop_creates_nothing_and_reads_without_a_submit(double, device, monkeypatch):
    def loop(x):
        for _ in range(8):
            earlier, x = x, kept(double, x)
        return earlier

    loop(ones(2))
    created = device.gpu.objects_created
    earlier = loop(ones(2))
    monkeypatch.setattr(device.gpu, "submit", None)  # which would queue behind the last call
    np.testing.assert_array_equal(earlier, ones(2) * 2**7)
    assert device.gpu.objects_created == created


def test_every_kind_of_output():
    def outputs(x, mask):
        return x, x.t(), mask[1:], x.sum(), x[:0], x.bfloat16(), x.shape[0] * 2, x[mask], TABLE

    inputs = torch.randn(6, 3), torch.arange(6) % 2 == 0
    rows = Dyn(3, 9)
    program = load(exported(outputs, rand(rows, 3), rand(rows, dtype=torch.bool)))
    on_device = [program.to_gpu(x) for x in inputs]
    for on_gpu in (True, False, [True, False] * 4 + [True]):
        results = delegate.run(program, on_device, on_gpu=on_gpu)
        assert [type(r) is GpuTensor for r in results[:2]] == [bool(on_gpu), on_gpu is True]
        arrays = [r.numpy() if type(r) is GpuTensor else r for r in results]
        assert_matches(arrays, outputs(*inputs))


def test_tensors_that_span_several_bindings(files):
    program, x = load(files["double"], binding_bytes=1 << 12), np.random.rand(499, 4)
    np.testing.assert_array_equal(kept(program, program.to_gpu(x, "float32")), np.float32(x) * 2)


def test_a_failure_travels_with_the_tensors(lookup, double):
    bad = kept(lookup, [0, 7])
    worse, good = kept(double, bad), kept(lookup, [1])
    np.testing.assert_array_equal(good, TABLE[[1]])
    for use in (lambda: double(bad), worse.numpy, bad.wait, lambda: kept(double, worse)):
        with pytest.raises(InputError, match=r"^input '\w+'.* 7"):
            use()
    np.testing.assert_array_equal(lookup([2]), TABLE[[2]])


@pytest.mark.parametrize(
    "later",
    [lambda p: p([1]), lambda p: [kept(p, [1]) for _ in range(4)], delegate.Program.close],
    ids=["call", "queued calls", "close"],
)
def test_a_failure_that_nobody_reads_is_raised_later(lookup, later):
    kept(lookup, [7])
    with pytest.raises(InputError, match=r"an earlier call.* 7"):
        later(lookup)
    later(lookup)


def test_a_failure_stays_with_its_own_thread(lookup):
    bad = kept(lookup, [7])
    with ThreadPoolExecutor(4) as pool:
        ids = [[n % 6] for n in range(200)]
        results = list(pool.map(lambda i: kept(lookup, i).numpy(), ids))
        np.testing.assert_array_equal(results, TABLE.numpy()[ids])
        np.testing.assert_array_equal(pool.submit(lookup, [1]).result(), TABLE[[1]])
    with pytest.raises(InputError, match="7"):
        bad.numpy()


def test_failures_of_threads_that_ended_reach_no_later_thread_and_do_not_pile_up(lookup):
    for _ in range(80):
        with ThreadPoolExecutor(1) as pool:  # a new thread often gets the last one's number
            np.testing.assert_array_equal(pool.submit(lookup, [1]).result(), TABLE[[1]])
            pool.submit(kept, lookup, [7]).result()
    assert len(lookup._shared.in_flight.unchecked) < 70
    with pytest.raises(InputError, match=r"an earlier call.* 7"):
        lookup.close()


def test_a_state_that_another_programs_failure_fed_asks_for_its_reset(walk):
    choose = delegate.load(exported(lambda i: torch.arange(6).flip(0)[i], torch.tensor([0])))
    index = kept(choose, [7])
    kept(walk, index)
    with pytest.raises(InputError, match="7"):
        index.wait()
    with pytest.raises(InputError, match=r"7.*reset\(\)"):
        walk([1])
    walk.reset()
    np.testing.assert_array_equal(walk([1])[1], TABLE[1])


def test_queued_calls_feed_each_other_and_the_state(walk):
    index, totals = [3], []
    for _ in range(4):  # the last is past the table
        index, total = delegate.run(walk, [index], on_gpu=True)
        totals.append(total)
    np.testing.assert_array_equal(totals[:3], TABLE[3:].cumsum(0))
    with pytest.raises(InputError, match=r"6.*reset\(\)"):
        delegate.run(walk, [[0]], on_gpu=True)[1].numpy()
    delegate.run(walk, [[9]], on_gpu=True)
    walk.reset()
    np.testing.assert_array_equal(walk([1])[1], TABLE[1])


def test_the_callers_device_and_buffers(files, own):
    x, buffer = np.random.rand(5, 4).astype(np.float32), own.create_buffer(size=256, usage=COPIES)
    own.queue.write_buffer(buffer, 4, x)
    source, target = (GpuTensor(buffer, (5, 4), "float32", offset) for offset in (4, 128))
    with delegate.load(files["double"], device=own) as program:
        assert not program._open().device.caps.f16
        assert delegate.run(program, [source], on_gpu=[target]) == [target]
        assert bytes(own.queue.read_buffer(buffer, 128)) == (x * 2).tobytes() + bytes(48)
        made = kept(program, target)
        assert bytes(own.queue.read_buffer(made.buffer)) == (x * 4).tobytes()
        own.queue.write_buffer(made.buffer, 0, x)
        np.testing.assert_array_equal(made, x)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(program))(x), x * 2)


def test_more_than_the_devices_largest_buffer(own):
    x = np.random.default_rng(0).random(own.limits["max-buffer-size"] // 4 + 9, np.float32)
    program = delegate.load(exported(lambda x: (x * 2, x[-3:] + 1), rand(len(x))), device=own)
    np.testing.assert_array_equal(program(x)[0], x * 2)
    (tail,) = delegate.run(program, [x], outputs=[1], on_gpu=True)
    np.testing.assert_array_equal(tail, x[-3:] + 1)
    with pytest.raises(delegate.UnsupportedError, match="a buffer of this device holds"):
        kept(program, x)


def test_unfit_devices_are_refused(files, own):
    adapter = adapters()[0].native  # wgpu's: Dawn gives every device WebGPU's limits at least
    small = adapter.request_device_sync(required_limits={"max-compute-workgroup-size-x": 64})
    for unfit, message in ((small, "workgroup-size-x is 64"), (own.adapter, "not GPUAdapter")):
        with pytest.raises(DeviceError, match=message):
            delegate.load(files["double"], device=unfit)


def test_unfit_buffers_and_tensors_are_refused(files, own, double):
    def tensor(usage=COPIES, shape=(2, 4), dtype=np.float32, offset=0, **options):
        return GpuTensor(own.create_buffer(size=64, usage=usage, **options), shape, dtype, offset)

    program, destroyed = delegate.load(files["double"], device=own), tensor()
    destroyed.buffer.destroy()
    for use, message in [
        (lambda: GpuTensor(ones(1), (4,), "float32"), "must be a wgpu.GPUBuffer"),
        (lambda: tensor(shape=(5, 4)), "needs a buffer of 80 bytes"),
        (lambda: tensor(shape=(1.5,)), "must be integers"),
        (lambda: tensor(offset=2), "multiple of 4"),
        (lambda: tensor(dtype=">f4"), "cannot have the dtype"),
        (lambda: program(tensor(dtype=torch.int32)), "must hold float32"),
        (lambda: program(tensor(shape=(2, 3))), "must be 4, but it is 3"),
        (lambda: program(tensor("STORAGE")), "lacks the usage COPY_SRC"),
        (lambda: program(tensor(mapped_at_creation=True)), "is mapped"),
        (lambda: program(destroyed), "was destroyed"),
        (destroyed.numpy, "was destroyed"),
        (lambda: double(tensor()), "another device"),
        (lambda: delegate.run(program, [ones(2)], on_gpu=[destroyed]), "was destroyed"),
        (lambda: delegate.run(program, [ones(2)], on_gpu=[tensor("COPY_SRC")]), "COPY_DST"),
        (lambda: delegate.run(program, [ones(3)], on_gpu=[tensor()]), r"is float32\[3, 4\]"),
        (lambda: delegate.run(program, [ones(2)], on_gpu=tensor()), "for each of the 1 outputs"),
    ]:
        with pytest.raises(InputError, match=message):
            use()
    np.testing.assert_array_equal(program(tensor()), ones(2) * 0)


def test_warming_up_changes_neither_state_nor_random_numbers(walk, device):
    walk([1])
    walk.warm_up([[2]])
    with pytest.raises(InputError):
        walk.warm_up([[6]])
    np.testing.assert_array_equal(walk([0])[1], TABLE[0] + TABLE[1])
    noise = delegate.load(exported(torch.rand_like, rand(3)))
    noise.seed(1)
    noise.warm_up([np.ones(3)])
    created, first = device.gpu.objects_created, noise(np.ones(3))
    assert device.gpu.objects_created == created
    noise.seed(1)
    np.testing.assert_array_equal(noise(np.ones(3)), first)


def test_warming_up_without_inputs_compiles_for_every_shape(device, monkeypatch):
    model = nn.Sequential(nn.Linear(40, 24), nn.Softmax(-1)).eval()
    rows = torch.export.Dim("rows", min=1, max=300)
    program = export(model, (torch.ones(2, 40),), dynamic_shapes=({0: rows},))
    program.warm_up()
    monkeypatch.setattr(device.gpu, "pipelines", None)
    for x in (torch.randn(1, 40), torch.randn(300, 40)):
        assert_matches([program(x)], [model(x)])


@pytest.mark.parametrize("size", [4, 4096])  # only the small result is read back with its call
def test_only_a_call_behind_one_that_nobody_awaited_is_recorded_as_queued(
    device, monkeypatch, size
):
    x, queued, record = np.ones(size, np.float32), [], device.gpu.record

    def noting(before, commands, after, is_queued=False):
        queued.extend([is_queued] * bool(commands))
        return record(before, commands, after, is_queued)

    with delegate.load(exported(torch.neg, torch.ones(size))) as program:
        monkeypatch.setattr(device.gpu, "record", noting)
        delegate.run(program, [x], on_gpu=True)
        np.testing.assert_array_equal(delegate.run(program, [x], on_gpu=True)[0].numpy(), -x)
        delegate.run(program, [x], on_gpu=True)
    assert queued == [False, True, False]
