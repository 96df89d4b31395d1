"""A program runs at every size that its graph is right for, and refuses the others."""

import numpy as np
import pytest
import torch
from modules import AUTO, assert_matches, module_of
from torch.export import Dim

import delegate
from delegate.export import export


def export_rows(function, dim, rows=6):
    model = module_of(function)
    program = export(model, (torch.ones(rows, 3),), dynamic_shapes=(({0: dim},),), fallback=False)
    return program, model


def check_rows(program, model, accepted, refused=()):
    for rows in refused:
        with pytest.raises(delegate.InputError):
            program(np.ones((rows, 3), np.float32))
    for rows in accepted:
        assert_matches(program, model, torch.randn(rows, 3))


@pytest.mark.parametrize(
    ("dim", "accepted", "refused"),
    [
        (AUTO, [6, 1, 300, 2], [0]),
        (Dim("n", max=9), [9, 1, 0], [10]),
        (Dim("n", min=2, max=9), [1, 9], [0]),
        (Dim("n", min=4), [4, 70], [3]),
        (3 * Dim("n", min=1, max=4), [3, 12], [4, 15]),
        (2 * Dim("n", min=1, max=4) + 2, [4, 10], [2, 7]),
    ],
    ids=["auto", "maximum", "minimum of two", "minimum", "multiple", "affine"],
)
def test_bounds(dim, accepted, refused):
    check_rows(*export_rows(lambda x: x.reshape(-1) * x.shape[0], dim), accepted, refused)


@pytest.mark.parametrize(
    ("condition", "accepted", "refused"),
    [
        (lambda n: n % 2 == 0, [2, 8], [5]),
        (lambda n: n % 4 == 1, [2, 7], [5, 1]),
        (lambda n: n > 4, [5, 9], [4]),
        (lambda n: n != 9, [8, 10], [9]),
        (lambda n: n * 0.3 > 1, [4], [3]),
        (lambda n: n**0.5 < 3, [8], [9]),
        (lambda n: n > 1, [2], [1]),
        (lambda n: n == 1, [2], [1]),
    ],
    ids=["even", "not one", "above", "differs", "float", "root", "above one", "is one"],
)
def test_sizes_that_take_another_branch_are_refused(condition, accepted, refused):
    exported = export_rows(lambda x: x + 1 if condition(x.shape[0]) else x * 3, AUTO)
    check_rows(*exported, accepted, refused)


def test_a_declared_range_that_torch_cannot_prove_is_checked_at_each_call():
    with pytest.warns(UserWarning, match=r"may be refused(.|\n)*% 4") as caught:
        exported = export_rows(lambda x: x + 1 if x.shape[0] % 4 else x * 3, Dim("n", max=9))
    assert caught[0].filename == __file__
    check_rows(*exported, [9, 3], [8, 10])


@pytest.mark.parametrize("maximum", [2**30, 2**40])
def test_a_generous_maximum(maximum):
    exported = export_rows(lambda x: (x @ x.t()).flatten().softmax(0), Dim("n", max=maximum))
    check_rows(*exported, [6, 1, 50])


def test_a_shortcut_for_size_one_does_not_exclude_it():
    check_rows(*export_rows(lambda x: x.mean(0) if x.shape[0] > 1 else x[0], AUTO), [1, 4])


def test_size_one_is_refused_where_a_squeeze_would_change_the_values():
    check_rows(*export_rows(lambda x: x.squeeze().sum(0), AUTO), [4, 2], [1])
    check_rows(*export_rows(lambda x: x.squeeze().reshape(-1), AUTO), [4, 1])
    model = module_of(lambda x: x.squeeze(0).softmax(0))
    captured = torch.export.export(model, (torch.ones(6, 3),), dynamic_shapes=(({0: AUTO},),))
    check_rows(export(captured), model, [2], [1])


def test_a_result_keeps_a_squeezed_dim_that_varies():
    program, _ = export_rows(lambda x: x.sum(1, keepdim=True).squeeze(), AUTO)
    assert program(torch.ones(1, 3).numpy()).tolist() == [3]


def test_guards_about_strides_exclude_nothing():
    model = module_of(lambda x: x[1:, 1:].t().contiguous().reshape(-1))
    program = export(model, (torch.ones(4, 5),), dynamic_shapes=(({0: AUTO, 1: AUTO},),))
    for shape in [(2, 2), (2, 6), (6, 2)]:
        assert_matches(program, model, torch.randn(shape))


def test_guards_survive_a_pt2_file(tmp_path):
    model = module_of(lambda x: x + 1 if x.shape[0] % 4 == 1 else x * 3)
    captured = torch.export.export(model, (torch.ones(6, 3),), dynamic_shapes=(({0: AUTO},),))
    torch.export.save(captured, tmp_path / "model.pt2")
    check_rows(export(torch.export.load(tmp_path / "model.pt2")), model, [3, 8], [5])


def test_sizes_as_numbers():
    def measure(x):
        rows = x.shape[0]
        return (
            x / rows**0.5,
            x.numel(),
            torch.sym_sum([rows, rows // 2, 3]),
            abs(4 - rows),
            rows > 4,
        )

    check_rows(*export_rows(measure, AUTO), [3, 7])


def test_shared_dims_must_agree():
    model, rows = module_of(lambda a, b: a.sum() + b.sum()), Dim("rows", max=8)
    program = export(model, (torch.ones(3), torch.ones(4)), None, (({0: rows}, {0: rows + 1}),))
    assert_matches(program, model, torch.randn(8), torch.randn(9))
    with pytest.raises(delegate.InputError, match="must be 3"):
        program(np.ones(2, np.float32), np.ones(2, np.float32))


def test_integer_input():
    model = module_of(lambda x, n: x.repeat(n) + n)
    program = export(model, (torch.ones(3), 4), dynamic_shapes=((None, Dim.DYNAMIC),))
    for count in (2, 9, 1):
        assert_matches(program, model, torch.randn(3), count)


def test_shapes_collection():
    model, example = module_of(torch.neg), torch.ones(6, 3)
    shapes = torch.export.ShapesCollection()
    shapes[example] = {0: Dim("rows")}
    check_rows(export(model, (example,), dynamic_shapes=shapes), model, [2, 11])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0] * 2,
        lambda x: x * x.sum().item(),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: torch.while_loop(lambda y: y.sum() < 99, lambda y: (y * 2,), (x.abs() + 1,)),
    ],
    ids=["mask", "item", "cond", "while_loop"],
)
def test_data_decides(function):
    check_rows(*export_rows(function, AUTO), [6, 1, 9, 4])
