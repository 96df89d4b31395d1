"""Reading folders lazily, merging adapters and rearranging experts change no result."""

import json
import shutil

import peft
import pytest
import torch
from families import tiny
from torch.utils._python_dispatch import TorchDispatchMode

import delegate
from delegate.export import export_llm
from delegate.export.lazy import LazyWeight
from delegate.export.llm.experts import QuantizableExperts, make_experts_quantizable
from delegate.export.llm.sources import load
from delegate.schema.content import read

TOKENS = torch.arange(1, 290, 29)[None]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}


def assert_same_logits(found, expected):
    with torch.no_grad():
        logits, wanted = found(input_ids=TOKENS).logits, expected(input_ids=TOKENS).logits
    torch.testing.assert_close(logits, wanted, atol=1e-4 * wanted.abs().max(), rtol=0)


class Largest(TorchDispatchMode):
    """Notes the most elements in a new float32 tensor that has memory."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.dtype == torch.float32 and result.is_cpu:
            self.elements = max(self.elements, result.numel())
        return result


def test_a_folder_gives_the_same_file_as_its_model_in_memory(tmp_path):
    settings = {"num_hidden_layers": 1, "vocab_size": 40_000, "tie_word_embeddings": True}
    model = tiny("mixtral", **settings).bfloat16()
    model.generation_config.top_k, model.generation_config.do_sample = 7, True
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    lazy = load(tmp_path, None).checkpoint.model
    assert all(isinstance(w, LazyWeight) for w in lazy.parameters() if w.dim() > 1)
    with Largest() as largest, torch.no_grad():
        lazy(TOKENS)
    assert largest.elements < lazy.lm_head.weight.numel() / 2
    model = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    assert read(export_llm(tmp_path, 16)._content) == read(export_llm(model, 16)._content)


def test_a_full_disk_is_noticed_before_the_work(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: usage)
    monkeypatch.setattr("delegate.export.llm.api.capture", None)
    with pytest.raises(OSError, match=r"GB of disk space.*TMPDIR"):
        export_llm(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPTQ", {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
        ("AWQ", {"quantization_config": {"quant_method": "awq", "bits": 4}}),
        ("MLX", {"quantization": {"group_size": 64, "bits": 4}}),
    ],
)
def test_other_libraries_checkpoints_get_one_line(name, settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **settings}))
    with pytest.raises(delegate.UnsupportedError, match=f"^.* {name}, .*GGUF file of it, instead$"):
        export_llm(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=["lora", "dora", "a whole layer", "a tied embedding"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_merged_into_a_copy(options, tmp_path):
    base = tiny("llama", num_hidden_layers=1, tie_word_embeddings="target_modules" in options)
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    options = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for weight in model.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    before = {name: x.clone() for name, x in model.state_dict().items()}
    for source in (model, tmp_path / "adapter"):
        merged = load(source, None).checkpoint.model
        assert not any("lora" in name for name in merged.state_dict())
        assert_same_logits(merged, model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_adapters_that_cannot_be_merged_are_refused(tmp_path):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(delegate.UnsupportedError, match="PROMPT_TUNING"):
        export_llm(peft.get_peft_model(tiny("llama"), tuning))
    peft.LoraConfig(base_model_name_or_path=str(tmp_path / "gone")).save_pretrained(tmp_path)
    with pytest.raises(delegate.InputError, match="gone', which cannot be found"):
        export_llm(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
def test_rearranged_experts_give_the_same_logits(family):
    model = tiny(family, **EXPERTS, head_dim=16, intermediate_size_mlp=64)
    for name, weight in model.named_parameters():
        weight.data += 0.2 * ("bias" in name) * torch.randn_like(weight)
    twin = load(model, None).checkpoint.model
    make_experts_quantizable(twin, may_round=True)
    assert sum(isinstance(module, QuantizableExperts) for module in twin.modules()) == 2
    assert_same_logits(twin, model)
