"""GGUF files become the models that they were made of, or are refused clearly."""

import json
import struct

import gguf
import pytest
import torch
import transformers as hf
from families import VOCABULARY, rope, tiny
from gguf_files import write_gguf
from harness import load
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import delegate.llm
from delegate.cli import main
from delegate.export import export_llm
from delegate.export.gguf.file import GgufFile
from delegate.export.gguf.model import model_of
from delegate.export.gguf.splitting import splitter
from delegate.export.gguf.tokenizer import stop_ids, tokenizer_of
from delegate.export.llm.experts import make_experts_quantizable
from delegate.llm.text import Text

GROUPED = {"num_key_value_heads": 2}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
QWEN = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}
GEMMA = {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
GRANITE |= {"logits_scaling": 3.0}
DELTA = GROUPED | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)["rope_parameters"]
OLMO3 = {"num_hidden_layers": 4, "sliding_window": 8, "max_position_embeddings": 256}
OLMO3["rope_parameters"] = {
    "full_attention": YARN,
    "sliding_attention": rope("default")["rope_parameters"],
}
GEMMA4 = GROUPED | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5}
GEMMA4 |= {"final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4["rope_parameters"] = {
    "full_attention": rope("proportional", partial_rotary_factor=0.25)["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
K_IS_V = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EDGE = GEMMA4 | {"hidden_size_per_layer_input": 32}
EDGE |= {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
EDGE["layer_types"] = ["sliding_attention", *GEMMA4["layer_types"] * 2]
MAMBA = GROUPED | GRANITE | {"layer_types": ["linear_attention", "full_attention"]}
MAMBA |= {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8}
DENSE_MAMBA = MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 96}
MAMBA |= EXPERTS | {"num_local_experts": 4, "shared_intermediate_size": 32}
ROTATED = rope("default") | {"position_embedding_type": "rope", "mamba_n_groups": 2}
LFM2_MOE = QWEN | {"num_hidden_layers": 3, "num_dense_layers": 1}
LFM2_MOE["layer_types"] = ["conv", "full_attention", "conv"]
MINISTRAL = GROUPED | {"head_dim": 32, "max_position_embeddings": 64}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 8, "mscale": 1.0}
# By model type, and after a slash which of its forms.
ARCHITECTURES = {
    "llama": {"attention_bias": True},
    "mixtral": {},
    "ministral3": MINISTRAL
    | rope("yarn", **STRETCHED, mscale_all_dim=0.5, llama_4_scaling_beta=0.5),
    "ministral3/unscaled": MINISTRAL | rope("yarn", **STRETCHED, llama_4_scaling_beta=0.0),
    "smollm3": GROUPED | {"num_hidden_layers": 4},
    "granite": GROUPED | GRANITE,
    "granitemoe": EXPERTS | GRANITE | {"num_local_experts": 4},
    "granitemoehybrid/dense": DENSE_MAMBA | {"tie_word_embeddings": True},
    "granitemoehybrid/dense-rotated": DENSE_MAMBA | ROTATED | {"attention_bias": True},
    "granitemoehybrid/mixture": MAMBA,
    "granitemoehybrid/mixture-rotated": MAMBA | ROTATED,
    "qwen2": {"use_sliding_window": False, "layer_types": None},
    "qwen3": {"head_dim": 32},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | QWEN | {"shared_expert_intermediate_size": 64},
    "gemma": {"tie_word_embeddings": True},
    "gemma2": GEMMA,
    "gemma3": GEMMA | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4_text/edge": EDGE,
    "gemma4_text/dense": K_IS_V,
    "gemma4_text/mixture": K_IS_V | QWEN | {"enable_moe_block": True, "top_k_experts": 2},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": None},
    "lfm2": GROUPED
    | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": LFM2_MOE,
    "olmo2": GROUPED,
    "olmo3": GROUPED | OLMO3,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}
TEXT = "Ça va? 1889 naïve words,  and\n\n<think> 你好 <｜end｜>"  # noqa: RUF001


def model_for(family, **changes):
    """Stock buffers are identities, and stock Mamba states forget at once: both hide faults."""
    if family.startswith("gemma4"):
        changes["vocab_size_per_layer_input"] = changes.get("vocab_size", VOCABULARY)
    model = tiny(family.partition("/")[0], **ARCHITECTURES[family] | changes)
    for key, weight in model.state_dict().items():
        if key.endswith(("layer_scalar", "expert_bias")):
            weight += 0.2 * torch.randn_like(weight)
        elif key.endswith(("mamba.A_log", "mamba.dt_bias")):
            weight.normal_(-1.0, 0.5)
    return model


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_architecture_is_the_model_that_was_written(family, tmp_path):
    model, tokens = model_for(family), torch.randint(300, (1, 24))
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: "Q5_0")
    read = model_of(file := GgufFile(str(path)))
    read.set_attn_implementation("eager")  # as export does: SDPA leaves out Gemma 2's soft-capping
    with torch.no_grad():
        found, expected = read(tokens).logits, model(tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.abs().max(), rtol=0)

    make_experts_quantizable(read, may_round=False)
    kept = [x for x in read.parameters() if hasattr(x, "source") and x.source.blocks]
    assert len(kept) == sum(stored.type_name == "Q5_0" for stored in file.tensors.values())


def test_gemma4_ignores_k_and_v_in_layers_that_share_a_cache(tmp_path):
    model, tokens = model_for("gemma4_text/edge"), torch.randint(300, (1, 8))
    file = GgufFile(str(write_gguf(tmp_path / "model.gguf", model, lambda name: "F32")))
    for part in ("k", "k_norm", "v"):
        file.tensors[f"blk.3.attn_{part}.weight"] = file.tensors[f"blk.0.attn_{part}.weight"]
    with torch.no_grad():
        found, expected = model_of(file)(tokens).logits, model(tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("gemma4_text/edge", "rope__dimension_count_swa", 8, "rotate only part"),
        ("gemma4_text/edge", "attention__shared_kv_layers", 1, "shared caches"),
        ("gemma4_text/edge", "attention__head_count_kv", [1, 2, 2, 2, 2], "head counts"),
        ("gemma4_text/edge", "feed_forward_length", [96, 64, 96, 192, 192], "widths"),
        ("gemma4_text/dense", "attention__sliding_window_pattern", [False, True], "last layer"),
        ("granitemoehybrid/dense", "expert_count", 4, "without a shared expert"),
        ("granitemoehybrid/dense-rotated", "rope__dimension_count", 8, "only part of each head"),
        ("lfm2_moe", "expert_gating_func", 1, "sigmoid"),
        ("ministral3", "expert_count", 4, "experts"),
        ("ministral3", "rope__scaling_beta", 0.1, "Ollama"),
    ],
)
def test_a_form_that_is_not_read_is_named(family, key, value, cause, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", model_for(family), lambda name: "F32", **{key: value})
    with pytest.raises(delegate.UnsupportedError, match=cause):
        export_llm(path)


def gemma4_tokenizer():
    """Merges over whole lines, with bytes for the characters that it lacks."""
    words, named = Tokenizer(models.BPE()), ["<pad>", "<eos>", "<bos>", "<unk>", "</s>"]
    words.normalizer = normalizers.Replace(" ", "▁")
    named += ["<|tool_response>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = ["\n\n\n", "Ça va?  some words", "words, and  words"]
    words.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=298, special_tokens=named))
    trained = json.loads(words.to_str())["model"]
    tokenizer = hf.GemmaTokenizer(trained["vocab"], [tuple(pair) for pair in trained["merges"]])
    tokenizer.add_special_tokens({"eos_token": "<turn|>"})
    return tokenizer


def test_gemma4s_tokenizer_starts_with_bos_and_has_three_stops(tmp_path):
    given = gemma4_tokenizer()
    model = model_for("gemma4_text/dense", vocab_size=len(given))
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: "F32", given, "gemma4")
    file = GgufFile(str(path))
    file.metadata["tokenizer.ggml.token_type"][1] = 1  # in published files, <eos> is plain text
    ours = tokenizer_of(file)
    assert (ids := ours.encode(f"{TEXT}<eos>")) == [2, *given.encode(TEXT), 1]
    assert ours.decode(ids, skip_special_tokens=True) == TEXT
    assert given.convert_ids_to_tokens(stop_ids(file)) == ["<eos>", "<|tool_response>", "<turn|>"]


def trained_tokenizer():
    words = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    words.pre_tokenizer, words.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=298, initial_alphabet=alphabet)
    )
    words.add_tokens(["<think>"])
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}<think>"
    end = TEXT.rpartition(" ")[2]
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, chat_template=template)


@pytest.fixture(scope="module")
def tokenizer():
    return trained_tokenizer()


@pytest.fixture(scope="module")
def written(tokenizer, tmp_path_factory):
    """A mixture, in the types of Q4_K_M."""
    settings = QWEN | {"hidden_size": 256, "norm_topk_prob": True, "vocab_size": len(tokenizer)}
    model = tiny("qwen3_moe", **settings, num_hidden_layers=2, tie_word_embeddings=True)

    def type_of(name):
        return "Q8_0" if "down" in name else "Q6_K" if "attn_v" in name else "Q4_K"

    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    return model, write_gguf(path, model, type_of, tokenizer, "smollm")


def test_named_chat_templates_are_kept(tmp_path):
    given = trained_tokenizer()
    given.chat_template = {"default": "plain", "tool_use": "with {{ tools[0].name }}"}
    model = tiny("llama", num_hidden_layers=1, vocab_size=len(given))
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: "F32", given, "smollm")
    text, messages = Text.of(tokenizer_of(GgufFile(str(path)))), [{"role": "user", "content": "a"}]
    assert text.render(messages) == "plain"
    assert text.render(messages, tools=[{"name": "clock"}]) == "with clock"


@pytest.mark.parametrize("role", ["padding", "unknown", "bos"])
def test_an_ordinary_token_that_the_file_names_stays_ordinary(written, tokenizer, role):
    file = GgufFile(str(written[1]))
    file.metadata[f"tokenizer.ggml.{role}_token_id"] = tokenizer.convert_tokens_to_ids("a")
    read, text = tokenizer_of(file), "a naïve word and a va"
    assert read.encode(text) == tokenizer.encode(text)
    assert read.decode(read.encode(text), skip_special_tokens=True) == text


def test_the_command_chats_as_the_dequantized_model(
    written, tokenizer, tmp_path, monkeypatch, capsys
):
    model, path = written
    monkeypatch.setattr("delegate.cli.chat.cache_folder", lambda: tmp_path / "delegate")
    command = ["chat", str(path), "--precision", "fp32", "--max-context", "32"]
    assert main([*command, "--prompt", "va", "--max-new-tokens", "3"]) == 0
    prompt = torch.tensor([tokenizer.encode(f"va{tokenizer.eos_token}<think>")])
    reply = model.generate(prompt, max_new_tokens=3, do_sample=False)[0, prompt.shape[1] :]
    assert capsys.readouterr().out.strip() == tokenizer.decode(reply).strip()

    (kept,) = (tmp_path / "delegate" / "models").iterdir()
    # On a GPU with many cores, the cost model takes tiles for experts as narrow as these.
    with load(kept.read_bytes(), routes=["quantized/vector"]) as program:
        call = [prompt.numpy()[:, :1], torch.zeros(1).long().numpy()]
        expected = model(prompt[:, :1]).logits[0].detach()
        found = torch.from_numpy(delegate.run(program, call)[0])
        torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max(), rtol=0)
        routes = [dispatch.route for dispatch in program.profile(call).dispatches]
    assert routes.count("quantized/vector") == 2 * 4 + 1 and len(routes) <= 2 * 10 + 3

    # An export in the folder of earlier versions is found, and needs no exporter.
    monkeypatch.setattr("delegate.cli.chat.cache_folder", lambda: tmp_path / "elsewhere")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("delegate.export.export_llm", None)
    monkeypatch.setattr("sys.stdin", None)
    assert main(command) == 0


def test_a_byte_level_tokenizer_gives_the_same_tokens(written, tokenizer):
    ours = tokenizer_of(GgufFile(str(written[1])))
    assert (ids := ours.encode(TEXT)) == tokenizer.encode(TEXT)
    assert ours.decode(ids, skip_special_tokens=True) == TEXT.removesuffix(tokenizer.eos_token)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("llama-bpe", "I|'M| camelCase|:| |123|45| cafe|\u0301| ?\n|/a"),
        ("qwen2", "I|'M| camelCase|:| |1|2|3|4|5| cafe|\u0301| ?\n|/a"),
        ("qwen35", "I|'M| camelCase|:| |1|2|3|4|5| cafe\u0301| ?\n|/a"),
        ("tekken", "I|'M| camel|Case|:| |1|2|3|4|5| cafe\u0301| ?\n/|a"),
        ("gpt-4o", "I'M| camel|Case|:| |123|45| cafe\u0301| ?\n/|a"),
    ],
)
def test_each_rule_cuts_text_into_its_words(rule, words):
    found = splitter(rule).pre_tokenize_str(text := words.replace("|", ""))
    assert "|".join(text[slice(*span)] for _, span in found) == words


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(written):
    file, pieces = GgufFile(str(written[1])), ["▁", "a", "b", "▁a", "ab"]
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    described = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6, 6, *[1] * 5]}
    described["scores"] = [*[0.0] * 5, -9.0, -9.0, -9.0, -2.0, -1.0]
    file.metadata = {f"tokenizer.ggml.{key}": value for key, value in described.items()}
    tokenizer = tokenizer_of(file)
    assert (ids := tokenizer.encode("ab aé")) == [1, 5, 9, 8, 3, 4]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab aé"


def test_phi3s_special_tokens_swallow_the_spaces_after_them(written):
    file, tokens = GgufFile(str(written[1])), ["<unk>", "<s>", "</s>", "<|user|>", "▁", "a", "▁a"]
    described = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 3, 1, 1, 1]}
    file.metadata = {f"tokenizer.ggml.{key}": value for key, value in described.items()}
    file.metadata["general.architecture"] = "phi3"
    assert tokenizer_of(file).encode("<|user|>\na</s> a<s> a") == [1, 3, 6, 2, 6, 1, 4, 6]


def _with_nan_scale(content, path):
    start = gguf.GGUFReader(path).tensors[0].data_offset
    return content[:start] + b"\xff\x7f" + content[start + 2 :]


def _with_endless_array(content, path):
    start = content.index(b"ggml.token_type") + len("ggml.token_type") + 8
    return content[:start] + struct.pack("<Q", 2**60) + content[start + 8 :]


DAMAGES = {
    "is empty": lambda content, path: b"",
    "Git LFS": lambda content, path: b"version https://git-lfs.github.com/spec/v1",
    "cut short": lambda content, path: content[:900],
    "should have at least": lambda content, path: content[:-100],
    "not finite": _with_nan_scale,
    "an array": _with_endless_array,
    "lacks the tensor blk.1.attn_k": lambda content, path: content.replace(
        b"1.attn_k.", b"1.attn_x."
    ),
    "lacks qwen3moe.block_count": lambda content, path: content.replace(
        b"block_count", b"block_xxxxx"
    ),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_file_is_a_clear_error(cause, written, tmp_path):
    path = written[1]
    (tmp_path / "bad.gguf").write_bytes(DAMAGES[cause](path.read_bytes(), path))
    with pytest.raises(delegate.FormatError, match=f"bad.gguf .*{cause}"):
        export_llm(tmp_path / "bad.gguf")


def test_what_is_not_read_is_named(tmp_path):
    model, path = tiny("llama", num_hidden_layers=1), tmp_path / "model.gguf"
    with pytest.raises(delegate.UnsupportedError, match=r"Q5_1 \(as in blk.0.ffn_up.weight\)"):
        export_llm(write_gguf(path, model, lambda name: "Q5_1" if "up" in name else "F16"))
    write_gguf(path, model, lambda name: "BF16", attention__max_alibi_bias=8.0)
    with pytest.warns(UserWarning, match="not applied: llama.attention.max_alibi_bias"):
        model_of(GgufFile(str(path)))
    file = GgufFile(str(path))
    file.metadata["tokenizer.ggml.suppress_tokens"] = [5]
    with pytest.warns(UserWarning, match="not applied: .*suppress_tokens"):
        model_of(file)
    file.tensors["v.patch_embd.weight"] = file.tensors["token_embd.weight"]
    with pytest.raises(delegate.UnsupportedError, match="a vision or audio encoder"):
        model_of(file)
    with pytest.raises(delegate.UnsupportedError, match="not a causal model"):
        export_llm(write_gguf(path, model, lambda name: "BF16", attention__causal=False))
    path.write_bytes(path.read_bytes().replace(b"llama", b"bloom"))
    with pytest.raises(delegate.UnsupportedError, match="the architecture 'bloom'"):
        export_llm(path)
