"""Tokens are drawn on the GPU as often as transformers' rules say."""

import math

import numpy as np
import pytest
import torch
import transformers as hf

import delegate.llm
from delegate.export import export

DRAWS = 600


class Constant(torch.nn.Module):
    """The same logits after every token."""

    def __init__(self, logits):
        super().__init__()
        self.register_buffer("logits", logits)

    def forward(self, tokens, position):
        return self.logits + 0 * tokens[:, -1:]


@pytest.fixture(scope="module")
def logits():
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) - 6
    logits[0, [5, 699, 300, 17, 450, 451]] = torch.tensor([2.0, 1.7, 1.2, 1.0, 0.6, 0.6])
    logits[0, :4] = -math.inf
    return logits


@pytest.fixture(scope="module")
def llm(logits):
    example = torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    dims = {1: torch.export.Dim("n", max=4)}, None
    with delegate.llm.load(export(Constant(logits).eval(), example, dynamic_shapes=dims)) as llm:
        yield llm


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (None, None, None),
        (5, None, None),
        (None, 0.55, None),
        (4, 0.7, None),
        (10**12, 1e-9, None),
        (None, None, 0.5),
    ],
)
def test_draws_follow_transformers(llm, logits, top_k, top_p, min_p):
    scores = logits / 1.3
    warpers = hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper
    for limit, warper in zip((top_k, top_p, min_p), warpers):
        scores = scores if limit is None else warper(limit)(None, scores)
    wanted = scores.softmax(1)[0].double().numpy() * DRAWS
    drawn = list(llm.generate([1], DRAWS, 1.3, top_k, top_p, seed=0, min_p=min_p))
    counts = np.bincount(drawn, minlength=len(wanted))
    assert not counts[wanted == 0].any()
    common = wanted > 10
    found, expected = (np.append(x[common], x[~common].sum()) for x in (counts, wanted))
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected)).all(), (found, expected)
