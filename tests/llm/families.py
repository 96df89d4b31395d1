"""Tiny random models of each family, and their comparison with transformers.

`python tests/llm/families.py [NAME ...]` checks them all, or the named ones. A name that is no
family is a pretrained model, which is downloaded.
"""

import sys
import time

import numpy as np
import torch
import transformers as hf

import delegate.llm
from delegate.export import export_llm

CONTEXT = 48
VOCABULARY = 300
# Starts and lengths, up to the last position and back to the first.
CALLS = [(0, 11), (11, 1), (12, 12), (24, 12), (36, 11), (47, 1), (4, 2), (0, 1)]
LONG_CONTEXT = 420  # enough for the keys to be split
LONG_CALLS = [(0, 140), (140, 1), (141, 270), (411, 1), (412, 3), (20, 13)]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "vocab_size": VOCABULARY, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2}
GEMMA = GROUPED | {"head_dim": 16, "tie_word_embeddings": False}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": (
        "llama",
        GROUPED | rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED),
    ),
    "llama-dynamic": ("llama", rope("dynamic", factor=2.0) | {"max_position_embeddings": CONTEXT}),
    "qwen2": ("qwen2", GROUPED | MIXED | {"use_sliding_window": True}),
    "qwen3": (
        "qwen3",
        GROUPED | {"head_dim": 24, "max_position_embeddings": 64} | rope("yarn", **STRETCHED),
    ),
    "mistral": ("mistral", GROUPED | {"sliding_window": 5}),
    "phi3": ("phi3", GROUPED | {"sliding_window": 7, "partial_rotary_factor": 0.5}),
    "phi3-longrope": (
        "phi3",
        rope("longrope", **LONG) | {"original_max_position_embeddings": CONTEXT},
    ),
    "gemma": ("gemma", GEMMA | {"num_key_value_heads": 1, "head_dim": 256}),
    "gemma2": (
        "gemma2",
        GEMMA | MIXED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": ("gemma3_text", GEMMA | MIXED),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def tiny(name, **changes):
    kind, settings = FAMILIES.get(name, (name, {}))
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES | settings | changes)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.dim() == 1:  # norms and biases start as identities, which would hide faults
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def on_the_grid(model):
    """Gives the matrices values that int4 holds exactly, so the model is its own reference."""
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.dim() == 2:
            _round(weight.data.t() if isinstance(module, hf.Conv1D) else weight.data)
        is_transposed = getattr(module, "is_transposed", "Llama4" in type(module).__name__)
        for name, experts in module.named_parameters(recurse=False):
            if experts.dim() == 3 and name.endswith("_proj"):
                _round(experts.data.mT if is_transposed else experts.data)
    return model


def _round(rows):
    rows.copy_(torch.randint_like(rows, -7, 8) / 32)
    rows[..., ::32] = -8 / 32


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "pad_token_id": 0}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens[0, len(prompt) :].tolist()


def check_logits(model, program, tolerance, calls=CALLS):
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, max(map(sum, calls))))
    with torch.no_grad():
        expected = model(torch.from_numpy(tokens), use_cache=False).logits.numpy()
    for start, count in calls:
        (found,) = delegate.run(program, [tokens[:, start : start + count], np.array([start])])
        wanted = expected[:, start + count - 1]
        assert (found.shape, found.dtype) == (wanted.shape, np.float32)
        assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max(), (start, count)


def check_family(name):
    model = tiny(name)
    with delegate.llm.load(export_llm(model, CONTEXT, None, "fp32")) as llm:
        check_logits(model, llm.program, 1e-3)
        prompt = [1, 15, 7, 200, 31]
        assert list(llm.generate(prompt, 12)) == greedy(model, prompt, 12)
    if model.config.max_position_embeddings >= LONG_CONTEXT and "longrope" not in name:
        with export_llm(on_the_grid(model), LONG_CONTEXT, "int4", "fp32") as program:
            check_logits(model, program, 1e-3, LONG_CALLS)


def check_pretrained(name, count=16):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    text = "What is the capital of France?"
    messages = [{"role": "user", "content": text}]
    with delegate.llm.load(export_llm(model, 128, None, "fp32")) as llm:
        if tokenizer.chat_template:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                "input_ids"
            ]
            reply = llm.chat(messages, max_new_tokens=count)
        else:
            prompt, reply = tokenizer.encode(text), llm.complete(text, max_new_tokens=count)
        expected = greedy(model, prompt, count)
        assert list(llm.generate(prompt, len(expected), stop_ids=())) == expected
        assert "".join(reply) == tokenizer.decode(expected, skip_special_tokens=True)


if __name__ == "__main__":
    failures = 0
    for name in sys.argv[1:] or FAMILIES:
        began = time.perf_counter()
        try:
            (check_family if name in FAMILIES else check_pretrained)(name)
            print(f"{name}: matches ({time.perf_counter() - began:.0f} s)", flush=True)
        except Exception as error:
            failures += 1
            print(f"{name}: FAILED: {error!r}", flush=True)
    sys.exit(failures > 0)
