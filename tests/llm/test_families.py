"""What export takes and what it refuses, by the model's code. `sweep.py` tries every family."""

import sys

import pytest
import torch
from families import CONTEXT, check_logits
from shrinking import tiny_model
from torch.nn.functional import avg_pool1d, pad

from delegate import UnsupportedError
from delegate.export import export_llm
from delegate.export.llm.decoder import Decoder
from delegate.export.llm.positions import check_positions


@pytest.mark.parametrize("kind", ["bloom", "mpt"])  # two forms of ALiBi
def test_attention_outside_the_interface_runs_over_the_cache(kind):
    model = tiny_model(kind)
    with export_llm(model, CONTEXT, None, "fp32") as program:
        check_logits(model, program, 1e-3, [(0, 3), (3, 1), (2, 3), (0, 1)])


@torch.no_grad()
def test_sparse_attention_is_taken_only_within_its_budget():
    model = tiny_model("deepseek_v32")
    if not hasattr(sys.modules[type(model).__module__], "build_attention_mask_from_topk"):
        with pytest.raises(UnsupportedError, match="picks or compresses keys"):  # as on 5.17
            export_llm(model, CONTEXT)
        return
    Decoder(model, model.config.index_topk, calibrate=False)  # which compares it with the model
    with pytest.raises(UnsupportedError, match=f"max_context of {CONTEXT} or less"):
        export_llm(model, CONTEXT + 1)


@pytest.mark.parametrize(
    ("kind", "changes", "capacity"),
    [
        ("mpt", {"max_seq_len": 20}, 20),
        ("whisper", {"max_target_positions": 20}, 20),
        ("ministral3/scaled", {}, CONTEXT),
    ],
)
@torch.no_grad()
def test_the_context_ends_only_where_the_positions_do(kind, changes, capacity):
    assert Decoder(tiny_model(kind, **changes), CONTEXT, calibrate=False).capacity == capacity


class Smoothing(torch.nn.Module):
    """Adds so little of the earlier tokens that neither the logits nor any layer shows it."""

    def forward(self, x):
        return x + 1e-9 * x.cumsum(1)


def test_mixing_is_refused_by_its_module_whatever_the_weights():
    model = tiny_model("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = Smoothing()
    with pytest.raises(UnsupportedError, match=r"mlp.act_fn \(Smoothing\) mixes tokens.*cumsum"):
        export_llm(model, CONTEXT)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("rwkv", r"\(RwkvSelfAttention\) depends on other tokens"),
        ("minimax", "MiniMaxLightningAttention needs a cache of its own kind"),
        ("zaya", r"\(ZayaCCAProjection\) depends on other tokens"),
        ("xlnet", "it is not causal"),
        ("roberta", "does not number positions from 0"),
        ("dbrx", "(?s)capture DbrxForCausalLM: .* for expert_idx in expert_hit"),
        ("deepseek_v4", "picks or compresses keys|Compressor cannot continue from a cache"),
    ],
)
def test_other_state_is_refused_by_its_cause(kind, cause):
    model = tiny_model(kind)
    model(torch.tensor([[1, 2]]), use_cache=False)  # RWKV rescales its weights in its first call
    with pytest.raises(UnsupportedError, match=cause):
        export_llm(model, CONTEXT)


def traced(function):
    class Layer(torch.nn.Module):
        def forward(self, x, position):
            start = position.item()
            torch._check(start >= 0)
            return function(x, start)[:, -1:]

    example = torch.zeros(1, 3, 4), torch.zeros(1, dtype=torch.long)
    shapes = {1: torch.export.Dim.AUTO}, None
    return torch.export.export(Layer(), example, dynamic_shapes=shapes).graph


REFUSED = {
    "a mean": (lambda x, start: x - x.mean(1, keepdim=True), "mixes"),
    "a shift": (lambda x, start: pad(x, (0, 0, 1, -1)), "mixes"),
    "a roll": (lambda x, start: x.roll(1, 1), "mixes"),
    "a delay": (lambda x, start: torch.cat([x[:, :1], x[:, :-1]], 1), "mixes"),
    "a window": (lambda x, start: avg_pool1d(x.mT, 3, 1, 1).mT, "mixes"),
    "scores": (lambda x, start: x @ x.mT @ x, "mixes"),
    "a summary": (lambda x, start: x @ (x.mT @ x), "mixes"),
    "the last token": (lambda x, start: x + x[:, -1:], "mixes"),
    "a gather": (lambda x, start: x[:, x[0, :, 0].long()], "mixes"),
    "an index": (lambda x, start: x * torch.arange(x.shape[1])[:, None], "counts"),
    "the length": (lambda x, start: x / x.shape[1], "counts"),
    "a loop": (lambda x, start: torch.stack(x.unbind(1), 1), "loops"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_work_along_the_tokens_is_found(name):
    function, cause = REFUSED[name]
    with pytest.raises(UnsupportedError, match=cause):
        check_positions(traced(function))


def test_work_on_each_row_is_allowed():
    def rows(x, start):
        count = torch.arange(x.shape[1])
        picked = x[0][count, x[0].argmax(1)]
        flat = pad(x, (1, 1)).view(-1, 2).cumsum(1).view(1, -1, 6).roll(1, 2).softmax(-1)
        return flat * (count[None] + start)[..., None] + picked[:, None]

    check_positions(traced(rows))
