import pytest
import torch
from edges import FLOATS, INTEGERS, all_pairs, by_name, check_edges, edge_values, name_of

CONNECTIVES = by_name("logical_and", "logical_or", "logical_xor")
CONNECTIVES["logical_not"] = lambda a, b: torch.logical_not(a)


@pytest.mark.parametrize("count", [63, 64, 65])
def test_packed_booleans_on_all_four_pairs(count):
    functions = CONNECTIVES | by_name("bitwise_and", "bitwise_or", "bitwise_xor")
    functions["bitwise_not"] = lambda a, b: ~a
    functions["with numbers"] = lambda a, b: (a & True) ^ (b | False)
    functions["off the word"] = lambda a, b: a[1:] & b[:-1]
    index = torch.arange(count)
    # Each pair comes to lie in each byte of a word.
    pair = index + index // 4
    check_edges(functions, pair % 2 == 1, pair // 2 % 2 == 1)


@pytest.mark.parametrize(
    "dtype", [*INTEGERS, *FLOATS, torch.float64, torch.complex64, torch.complex128], ids=name_of
)
def test_logic_takes_every_dtype_and_mixes_them(dtype):
    other = torch.float64 if dtype is not torch.float64 else torch.bool
    check_edges(CONNECTIVES, *all_pairs(edge_values(dtype), edge_values(other)))


def test_subnormals_are_true():
    tiny = torch.tensor([5e-324, 0.0, -0.0], dtype=torch.float64)
    check_edges(CONNECTIVES, *all_pairs(torch.tensor([1e-45, 0.0, -0.0]), tiny))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int64, torch.float16, torch.float64], ids=name_of
)
def test_masks_choose_without_arithmetic(dtype):
    functions = {
        "where": lambda x, mask: torch.where(mask, x, x.flip(0)),
        "masked_fill": lambda x, mask: x.masked_fill(mask[0], 1),
        "masked_fill by a tensor": lambda x, mask: x.masked_fill(mask, x[0, 1]),
        "tril": lambda x, mask: x.tril(-1),
        "triu": lambda x, mask: x[None].triu(2),
        "beyond the corner": lambda x, mask: x.tril(2**40),
    }
    x = edge_values(dtype).repeat(5, 1)
    check_edges(functions, x, torch.arange(x.numel()).view_as(x) % 3 == 0)
