"""Memory: planned once, shared by liveness, grown on demand, and larger than any one limit."""

import weakref

import numpy as np
import pytest
import torch
from harness import Dyn, assert_matches, check, exported, load, rand, reference
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import delegate
from delegate.compiler.codegen import shader
from delegate.export import export
from delegate.ops.ir.caps import Caps
from delegate.runtime import linker

SMALL_BINDING = 1 << 12


def deep(x):
    for _ in range(10):
        x = x.softmax(-1) * 3
    return x


def test_a_chain_shares_two_buffers_of_the_largest_shape():
    program = load(exported(deep, rand(Dyn(1, 64), 16)))
    program(np.ones((1, 16), np.float32))
    assert [block.nbytes for block in program._executor("forward").workspace.pool.slots] == [
        64 * 16 * 4
    ] * 2


def test_calls_create_nothing_on_the_gpu_as_shapes_change(device):
    program = load(exported(deep, rand(Dyn(1, 64), 16)))
    program(np.ones((2, 16), np.float32))
    created = device.gpu.objects_created
    for rows in (2, 64, 1, 33, 33, 64):
        x = torch.randn(rows, 16)
        assert_matches([program(x)], reference(deep, [x]))
    assert device.gpu.objects_created == created


def test_a_dim_with_no_maximum_grows_in_steps(device):
    model = nn.Sequential(nn.LayerNorm(6), nn.Softmax(-1)).eval()
    program = export(model, (torch.randn(2, 6),), dynamic_shapes=({0: Dim.AUTO},))
    for rows in (2, 1000, 1, 1001):
        x = torch.randn(rows, 6)
        assert_matches([program(x)], reference(model, [x]))
    created = device.gpu.objects_created
    program(torch.randn(1200, 6))
    assert device.gpu.objects_created == created


def test_a_maximum_too_large_to_allocate_still_runs_small_inputs():
    model = nn.Softmax(-1).eval()
    program = export(model, (torch.randn(2, 2**12),), dynamic_shapes=({0: Dim("n", max=2**30)},))
    x = torch.randn(3, 2**12)
    assert_matches([program(x)], reference(model, [x]))


def test_symbolic_integers():
    def sizes(x):
        n = x.shape[0]
        numbers = (
            n + 2,
            9 - n,
            n * n,
            (n - 4) // 3,
            (n - 5) % 4,
            torch.sym_min(n, 3),
            torch.sym_max(n, 4),
        )
        return [x + number for number in numbers], torch.arange(n // 2 + 2), n * 3

    check(sizes, rand(Dyn(1, 9)), unfused=False)


def test_tensors_that_span_several_bindings():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(90, 20))

        def forward(self, ids):
            logits = F.linear(F.embedding(ids, self.table), self.table)
            return logits.softmax(-1), logits.t() > 0

    model = Tied().eval()
    content = exported(model, rand(Dyn(1, 22), dtype=torch.int64, low=0))
    program = load(content, binding_bytes=SMALL_BINDING)
    for count in (3, 22, 12):
        ids = torch.arange(count) * 37 % 90
        assert_matches(delegate.run(program, [ids]), reference(model, [ids]))


def test_too_many_bindings_are_refused():
    program = load(
        exported(torch.neg, rand(2**16)), binding_bytes=SMALL_BINDING, storage_bindings=8
    )
    with pytest.raises(delegate.UnsupportedError, match=r"aten.neg.*bindings"):
        program(np.ones(2**16, np.float32))


def test_a_weight_past_the_portable_binding_limit():
    rows = Caps.binding_bytes // 1024 + 100
    model = nn.Embedding(rows, 256).eval()
    program = export(model, (torch.tensor([0, 1, 2]),))
    ids = torch.tensor([rows - 1, 3, rows - 101])
    np.testing.assert_array_equal(program(ids), model(ids).detach())


def test_grids_fold_past_65535_workgroups():
    x = np.random.default_rng(0).integers(0, 9, 65537 * 1024 + 5, np.uint8)
    program = load(exported(lambda x: x + 1, torch.from_numpy(x)))
    assert np.array_equal(program(x), x + 1)


def test_every_kernel_guards_the_surplus_of_a_folded_grid(monkeypatch):
    for module in (linker, shader):
        monkeypatch.setattr(module, "MOST_GROUPS_PER_AXIS", 4)

    def kernels(x):
        attended = F.scaled_dot_product_attention(x, x, x)
        return x @ x.transpose(1, 2), x.softmax(-1), x.sum(-1), x.cumsum(-1), attended

    check(kernels, rand(Dyn(1, 67), 9, 12), unfused=False)


def test_a_loop_that_the_driver_would_cut_short_is_refused():
    program = load(exported(lambda x: x.softmax(-1), rand(100, Dyn(1, 50_000))), loop_budget=100)
    with pytest.raises(delegate.UnsupportedError, match=r"softmax.*loops"):
        program(np.ones((100, 50_000), np.float32))


def test_methods_share_packed_weights_and_close_frees_them():
    layer = nn.Linear(64, 64, bias=False).eval()
    modules, x = (
        {"plain": layer, "after_tanh": nn.Sequential(nn.Tanh(), layer).eval()},
        torch.randn(2, 64),
    )
    program = export({name: torch.export.export(module, (x,)) for name, module in modules.items()})
    for name, module in modules.items():
        assert_matches(delegate.run(program, [x], name), reference(module, [x]))
    persistent = program._open().persistent
    assert persistent.nbytes == 64 * 64 * 4
    program.close()
    assert persistent.nbytes == 0


def test_a_cache_is_updated_in_place():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(64, 8))

        def forward(self, row, position):
            self.rows.index_copy_(0, position, row)
            return self.rows.sum(0)

    model = Cache().eval()
    program = export(model, (torch.ones(1, 8), torch.tensor([0])))
    for position in (3, 63, 3):
        inputs = torch.randn(1, 8), torch.tensor([position])
        assert_matches([program(*inputs)], [model(*inputs)])
    assert program._executor("forward").workspace.pool.nbytes < 64 * 8 * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_lookup_of_constants_is_not_stored_larger_than_its_table(dtype):
    table, ids = torch.randn(2, 64, dtype=dtype), torch.arange(500) % 2
    program = load(exported(lambda x: x + F.embedding(ids, table.float()), rand(500, 64)))
    x = torch.randn(500, 64)
    assert_matches([program(x)], [x + table[ids]])
    assert program._open().persistent.nbytes < x.nbytes // 10


def test_a_broadcast_past_32_bits_is_refused():
    def total(x):
        return x.expand(x.shape[0], -1).sum()

    with pytest.raises(delegate.UnsupportedError, match="4900000000 elements"):
        exported(total, rand(70_000))
    program = load(exported(total, rand(Dyn(2, 70_000))))
    assert program(np.ones(3, np.float32)) == 9
    with pytest.raises(delegate.InputError, match="4900000000 elements"):
        program(np.ones(70_000, np.float32))


@pytest.fixture
def small_memory(device, monkeypatch):
    """The real device refuses a buffer that would take those alive past 3 MB."""
    alive, allocate = weakref.WeakKeyDictionary(), device.gpu._allocate

    def limited(nbytes, usage):
        if sum(alive.values()) + nbytes > 3e6:
            raise delegate.DeviceError(f"could not allocate {nbytes:,} bytes of GPU memory")
        buffer = allocate(nbytes, usage)
        alive[buffer.native] = nbytes
        return buffer

    monkeypatch.setattr(device.gpu, "_allocate", limited)


@pytest.mark.parametrize("most_rows", [1200, 100_000], ids=["weights fail", "activations fail"])
def test_with_little_memory_buffers_grow_on_demand(small_memory, most_rows):
    model = nn.Sequential(nn.Linear(256, 256), nn.Softmax(-1), nn.Linear(256, 256)).eval()
    rows = {0: Dim("rows", max=most_rows)}
    program = export(model, (torch.randn(2, 256),), dynamic_shapes=(rows,))
    for count in (2, 100):
        x = torch.randn(count, 256)
        assert_matches([program(x)], reference(model, [x]))


def test_memory_allocated_ahead_makes_way_for_a_call_s_staging(small_memory):
    program = load(exported(torch.neg, rand(Dyn(1, 1300), 256)))  # 2.7 MB, if all ahead
    assert (program(np.ones((300, 256), np.float32)) == -1).all()


def test_a_model_that_does_not_fit_says_what_it_needs(small_memory):
    program = export(nn.Embedding(4000, 256).eval(), (torch.tensor([0, 1]),))
    with pytest.raises(delegate.DeviceError, match=r"needs 4.1 MB, of which 4.1 are weights"):
        program(np.array([0, 1]))
    program = load(exported(deep, rand(Dyn(1, 10_000), 256)))
    with pytest.raises(delegate.DeviceError, match=r"needs 20.5 MB"):
        program(np.ones((10_000, 256), np.float32))
    assert_matches([program(torch.ones(2, 256))], reference(deep, [torch.ones(2, 256)]))
