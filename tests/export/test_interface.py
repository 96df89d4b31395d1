"""What `export` takes, and how a program's inputs and results are named and nested."""

import collections
import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from modules import AUTO, Holder, assert_matches, content, module_of

import delegate
from delegate.export import export

X = torch.arange(6.0).reshape(2, 3)
DOUBLE = module_of(lambda x: x * 2)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


torch.export.register_dataclass(Scores)


class Keywords(torch.nn.Module):
    def forward(self, Input, pair, *, scale, flip=False):
        y = (Input + pair[0] - pair[1]) * scale
        return {"y": y.flip(0) if flip else y, "more": [y.sum(), (None, 7)]}


def test_arguments_and_results_nest_like_the_modules():
    program = export(Keywords().eval(), (X, [X, X]), {"flip": True, "scale": X})
    a, b, c = (np.random.rand(2, 3).astype(np.float32) for _ in range(3))
    result = program(a, [b, c], flip=True, scale=a)
    np.testing.assert_allclose(result["y"], ((a + b - c) * a)[::-1], atol=1e-6)
    assert result["more"][1] == (None, 7)

    named = {"Input": a, "pair_0": b, "pair_1": c, "scale": a, "flip": True}
    np.testing.assert_array_equal(delegate.run(program, named)[0], result["y"])
    with pytest.raises(delegate.InputError, match="flip"):
        program(a, [b, c], scale=a, flip=False)


def test_named_results_keep_their_fields():
    model = module_of(lambda x: (Pair(x - 1, x + 1), Scores(-x), x.max(1)))
    pair, scores, largest = export(model, (X,))(X.numpy())
    low, high = pair
    np.testing.assert_array_equal([low, high, pair.high], [X - 1, X + 1, X + 1])
    np.testing.assert_array_equal(scores.logits, -X)
    assert scores.loss is None
    assert largest.indices.tolist() == [2, 2]


def test_one_example_tensor_given_twice_makes_two_inputs():
    model = module_of(lambda a, b: a - 2 * b)
    assert_matches(export(model, (X, X)), model, X, X + 5)


@pytest.mark.parametrize("args", [X, [X], (X.clone().requires_grad_(),), (X.t().contiguous().t(),)])
def test_forms_of_example(args):
    assert_matches(export(DOUBLE, args), DOUBLE, X + 1)


def test_the_same_model_gives_the_same_bytes_in_another_process(tmp_path):
    script = """if True:
        import sys, torch
        from delegate.export import export
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Flatten()).eval()
        dims = ({dim: torch.export.Dim.AUTO for dim in (0, 2, 3)},)
        export(model, (torch.ones(2, 2, 8, 9),), dynamic_shapes=dims).save(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "other.pte"], check=True)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Flatten()).eval()
    program = export(
        model, (torch.ones(2, 2, 8, 9),), dynamic_shapes=({0: AUTO, 2: AUTO, 3: AUTO},)
    )
    assert content(program, tmp_path) == (tmp_path / "other.pte").read_bytes()


def test_export_and_the_model_leave_each_other_alone():
    model = Holder(
        lambda self, x: self.layer(x) + self.total.add_(x.sum()),
        layer=torch.nn.Linear(3, 128),
        total=torch.ones(()),
    )
    before = copy.deepcopy(model)
    program = export(model, (X,), precision="fp16")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    model.layer.bias.data.fill_(100)
    assert_matches(program, before, X, tolerance=1e-2)


def test_training_mode_warns_and_is_kept():
    model = torch.nn.BatchNorm1d(3)
    with pytest.warns(UserWarning, match=r"training mode.*eval\(\)") as caught:
        program = export(model, (X,))
    assert caught[0].filename == __file__
    assert_matches(program, model, X * X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": lambda x: x, "args": (X,)}, "expected an nn.Module"),
        ({"model": {}}, "non-empty dict"),
        ({"model": {"forward": DOUBLE}}, "mapped to Holder"),
        ({"model": DOUBLE}, "needs example inputs"),
        ({"model": DOUBLE, "args": {"x": X}}, "args: expected a tuple"),
        ({"model": DOUBLE, "args": (X,), "kwargs": [X]}, "kwargs: expected a dict"),
        ({"model": DOUBLE, "args": (X,), "precision": "half"}, "'fp32' or 'fp16', found 'half'"),
        ({"model": DOUBLE, "args": (X,), "weights": "int2"}, "found 'int2'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(delegate.InputError, match=message):
        export(**arguments)


def test_shapes_of_an_exported_program_cannot_be_changed():
    with pytest.raises(delegate.InputError, match="dynamic_shapes"):
        export(torch.export.export(DOUBLE, (X,)), dynamic_shapes=({0: AUTO},))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot capture"),
        (lambda x: x.to(torch.uint16), "uint16"),
    ],
)
def test_what_cannot_be_exported_is_refused(function, message):
    with pytest.raises(delegate.UnsupportedError, match=message):
        export(module_of(function), (X,))


def test_missing_torch_is_explained():
    script = "import sys; sys.modules['torch'] = None; import delegate.export"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install torch" in result.stderr
