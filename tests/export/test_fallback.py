"""Ops that the GPU lacks are reported, and run in torch if they are pure."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from modules import AUTO, Holder, assert_matches, method_of, module_of

import delegate
from delegate.export import export
from delegate.runtime.fallback import host_function
from delegate.schema.dtypes import DType

X = torch.eye(3) + 0.25


@torch.library.custom_op("fallback_test::shift", mutates_args=())
def shift(x: torch.Tensor, by: float = 1.0, *, negate: bool = False) -> torch.Tensor:
    return -(x + by) if negate else x + by


shift.register_fake(lambda x, by=1.0, *, negate=False: torch.empty_like(x))


def singular_values(x):
    return torch.linalg.svdvals(x * 2).exp()


def test_the_report_names_the_op_the_reason_and_the_line():
    report = r"aten\.\w*svd\w*\.default: .*kernel.*test_fallback\.py:\d+: return torch.linalg"

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x * 2).exp()

    with pytest.warns(UserWarning, match=report):
        export(Model().eval(), (X,))
    with pytest.raises(delegate.UnsupportedError, match=report):
        export(Model().eval(), (X,), fallback=False)


@pytest.mark.filterwarnings("ignore:these ops will run")
@pytest.mark.parametrize(
    "function",
    [
        singular_values,
        lambda x: torch.linalg.cholesky(x.t() @ x + torch.eye(3)) + 1,
        lambda x: (x.double() / 3).sin().float() * 2,
        lambda x: torch.cond(x.sum() > 0, singular_values, singular_values, (x,)).sum(),
    ],
    ids=["no kernel", "no results", "float64", "in a branch"],
)
def test_the_rest_stays_on_the_gpu(function):
    model = module_of(function)
    program = export(
        model, (torch.ones(4, 3),), dynamic_shapes=(({0: torch.export.Dim("n", min=4)},),)
    )
    assert program.fallback_ops
    assert not any(name.startswith(("aten.mul", "aten.add")) for name in program.fallback_ops)
    for rows in (4, 9):
        assert_matches(program, model, torch.randn(rows, 3) / 4)


def test_what_no_input_changes_is_worked_out_at_export(tmp_path):
    def forward(self, x):
        angles = torch.arange(1e5, 1e5 + 3, dtype=torch.float64) / 3
        sign, size = torch.linalg.slogdet(self.matrix)
        inverse = torch.linalg.inv(torch.linalg.matrix_exp(self.matrix).mul_(2))
        return (x + angles.sin().float()) @ inverse * sign + size

    model = Holder(forward, matrix=torch.nn.Parameter(X.clone()))
    program = export(model, (X,), fallback=False)
    assert_matches(program, model, torch.randn(3, 3))
    stored = [value for value in method_of(program, tmp_path).values if value.data is not None]
    assert {value.dtype for value in stored} == {DType.FLOAT32}


@pytest.mark.parametrize(
    "source",
    [lambda self: self.matrix.add_(1), lambda self: self.matrix * torch.rand(3)],
    ids=["state", "random"],
)
def test_what_changes_between_calls_is_left_to_them(source):
    model = Holder(lambda self, x: x + torch.linalg.svdvals(source(self)), matrix=X.clone())
    with pytest.raises(delegate.UnsupportedError, match="svd"):
        export(model, (X,), fallback=False)


def test_a_custom_op_runs_only_where_it_is_allowed(tmp_path):
    name = "fallback_test.shift.default"
    model = module_of(lambda x: shift(x * 2, 3, negate=True).abs())
    with pytest.warns(UserWarning, match=name):
        program = export(model, (X,), dynamic_shapes=(({0: AUTO},),))
    assert program.fallback_ops == [name]
    assert_matches(program, model, X[:2])

    program.save(tmp_path / "model.pte")
    with pytest.raises(delegate.UnsupportedError, match="custom op"):
        delegate.run(tmp_path / "model.pte", [X.numpy()])
    assert_matches(delegate.load(tmp_path / "model.pte", custom_ops=[name]), model, X)


@pytest.mark.filterwarnings("ignore:these ops will run")
def test_without_torch_loading_names_the_ops(tmp_path):
    program = export(module_of(lambda x: torch.linalg.matrix_exp(x) + singular_values(x)), (X,))
    program.save(tmp_path / "model.pte")
    script = "import sys; sys.modules['torch'] = None; import delegate; delegate.load(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path / "model.pte"]
    message = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert len(program.fallback_ops) >= 2
    assert all(part in message for part in ["needs torch", *program.fallback_ops])


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.manual_seed.default",
        "aten.add_.Tensor",
        "aten.add.out",
        "aten.add.int",
        "aten._unsafe_index.Tensor",
        "aten.no_such_op.default",
        "aten.add.__class__",
        "prim.Print.default",
        "add",
    ],
)
def test_only_pure_tensor_ops_resolve(name):
    with pytest.raises(delegate.UnsupportedError, match=name):
        host_function(name)


def test_values_cross_to_torch_and_back():
    x = np.array([[1.5, -2]], ml_dtypes.bfloat16)
    x.flags.writeable = False
    (joined,) = host_function("aten.cat.default")(((x, x), 0))
    assert (joined.dtype, joined.tolist()) == (x.dtype, [[1.5, -2]] * 2)
    (total,) = host_function("aten.sum.dim_IntList")((x, (1,), False, DType.FLOAT64))
    assert (total.dtype, total.tolist()) == (np.float64, [-0.5])
    assert host_function("aten.contiguous.default")((x, None))[0].shape == (1, 2)
    with pytest.raises(delegate.InputError, match=r"aten\.mm\.default"):
        host_function("aten.mm.default")((x, x))
