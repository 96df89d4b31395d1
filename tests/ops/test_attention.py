import math
import warnings

import pytest
import torch
from harness import Dyn, assert_matches, check, dispatches, exported, load, rand
from torch.nn.functional import scaled_dot_product_attention as sdpa

from delegate.ops.kernels.attention.problem import FORCED_SPLIT as SPLIT
from delegate.ops.kernels.attention.tiles import TILES as BLOCKS

B, S, L = Dyn(1, 2), Dyn(1, 67), Dyn(1, 131)
SMALLEST = [*BLOCKS][-1].name
DECODE_SPLIT = "attention/decode", "attention/decode-split"


def test_every_block(device):
    names = [b.name for b in BLOCKS if b.workgroup_bytes <= device.caps.workgroup_bytes]
    specs = rand(1, 2, S, 8), rand(1, 2, L, 8), rand(1, 2, L, 12), rand(S, L)
    check(lambda q, k, v, mask: sdpa(q, k, v, mask), *specs, routes=names, unfused=False)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.name)
def test_wide_heads_with_split_keys(device, block):
    """The head takes two passes through workgroup memory, and the second is ragged."""
    routes = [(block.name, SPLIT)] * (block.workgroup_bytes <= device.caps.workgroup_bytes)
    specs = rand(2, 2, 70, 86), rand(2, 2, 200, 86), rand(2, 2, 200, 70)
    check(lambda *qkv: sdpa(*qkv, is_causal=block.TM == 4), *specs, routes=routes, unfused=False)


@pytest.mark.parametrize(("heads", "size", "value_size"), [(8, 64, 64), (6, 7, 12), (14, 128, 80)])
def test_decoding_with_and_without_split_keys(heads, size, value_size):
    def attend(q, k, v, mask):
        return sdpa(q, k, v, mask, enable_gqa=True)

    keys = Dyn(1, 700)
    specs = rand(1, heads, 1, size), rand(1, 2, keys, size), rand(1, 2, keys, value_size)
    check(attend, *specs, rand(heads, 1, keys), routes=[DECODE_SPLIT], unfused=False)


def test_several_causal_queries_by_rows():
    specs = rand(B, 4, Dyn(1, 5), 16), rand(B, 2, L, 16)
    forced = ["attention/decode", DECODE_SPLIT]
    check(lambda q, kv: sdpa(q, kv, kv, is_causal=True, enable_gqa=True), *specs, routes=forced)


def test_causal_with_grouped_heads():
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True, scale=0.3)

    check(attend, rand(B, 6, S, 16), rand(B, 2, L, 16), rand(B, 2, L, 16), count=1, unfused=False)


@pytest.mark.parametrize("size", [7, 128, 256, 260])
def test_head_sizes(size):
    check(lambda x: sdpa(x, x * 0.1, x), rand(3, 19, size), unfused=False)


def test_masks_that_hide_whole_blocks_and_rows():
    keep = torch.rand(5, 150) < 0.5
    keep[0], keep[1, :140], keep[2, 10:] = False, False, False
    lowest = torch.where(keep, 0, torch.finfo(torch.float32).min)

    def attend(q, kv, keep, lowest):
        return sdpa(q, kv, kv, keep), sdpa(q, kv, kv, lowest)

    specs = rand(1, 2, 5, 8), rand(1, 2, 150, 8), keep, lowest
    check(
        attend,
        *specs,
        routes=[SMALLEST, (SMALLEST, SPLIT), DECODE_SPLIT],
        wide=False,
        unfused=False,
    )


def test_large_scores_and_nan():
    q = torch.randn(1, 1, 4, 8) * 300
    q[0, 0, 1, 3] = math.nan
    forced = [SMALLEST, (SMALLEST, SPLIT), DECODE_SPLIT]
    check(lambda q, kv: sdpa(q, kv, kv), q, rand(1, 1, 270, 8), routes=forced, unfused=False)


def test_a_second_fill_replaces_the_first():
    """With left padding a row has every key filled, some twice, and attends to them evenly."""
    lowest, future = torch.finfo(torch.float32).min, torch.ones(5, 5, dtype=torch.bool).triu(1)

    def attention(q, k, v, padding):
        return (q @ k.mT).masked_fill(future, lowest).masked_fill(padding, lowest).softmax(-1) @ v

    check(attention, *[rand(2, 5, 8)] * 3, torch.arange(5) > -1)


def test_a_fill_hides_keys_that_are_not_finite():
    keys, padding = torch.randn(2, 6, 8), torch.arange(6) > 3
    keys[:, 4], keys[:, 5] = math.nan, math.inf

    def attention(q, k, v, padding):
        return (q @ k.mT).masked_fill(padding, -math.inf).softmax(-1) @ v

    check(attention, rand(2, 5, 8), keys, rand(2, 6, 8), padding, routes=["attention/decode"])


def banded(queries, keys):
    """A sliding window, with one row that sees nothing and one whose window lies elsewhere."""
    keep = (torch.arange(queries)[:, None] * 3 - torch.arange(keys)).abs() < 40
    keep[70], keep[150] = False, keep[150].flip(0)
    return keep


@pytest.mark.parametrize("lowest", [None, torch.finfo().min])
def test_a_sliding_window(lowest):
    keep = banded(200, 600)
    mask = keep if lowest is None else torch.where(keep, 0, lowest)
    specs = rand(1, 2, 200, 8), rand(1, 2, 600, 8), mask
    routes = [(SMALLEST, SPLIT), "attention/decode"]
    check(
        lambda q, kv, mask: sdpa(q, kv, kv, mask), *specs, routes=routes, wide=False, unfused=False
    )


def test_keys_that_a_window_hides_from_a_whole_block_are_not_read():
    q, kv = torch.randn(1, 1, 200, 8), torch.randn(1, 1, 600, 8)
    keep = banded(200, 600)
    want = sdpa(q, kv, kv, keep)[..., :64, :]
    with load(exported(lambda q, kv, keep: sdpa(q, kv, kv, keep), q, kv, keep)) as program:
        kv[..., 400:, :] = math.nan
        assert_matches([program(q, kv, keep)[..., :64, :]], [want])


def test_a_window_over_sizes_that_vary():
    def attend(x):
        places = torch.arange(x.shape[2])
        return sdpa(x, x, x, (places[:, None] - places).abs() < 20)

    check(attend, rand(B, 2, Dyn(2, 530), 4), unfused=False)


@pytest.mark.parametrize("padded", [True, False])
def test_a_mask_of_padding_has_one_row_for_all_queries(padded):
    """As transformers writes it. Long sequences also skip their padding."""

    def attend(x, lengths):
        places = torch.arange(x.shape[2]) + 0
        keep = x.new_ones((), dtype=torch.bool) & (places[None, None, :, None] >= 0)
        keep = keep & (places < lengths[:, None, None, None]) if padded else keep
        return sdpa(x, x, x, keep.expand(2, 1, x.shape[2], x.shape[2]))

    lengths = torch.tensor([70, 2])
    check(attend, rand(2, 2, Dyn(2, 530), 4), lengths, unfused=False, wide=False)
    inputs = torch.randn(2, 2, 100, 4), lengths
    with load(exported(attend, *inputs)) as program:
        stored = [s.nbytes for d in dispatches(program, inputs) for s in d.writes]
    assert max(stored) < 100 * 100


def test_positions_that_may_be_negative_still_mask():
    def attend(x):
        places = torch.arange(x.shape[2])
        wrapped = (places + 120).to(torch.int8)
        return [sdpa(x, x, x, (keys >= 0)[None]) for keys in (places - 3, places + -3, wrapped)]

    check(attend, rand(1, 2, 20, 4), unfused=False)


@pytest.mark.parametrize("offset", [1.0, 20.0], ids=["few digits", "past the range"])
def test_the_scores_of_wide_heads_stay_float32_in_fp16(offset):
    """Every key has a large part in common, which the softmax must cancel."""

    class Attends(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(264, 264, bias=False)
            self.layer.weight.data = torch.eye(264)

        def forward(self, x):
            y = self.layer(x)
            return sdpa(y + offset, y + offset, y, scale=2 / offset)

    x = torch.randint(-8, 9, (1, 2, 24, 264), generator=torch.Generator().manual_seed(0)) / 64
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*run in float32")
        check(Attends(), x, precision="fp16", tolerance=1e-3)
