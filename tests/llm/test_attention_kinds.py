"""Each kind of attention, from a model's own code to the fused kernel."""

import pytest
from families import CONTEXT, check_logits, tiny
from harness import dispatches
from shrinking import tiny_model

from delegate.compiler.ir.expressions import is_plain
from delegate.export import export_llm
from delegate.llm.batching import batched

ONE_BY_ONE = [(position, 1) for position in range(9)]  # past the windows of 6, on few shaders
SLIDING = ["sliding_attention"]


@pytest.mark.parametrize(
    ("kind", "changes", "caches"),
    [
        ("gpt_oss", {"num_hidden_layers": 1, "layer_types": SLIDING}, 2),
        ("llama4_text", {"moe_layers": []}, 4),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "global_head_dim": 16}, 4),
    ],
    ids=["sinks", "chunks, complex rotation and temperature", "shared caches"],
)
def test_it_matches_and_is_fused(kind, changes, caches):
    model = tiny_model(kind, **changes)
    with export_llm(model, CONTEXT, None, "fp32") as program:
        check_logits(model, program, 1e-3, ONE_BY_ONE)
        made = dispatches(program, [[[1]], [9]])
        planned = program._executor("forward").plan.segments[-1].dispatches
        assert len(program._method("forward").states) == caches
        assert batched(program, 2) is not None
    attentions = [dispatch for dispatch in made if dispatch.launch.route == "attention/decode"]
    assert len(attentions) == model.config.num_hidden_layers
    for dispatch in attentions:
        assert "mask" not in dispatch.ports and "q" in dispatch.launch.options["made"]
    for dispatch in (dispatch for dispatch in planned if "q" in dispatch.ports):
        assert is_plain(dispatch.ports["q"].expr), "a tile of keys would rotate the queries again"


def test_wide_heads_whose_products_pass_the_range_of_float16():
    model = tiny("granite", num_hidden_layers=1, head_dim=264, attention_multiplier=1e-4)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data *= 12
    attention.k_proj.weight.data = attention.q_proj.weight.data.clone()
    with export_llm(model, CONTEXT, None, "fp16") as program:
        check_logits(model, program, 1e-2, [(0, 5), (5, 1)])
