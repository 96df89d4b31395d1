"""`delegate export`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import delegate

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 40,
    "initializer_range": 0.2,
}


def test_a_saved_program(command, scorer):
    assert "Wrote full.pte" in command.text("export", scorer.pt2, "-o", "full.pte")
    x, shift = torch.randn(9, 32), torch.randn(40)
    with delegate.load("full.pte") as program:
        found = program(x, shift, 2)["scores"]
    np.testing.assert_allclose(found, scorer.model(x, shift, 2)["scores"], atol=1e-4)

    options = ["--weights", "int8", "--precision", "fp16", "--no-fallback"]
    report = command.json("export", scorer.pt2, "-o", "small.pte", *options)
    assert report["methods"][0]["precision"] == "fp16"
    assert command.json("inspect", "small.pte")["weight_bytes"]["int8"] == 32 * 40


def test_a_transformers_model_keeps_its_head_and_takes_other_sizes(command):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL)).eval()
    model.save_pretrained("bert")
    command.run("export", "./bert", "-o", "bert.pte")
    inputs = {
        "input_ids": torch.randint(50, (1, 7)),
        "attention_mask": (torch.arange(7) < 5).long()[None],
        "token_type_ids": (torch.arange(7) > 2).long()[None],
    }
    with delegate.load("bert.pte") as program:
        found = program(**inputs).logits
    np.testing.assert_allclose(found, model(**inputs).logits.detach(), atol=1e-4)


def test_a_language_model_gets_a_cache(command):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).save_pretrained("llama")
    assert warnings_of(command, "./llama", "--max-context", 24, "--weights", "float") == []
    text = command.text("inspect", "model.pte")
    assert ["get_max_context_len", "24"] in map(str.split, text.splitlines())
    assert "of state" in text and "int8" not in text


def save_without(model, folder, *names):
    kept = {key: x for key, x in model.state_dict().items() if not key.startswith(names)}
    model.save_pretrained(folder, state_dict=kept)


def warnings_of(command, *arguments):
    lines = command.run("export", *arguments, "-o", "model.pte").err.splitlines()
    return [line for line in lines if line.startswith("warning: ")]


def test_missing_weights_draw_a_warning_if_the_graph_reads_them(command):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL))
    save_without(model, "headless", "classifier")
    (warning,) = warnings_of(command, "./headless")
    assert "missing" in warning and "classifier.bias, classifier.weight" in warning

    config = transformers.ViTConfig(**SMALL, image_size=8, patch_size=4)
    save_without(transformers.ViTForMaskedImageModeling(config), "vit", "vit.embeddings.mask_token")
    assert warnings_of(command, "./vit") == []


def test_a_language_model_warns_of_missing_weights_and_of_its_vision_tower(command):
    vision = {**SMALL, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config={**SMALL, "head_dim": 16, "num_key_value_heads": 1},
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    save_without(model, "gemma", "model.language_model.norm", "model.multi_modal_projector")
    missing, tower = warnings_of(command, "./gemma", "--max-context", 16)
    assert missing.endswith("language_model.norm.weight") and "projector" not in missing
    assert "vision tower" in tower


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pt2 -o a.pte", "absent.pt2: No such file"),
        ("./absent -o a.pte", "./absent: No such file"),
        ("notes.pt2 -o a.pte", "not a file that torch.export.save wrote"),
        ("weights.pt -o a.pte", "not a file that torch.export.save wrote"),
        ("./empty -o a.pte", "transformers cannot load ./empty"),
        ("good.pt2 -o absent/a.pte", "in a folder that exists"),
        ("good.pt2 -o good.pt2", "is the model itself"),
        ("good.pt2 -o a.pte --max-context 8", "is for causal language models"),
    ],
)
def test_bad_sources(command, scorer, arguments, message):
    Path("notes.pt2").write_text("not a model")
    Path("empty").mkdir()
    Path("good.pt2").write_bytes(scorer.pt2.read_bytes())
    torch.save(scorer.model.state_dict(), "weights.pt")
    assert message in command.error("export", *arguments.split())
    assert not Path("a.pte").exists()
