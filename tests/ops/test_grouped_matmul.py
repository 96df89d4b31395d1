import pytest
import torch
import transformers.integrations.moe  # noqa: F401 - it defines the op
from harness import Dyn, check, dispatches, exported, load, rand, to_numpy

import delegate

grouped = torch.ops.transformers.grouped_mm_fallback


def test_runs_of_any_length():
    weight = torch.randn(5, 7, 12).transpose(1, 2)

    def experts(x, choice):
        """Rows that choose 5 belong to no group, and group 2 gets no rows."""
        choice = torch.where(choice == 2, 3, choice)
        return grouped(x, weight, (choice[:, None] <= torch.arange(5)).sum(0).int())

    rows = Dyn(1, 400)
    check(experts, rand(rows, 12), rand(rows, dtype=torch.int64, low=0, high=6))


def test_atens_form_in_bfloat16():
    inputs = rand(9, 8, dtype=torch.bfloat16), rand(3, 8, 16, dtype=torch.bfloat16)
    check(torch._grouped_mm, *inputs, torch.tensor([1, 1, 9], dtype=torch.int32), unfused=False)


def test_bad_offsets_are_refused_and_no_matrix_is_copied():
    x, weight = torch.ones(6, 8), torch.randn(3, 8, 64)
    ends = torch.tensor([1, 2, 6], dtype=torch.int32)
    with load(exported(lambda x, ends: grouped(x, weight, ends), x, ends)) as program:
        for bad in ([1, 2, 7], [3, 2, 6], [-1, 2, 6]):
            with pytest.raises(delegate.InputError, match="offset"):
                delegate.run(program, [to_numpy(x), to_numpy(ends.new_tensor(bad))])
        written = [storage for d in dispatches(program, [x, ends]) for storage in d.writes]
        assert max(storage.count for storage in written) < weight.numel()
