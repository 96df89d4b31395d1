"""A user's own op, with a WGSL kernel."""

import numpy as np
import pytest
import torch
from harness import Dyn, check, exported, load, rand
from test_service import python
from torch import Tensor

import delegate
from delegate import DeviceError, InputError, UnsupportedError
from delegate.ops.custom import CUSTOM_OPS

RBF = """
fn square(v: f32) -> f32 { return v * v; }
fn compute(index: u32) -> f32 {
  let width = size_x(-1);
  let row = index / size_result(1);
  let column = index % size_result(1);
  var sum = 0.0;
  for (var k = 0u; k < width; k++) {
    sum += square(load_x(row * width + k) - load_y(column * width + k));
  }
  return exp(-load_gamma() * sum);
}
"""
PICK = """
fn compute0(index: u32) -> f32 {
  let value = load_x(u32(load_ids(index))) * f32(load_factor()) + load_bias(0);
  return select(value, -value, load_negate());
}
fn compute1(index: u32) -> i32 { return load_ids(index / 2u) + load_steps(index % numel_steps()); }
"""


@torch.library.custom_op("kernel_test::rbf", mutates_args=())
def rbf(x: Tensor, y: Tensor, gamma: float) -> Tensor:
    return (-gamma * (x[:, None] - y).float().square().sum(-1)).exp().to(x.dtype)


@torch.library.custom_op("kernel_test::pick", mutates_args=())
def pick(
    x: Tensor, ids: Tensor, bias: Tensor | None, factor: int, steps: list[int], *, negate: bool
) -> tuple[Tensor, Tensor]:
    value = x[ids] * factor + (0 if bias is None else bias)
    return -value if negate else value, ids[:, None] + torch.tensor(steps)


rbf.register_fake(lambda x, y, gamma: x.new_empty(x.shape[0], y.shape[0]))
pick.register_fake(lambda x, ids, *_, **__: (x.new_empty(ids.shape), ids.new_empty(*ids.shape, 2)))


def rbf_shape(x, y, gamma):
    return x.shape[0], y.shape[0]


def register(**changes):
    delegate.register_op(**{"name": "kernel_test::rbf", "shape": rbf_shape, "wgsl": RBF, **changes})


@pytest.fixture(scope="module")
def content():
    register()
    return exported(lambda x, y: rbf(x, y, 0.5), rand(Dyn(1, 9), 3), rand(Dyn(1, 70), 3))


@pytest.fixture(autouse=True)
def registered():
    register()
    yield
    CUSTOM_OPS.clear()


def test_it_resizes_and_fuses_like_ours():
    def model(x, y):
        return rbf(x.t(), y, 1).tanh()

    check(model, rand(3, Dyn(1, 9)), rand(Dyn(1, 70), 3), count=1)


def test_half_precision_constants_and_empty_tensors():
    table = torch.randn(4, 3).half()
    x = rand(Dyn(0, 5), 3, dtype=torch.float16)
    check(lambda x: rbf(x, table, 0.1) @ rbf(table, table, 0.2), x, unfused=False)


def test_every_kind_of_argument_and_several_results():
    def shapes(x, ids, bias, factor, steps, negate):
        return [ids.shape, (*ids.shape, len(steps))]

    def model(x, ids):
        first = pick(x, ids, None, x.shape[0], [1, -2], negate=True)
        return first, pick(x, ids, x[:1], 3, [0, 0], negate=False)[0]

    delegate.register_op("kernel_test.pick", shape=shapes, wgsl=PICK)
    specs = rand(Dyn(3, 9)), rand(Dyn(1, 5), dtype=torch.int64, low=0, high=3)
    check(model, *specs, unfused=False)
    with pytest.raises(InputError, match="'ids' holds 4294967296, which is past 32 bits"):
        load(exported(model, *specs))(np.ones(3), [2**32])


def test_a_file_holds_no_shader_and_runs_without_torch(content, tmp_path):
    assert b"compute" not in content
    (tmp_path / "rbf.pte").write_bytes(content)
    code = """
import sys
sys.modules["torch"] = None
import delegate
try:
    delegate.load(sys.argv[1], device=0)
except delegate.UnsupportedError as error:
    print(error)
shape = lambda x, y, gamma: (x.shape[0], y.shape[0])
delegate.register_op("kernel_test::rbf", shape=shape, wgsl=sys.argv[2])
print(delegate.load(sys.argv[1], device=0)([[0, 0, 0]], [[0, 0, 0], [1, 1, 0]]).round(3))
"""
    refusal, result = python(code, tmp_path / "rbf.pte", RBF).stdout.splitlines()
    assert "kernel_test.rbf.default" in refusal and "register_op" in refusal
    assert result == "[[1.    0.368]]"


@pytest.mark.parametrize(
    "wgsl, error, message",
    [
        ("\nfn compute(i: u32) -> f32 { return 1.0 }", DeviceError, r"(wgsl|WGSL: ):2:\d+"),
        ("fn compute(i: u32) -> f32 { return load_z(i); }", DeviceError, "load_z"),
        ("fn compute(i: u32) -> i32 { return 1; }", DeviceError, "type"),
        ("fn compute(i: u32) -> f32 { return compute(i); }", DeviceError, "(recursive|cyclic)"),
        ("@group(3) @binding(0) var<uniform> u: f32;" + RBF.replace("0.0", "u"), DeviceError, ""),
        ("// fn compute(i: u32)", InputError, "must define fn compute"),
    ],
)
def test_bad_wgsl_is_an_error_that_names_the_op(content, wgsl, error, message):
    register(wgsl=wgsl)
    with pytest.raises(error, match=rf"(?s)kernel_test\.rbf.*{message}"):
        delegate.run(content, [np.ones((2, 3))] * 2)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"name": "rbf"}, "such as 'mylib::op'"),
        ({"name": "aten::add.Tensor"}, "not a custom op"),
        ({"wgsl": None}, "must be a string"),
        ({"shape": lambda *args: ()}, r"\*args"),
        ({"shape": lambda x, y: ()}, "has 3 arguments"),
        ({"shape": lambda x, y, gamma: (x.shape[0], 1.5)}, "must be an integer"),
        ({"shape": lambda x, y, gamma: (max(x.shape), 1)}, "known only at run time"),
        ({"shape": lambda x, y, gamma: (x.shape[0],)}, "the file declares"),
        ({"shape": lambda x, y, gamma: (x.shape[0],) * 2}, "size 2 where torch gives 4"),
    ],
)
def test_a_bad_registration_is_refused(content, changes, message):
    with pytest.raises(delegate.DelegateError, match=message):
        register(**changes)
        delegate.run(content, [np.ones((2, 3)), np.ones((4, 3))])


def test_what_a_kernel_cannot_do_is_declined(content):
    with pytest.raises(UnsupportedError, match="cannot take or give float64"):
        exported(lambda x: rbf(x, x, 1.0), rand(2, 3, dtype=torch.float64))
    register(loops=lambda x, y, gamma: x.shape[1])
    with pytest.raises(UnsupportedError, match="loops 3 times"):
        load(content, loop_budget=2)(np.ones((2, 3)), np.ones((2, 3)))
