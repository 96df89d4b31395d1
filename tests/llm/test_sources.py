"""Reading folders lazily, merging adapters and rearranging experts change no result."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers as hf
from families import SIZES, tiny
from safetensors.torch import save_file
from shrinking import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import delegate
from delegate.cli import main
from delegate.export import export_llm, spool
from delegate.export.lazy import LazyWeight, Source
from delegate.export.llm.experts import QuantizableExperts, StackedLinear, make_experts_quantizable
from delegate.export.llm.sources import load
from delegate.export.pretrained import Pretrained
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


def test_a_folder_gives_the_same_file_as_its_model_in_memory(tmp_path, capsys):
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
    from_folder = export_llm(tmp_path, 16, progress=True)
    assert re.search("Tracing.*Quantizing.*Writing", capsys.readouterr().err, re.DOTALL)
    assert read(from_folder._content) == read(export_llm(model, 16)._content)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight[1].zero_(),
        lambda weight: weight.data[1].zero_(),
        lambda weight: weight.__setitem__((1, 2), 0.0),
        lambda weight: weight[:, 1].zero_(),
        lambda weight: weight.view(-1).zero_(),
        lambda weight: weight.unbind()[1].zero_(),
        lambda weight: weight.diagonal().zero_(),
        lambda weight: torch.neg(torch.ones(3, 4), out=weight),
        lambda weight: torch._foreach_zero_([weight]),
    ],
)
def test_no_write_to_a_lazy_weight_is_lost_or_reaches_its_source(write):
    stored = torch.arange(1.0, 13.0).view(3, 4)
    weight = LazyWeight.of(stored)
    with pytest.raises(delegate.UnsupportedError, match="cannot be written"):
        write(weight)
    assert stored.all() and weight[1, 2].item() == 7 and weight.permute(1, 0)[:, 1].equal(stored[1])


@pytest.mark.parametrize(
    "copy",
    [
        lambda weight, x: torch.cat([weight[0].expand(2, 4), x]),
        lambda weight, x: torch.cat([weight.view(-1, 4), x.double()]),
        lambda weight, x: torch.stack([weight[0], x[0]]),
        lambda weight, x: weight[0].expand(2, 4).contiguous(),
        lambda weight, x: weight.permute(1, 0).reshape(-1),
        lambda weight, x: weight[0].to(copy=True),
        lambda weight, x: torch.tensor(weight[0].tolist()),
    ],
)
def test_a_copy_of_a_lazy_weights_view_is_an_ordinary_tensor(copy):
    stored, x = torch.arange(1.0, 13.0).view(3, 4), torch.ones(2, 4)
    found, expected = copy(LazyWeight.of(stored), x), copy(stored, x)
    x.zero_()
    torch.testing.assert_close(found.neg_(), -expected)
    assert (stored > 0).all()


def test_a_write_during_loading_is_kept(tmp_path):
    tiny_model("youtu").bfloat16().save_pretrained(tmp_path)  # loading zeroes its padding row
    weight = load(tmp_path, None).checkpoint.model.get_input_embeddings().weight
    assert weight[1].all() and not weight[0].any()


def test_a_model_that_writes_to_its_weights_is_left_as_it_is():
    model = tiny("llama", num_hidden_layers=1)
    before = model.lm_head.weight.clone()

    def halve(head, _):  # RWKV rescales its layers in this way
        head.weight.data[1].div_(2)

    model.lm_head.register_forward_pre_hook(halve)
    with pytest.raises(delegate.UnsupportedError, match="writes to its weights"):
        export_llm(model)
    assert model.lm_head.weight.equal(before)


def refusal(folder, capsys):
    """The one line with which `delegate export` fails. It must leave no file."""
    before, _ = sorted(folder.iterdir()), capsys.readouterr()
    assert main(["export", str(folder), "-o", str(folder / "model.pte")]) == 1
    assert sorted(folder.iterdir()) == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("is_output", [False, True])
def test_a_full_disk_is_noticed_before_the_work(is_output, tmp_path, monkeypatch, capsys):
    tiny("llama").save_pretrained(tmp_path)
    usage, full = shutil.disk_usage(tmp_path), str(tmp_path) if is_output else spool.folder()
    monkeypatch.setattr(
        "shutil.disk_usage", lambda place: usage._replace(free=1000) if place == full else usage
    )
    monkeypatch.setattr("delegate.export.llm.api.capture", None)
    line = refusal(tmp_path, capsys)
    assert line.startswith(f"error: {full}: export needs") and ("TMPDIR" in line) != is_output


def test_mxfp4_experts_stay_in_their_file(tmp_path):
    model = tiny("gpt_oss", **EXPERTS, head_dim=16)
    weights = model.state_dict()
    for key in [key for key in weights if key.endswith(("up_proj", "down_proj"))]:
        count, inputs, outputs = (weight := weights.pop(key)).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
        weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    save_file(weights, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    lazy = load(tmp_path, None).checkpoint.model
    assert all(isinstance(w, LazyWeight) for w in lazy.parameters() if w.dim() > 1)
    make_experts_quantizable(lazy, may_round=True)
    assert_same_logits(lazy, model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPTQ", {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
        ("AWQ", {"quantization_config": {"quant_method": "awq", "bits": 4}}),
        ("MLX", {"quantization": {"group_size": 64, "bits": 4}}),
        ("modelopt", {"quantization_config": {"quant_method": "modelopt"}}),
        ("hqq", {"quantization_config": {"quant_method": "hqq"}}),
        ("GPTQ or AWQ", {}),
    ],
)
def test_other_libraries_checkpoints_get_one_line(name, settings, tmp_path, capsys):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES, **settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    packed = {"model.layers.0.mlp.up_proj.qweight": torch.zeros(8, 96, dtype=torch.int32)}
    save_file(packed, tmp_path / "model.safetensors")
    assert re.search(f"quantized with {name}.*GGUF file of it, instead$", refusal(tmp_path, capsys))


def test_a_folder_of_gguf_files_names_one(tmp_path, capsys):
    (tmp_path / "model.Q8_0.gguf").touch()
    assert refusal(tmp_path, capsys).endswith(f"such as {tmp_path / 'model.Q8_0.gguf'}")


def test_a_language_model_inside_a_multimodal_one_is_recognised(tmp_path):
    for architecture, expected in (("ConditionalGeneration", True), ("TokenClassification", False)):
        config = {"model_type": "qwen3_5", "architectures": [f"Qwen3_5For{architecture}"]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert Pretrained(str(tmp_path)).is_language_model == expected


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


@pytest.mark.parametrize("is_disabled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_is_merged_already_stays_so(is_disabled, dtype):
    base = tiny("llama", num_hidden_layers=1, tie_word_embeddings=True).to(dtype)
    lora = peft.LoraConfig(r=4, target_modules=["v_proj", "embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    model.merge_adapter()
    if is_disabled:
        model.disable_adapter_layers()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    merged = load(model, None).checkpoint.model
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert_same_logits(merged, model.float())


def test_a_multimodal_model_keeps_its_tied_head_and_its_adapter(tmp_path):
    text = SIZES | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text |= {"num_key_value_heads": 2, "head_dim": 32}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
    config = hf.Qwen3_5Config(
        text_config=text, vision_config=vision | {"num_heads": 2}, tie_word_embeddings=True
    )
    base = hf.AutoModelForImageTextToText.from_config(config).eval()
    base.save_pretrained(tmp_path / "base")
    assert_same_logits(load(tmp_path / "base", None).checkpoint.model, base)
    base.name_or_path = str(tmp_path / "base")
    lora = peft.LoraConfig(target_modules=["v_proj", "qkv"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(load(tmp_path / "adapter", None).checkpoint.model, model)


@pytest.mark.parametrize(("base_layers", "adapted_layers"), [(1, 2), (2, 1)])
def test_an_adapter_of_another_model_is_refused(base_layers, adapted_layers, tmp_path):
    tiny("llama", num_hidden_layers=base_layers).save_pretrained(tmp_path / "base")
    other = tiny("llama", num_hidden_layers=adapted_layers)
    other.name_or_path = str(tmp_path / "base")
    peft.get_peft_model(other, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(delegate.InputError, match=r"does not fit .*layers\.1\."):
        export_llm(tmp_path / "adapter")


def test_an_adapter_for_another_revision_needs_its_base_in_a_folder(tmp_path):
    peft.LoraConfig(base_model_name_or_path="some/model", revision="v2").save_pretrained(tmp_path)
    with pytest.raises(delegate.InputError, match="for revision v2 of some/model"):
        export_llm(tmp_path)
    base = tiny("llama", num_hidden_layers=1)
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    model = peft.get_peft_model(
        base, peft.LoraConfig(init_lora_weights=False), revision="v2"
    ).eval()
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert_same_logits(load(tmp_path, None).checkpoint.model, model)
    (tmp_path / "adapter_model.bin").unlink()
    with pytest.raises(delegate.InputError, match="has no weights"):
        export_llm(tmp_path)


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


def test_a_mixture_reads_only_the_experts_that_have_tokens():
    stack, x, read = torch.randn(4, 8, 12), torch.randn(5, 12), []
    lazy = LazyWeight(Source(stack.shape, lambda rows: read.append(rows) or stack[rows]))
    offs = torch.tensor([2, 2, 2, 5], dtype=torch.int32)
    found, expected = (torch.nn.functional.grouped_mm(x, w.mT, offs=offs) for w in (lazy, stack))
    torch.testing.assert_close(found, expected)
    ids = torch.tensor([[0], [0], [3], [3], [3]])
    torch.testing.assert_close(StackedLinear(lazy)(x, ids, summed=True), expected)
    assert read == [slice(0, 1), slice(3, 4)] * 2
