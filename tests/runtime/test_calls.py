"""The public interface: what can be loaded, what can be passed, and what comes back."""

import io
import json
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from harness import Dyn, exported, rand
from torch import nn

import delegate
from delegate import DelegateError, DeviceError, FormatError, InputError
from delegate.export import export

TABLE = torch.arange(12.0).view(6, 2)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", TABLE)
        self.register_buffer("calls", torch.ones(()))

    def forward(self, ids, scale):
        self.calls.add_(1)
        return {"rows": nn.functional.embedding(ids, self.table) * scale, "calls": self.calls + 0}


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    n, path = torch.export.Dim("n", min=1, max=4), tmp_path_factory.mktemp("calls") / "m.pte"
    examples = torch.tensor([1, 2]), torch.ones(2, 1)
    export(Lookup().eval(), examples, dynamic_shapes=({0: n}, {0: n})).save(path)
    return path.read_bytes()


@pytest.fixture
def program(content):
    with delegate.load(content) as loaded:
        yield loaded


IDS, SCALE = np.array([5, 0, 3]), np.array([[1], [2], [3]], np.float32)
ROWS = TABLE.numpy()[IDS] * SCALE


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def test_sources(content, tmp_path):
    path = tmp_path / "model.pte"
    path.write_bytes(content)
    unpickled = pickle.loads(pickle.dumps(delegate.load(content)))
    for source in (path, str(path), content, bytearray(content), io.BytesIO(content), unpickled):
        np.testing.assert_array_equal(delegate.run(source, [IDS, SCALE])[0], ROWS)


@pytest.mark.parametrize(
    "source", [None, io.StringIO("x"), ".", b""], ids=["none", "text", "folder", "empty"]
)
def test_what_is_no_program(source):
    with pytest.raises(FormatError):
        delegate.load(source)


def test_a_file_object_in_the_wrong_state(content, program):
    file = io.BytesIO()
    file.write(content)
    with pytest.raises(FormatError, match=r"seek\(0\)"):
        delegate.load(file)
    with pytest.raises(InputError, match="needs a path, not BytesIO"):
        program.save(file)
    file.close()
    with pytest.raises(FormatError, match="not open for reading"):
        delegate.load(file)


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        np.ndarray.tolist,
        read_only,
        np.asfortranarray,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int32),
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: x.astype(object),
        lambda x: list(torch.tensor(x).float().requires_grad_()),
        lambda x: np.repeat(x, 2, 0)[::2],
        lambda x: torch.tensor(x).bfloat16().requires_grad_(),
    ],
)
def test_inputs_as_people_pass_them(program, convert):
    np.testing.assert_array_equal(program(convert(IDS), convert(SCALE))["rows"], ROWS, strict=True)


def test_inputs_by_name(program):
    np.testing.assert_array_equal(program(IDS, scale=SCALE)["rows"], ROWS)
    np.testing.assert_array_equal(delegate.run(program, {"scale": SCALE, "ids": IDS})[0], ROWS)


def test_positions_and_names_are_the_modules_whatever_the_export_used():
    class Digits(nn.Module):
        def forward(self, pair, first, second, **rest):
            return pair[0] * 10000 + pair[1] * 1000 + first * 100 + second * 10 + rest["last"]

    x = torch.ones(())
    program = export(Digits().eval(), ([x, x],), {"last": x, "second": x, "first": x})
    assert program([1, 2], 3, 4, last=5) == program(last=5, second=4, first=3, pair=[1, 2]) == 12345
    assert delegate.run(program, [1, 2, 5, 4, 3]) == [12345]


@pytest.mark.parametrize(
    "inputs, message",
    [
        ([IDS], "expected 2 inputs"),
        (IDS, "must be a list or a dict"),
        ({"ids": IDS}, "expected the inputs"),
        ([None, SCALE], "'ids'.*None"),
        ([["a"], SCALE], "'ids' must be an array"),
        ([[1, [2]], SCALE], "'ids' must be an array"),
        ([[1.5, 0, 0], SCALE], "'ids' holds 1.5"),
        ([np.array([2**63, 0, 0], np.uint64), SCALE], "'ids' holds 9223372036854775808"),
        ([IDS, SCALE.astype(float) * 1e300], "'scale' holds 1e"),
        ([torch.full((3,), -torch.inf).half(), SCALE], "'ids' holds -inf"),
        ([[2**53 + 1, 0, 1.0], SCALE], "'ids' holds"),
        ([np.ma.masked_equal(IDS, 5), SCALE], "'ids'.*masked"),
        ([IDS, SCALE * 1j], "'scale' must be an array of float32"),
        ([IDS[None], SCALE], "'ids' must have 1 dims"),
        ([IDS, np.ones((3, 2))], "dim 1 of input 'scale' must be 1, but it is 2"),
        ([IDS, SCALE[:2]], "dim 0 of input 'scale' must be 3 to agree with dim 0 of input 'ids'"),
        ([[0] * 5, np.ones((5, 1))], "dim 0 of input 'ids' must be at most 4, but it is 5"),
        ([IDS[:0], SCALE[:0]], "must be at least 1"),
    ],
)
def test_refused_inputs_change_nothing(program, inputs, message):
    with pytest.raises(InputError, match=message):
        delegate.run(program, inputs)
    assert program(IDS, SCALE)["calls"] == 2


@pytest.mark.parametrize("index", [6, -1, 2**32])
def test_an_index_out_of_range_is_named_and_forgotten(program, index):
    with pytest.raises(InputError, match=rf"input 'ids'.*{index}.*reset\(\)"):
        program([0, index, 1], SCALE)
    program.reset()
    result = program(IDS, SCALE)
    np.testing.assert_array_equal(result["rows"], ROWS)
    assert result["calls"] == 2


def test_a_refusal_after_an_update_in_place_asks_for_a_reset():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(8, 4))

        def forward(self, place, row):
            count = self.rows.index_copy_(0, place, row).sum().long().item()
            torch._check(count <= 9)
            return self.rows * count

    program = export(Cache().eval(), (torch.tensor([0]), torch.ones(1, 4)))
    with pytest.raises(InputError, match=r"<= 9.*reset\(\)"):
        program([0], [[5] * 4])
    program.reset()
    assert program([1], [[1] * 4]).sum() == 16


def test_the_caller_owns_the_results(program):
    first = program(IDS, SCALE)["rows"]
    program(IDS, -SCALE)["rows"].fill(7)
    np.testing.assert_array_equal(first, ROWS)
    assert first.flags.owndata


def test_a_named_tuple_pickles_and_a_fixed_number_may_be_a_tensor():
    pair = namedtuple("Pair", "low high")
    program = delegate.load(exported(lambda x, n: pair(x - n, x + n), rand(), 2))
    result = pickle.loads(pickle.dumps(program(1.0, torch.tensor(2))))
    assert (result.low, result.high) == (-1, 3)


@pytest.mark.filterwarnings("ignore:these ops will run in torch")
def test_a_seed_holds_for_ops_on_the_host_and_past_a_refused_call():
    def noise(x):
        return torch.stack([torch.rand_like(x), torch.poisson(x)])

    program, x = delegate.load(exported(noise, torch.ones(9), fallback=True)), np.full(9, 50)
    untouched = torch.get_rng_state()
    program.seed(1)
    first, second = program(x), program(x)
    assert program.fallback_ops and (first != second).any(1).all()
    program.seed(torch.tensor(1))
    program.warm_up([x])
    with pytest.raises(InputError):
        program(x[1:])
    np.testing.assert_array_equal(program(x), first)
    assert torch.equal(torch.get_rng_state(), untouched)
    with pytest.raises(InputError, match="seed must be an integer"):
        program.seed([1])


def test_outputs_on_request_still_update_the_state(program):
    assert delegate.run(program, [IDS, SCALE], outputs=[]) == []
    assert delegate.run(program, [[9], [[1]]], outputs=[-1]) == [3]  # the lookup did not run
    assert program(IDS, SCALE)["calls"] == 4
    with pytest.raises(InputError, match="positions below 2"):
        delegate.run(program, [IDS, SCALE], outputs=[2])


def test_unknown_method_and_device(program, content):
    with pytest.raises(InputError, match=r"'encode'.*\['forward'\]"):
        delegate.run(program, [], "encode")
    with pytest.raises(DeviceError, match="no adapter matches 'abacus'; there are 0: "):
        delegate.load(content, device="abacus")


def test_use_after_close(program):
    program(IDS, SCALE)
    program.close()
    for use in (lambda: program(IDS, SCALE), program.reset, lambda: delegate.load(program)):
        with pytest.raises(DelegateError, match="closed"):
            use()


def test_profile(tmp_path, device):
    model = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Softmax(-1))
    program, x = delegate.load(exported(model, rand(Dyn(1, 9), 8))), np.ones((5, 8), np.float32)
    if "timestamp-query" not in device.gpu.features:
        with pytest.raises(DeviceError, match="timestamp"):
            program.profile([x])
        return
    profile = program.profile([x])
    product, softmax = profile.dispatches
    assert (product.ops, product.flops) == (("aten.linear.default",), 2 * 5 * 8 * 12)
    assert "aten.relu.default" in softmax.ops and softmax.route == "normalize/12"
    assert softmax.bytes == 4 * (2 * 5 * 12 + 12) and 0 < product.seconds < profile.seconds
    assert "normalize/12" in str(profile)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events] == [0, events[0]["dur"]]
