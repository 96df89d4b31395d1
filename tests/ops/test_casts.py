import itertools

import pytest
import torch
from edges import FLOATS, INTEGERS, any_bits, check_edges, edge_values, name_of

from delegate.export.names import dtype_of
from delegate.ops.aten.promotion import result_dtype
from delegate.ops.ir import tracing
from delegate.ops.ir.build import fill

DTYPES = [torch.bool, *INTEGERS, *FLOATS, torch.float64, torch.complex64, torch.complex128]


def casts_to(dtypes):
    return {name_of(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in dtypes}


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_casts_between_all_dtypes(dtype):
    x = edge_values(dtype)
    if dtype is not torch.bool and not dtype.is_complex:
        x = torch.cat([x, any_bits(dtype, 2000)])
    if not (dtype.is_floating_point or dtype.is_complex):
        return check_edges(casts_to(DTYPES), x)
    check_edges(casts_to([d for d in DTYPES if d not in INTEGERS]), x)
    # Beyond an integer's range the result is undefined.
    check_edges(casts_to(INTEGERS), x[x.abs() < 128])
    check_edges(casts_to([torch.int64]), x[x.abs() < 2.0**63])


def test_float64_rounds_to_even_and_into_subnormals():
    x = any_bits(torch.float32, 2000)
    halfway = (x.double() + torch.nextafter(x, x * 2).double()) / 2
    beside = [torch.nextafter(halfway, halfway * scale) for scale in (0, 1, 2)]
    check_edges(casts_to([torch.float32]), torch.cat(beside))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_a_round_trip_really_rounds(dtype):
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    x = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, edge_values(torch.float32)])
    check_edges({"round trip": lambda x: x.to(dtype).float()}, x)


def test_casts_of_filled_tensors_convert_twice():
    def filled(value, *dtypes):
        return lambda x: x.new_full((2,), value, dtype=dtypes[0]).to(dtypes[1])

    cases = [
        (0.1, torch.float16, torch.float32),
        (0.1, torch.float32, torch.float64),
        (2.7, torch.float32, torch.int64),
        (2.7, torch.int32, torch.float32),
        (300, torch.int64, torch.uint8),
        (2**53 + 1, torch.int64, torch.float32),
        (5, torch.bool, torch.float32),
    ]
    check_edges({str(case): filled(*case) for case in cases}, torch.zeros(1))


def test_promotion_is_pytorchs():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((), (2,))]
    with tracing.recording(tracing.Tracing()):
        for pair in itertools.product(tensors, [*tensors, True, 2, 2.5, 2j]):
            if (wanted := torch.result_type(*pair)) is not torch.complex32:
                ours = [
                    fill(1, dtype_of(x.dtype), x.shape) if torch.is_tensor(x) else x for x in pair
                ]
                assert result_dtype(*ours) is dtype_of(wanted), pair


def test_mixed_operands():
    functions = {
        "uint8 + int8": lambda u, i, n, h: u + i,
        "int64 * float": lambda u, i, n, h: n * 0.5,
        "int64 + 1": lambda u, i, n, h: n + 1,
        "int64 + 1.0": lambda u, i, n, h: n + 1.0,
        "int64 + a long number": lambda u, i, n, h: n + (2**53 + 1),
        "uint8 + 0-d int64": lambda u, i, n, h: u + n[1],
        "float16 * int8": lambda u, i, n, h: h * i,
        "int8 < float": lambda u, i, n, h: i < 2.5,
        "bool + int": lambda u, i, n, h: (u > 9) + 3,
        "1 - x": lambda u, i, n, h: 1 - h,
        "where": lambda u, i, n, h: torch.where(u > 9, i, h),
    }
    unsigned, signed = torch.tensor([3, 255], dtype=torch.uint8), torch.tensor([-128, 2]).char()
    check_edges(
        functions, unsigned, signed, torch.tensor([2**60 + 1, 300]), torch.tensor([0.3, 7]).half()
    )
