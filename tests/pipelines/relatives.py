"""Small random models of each task: `scripts/test tests/pipelines/relatives.py`."""

import json

import pytest
import stand_ins
import torch
import transformers as hf
from references import TEXTS, assert_close, compare
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from stand_ins import SIZES
from tiny_models import DETECTORS, IMAGE_CLASSIFIERS, RESNET, TEXT_MODELS, save_text_model

import delegate
from delegate.cli import main
from delegate.compiler.printer import text_of
from delegate.export import export_pipeline


def exported(folder, task=None):
    return delegate.pipeline(export_pipeline(folder, task, fallback=False))


@pytest.mark.parametrize("kind", ["roberta", "mpnet", "modernbert", "t5", "qwen3", "gpt2"])
def test_embedding_backbones(kind, tmp_path):
    save_text_model(tmp_path / "base", kind, hf.AutoModel)
    transformer = modules.Transformer(str(tmp_path / "base"), max_seq_length=40)
    pooling = modules.Pooling(32, ("lasttoken", "mean"))
    SentenceTransformer(modules=[transformer, pooling], device="cpu").save(str(tmp_path / "model"))
    compare(pipe := exported(tmp_path / "model"), tmp_path / "model")
    assert "aten.log." not in text_of(pipe.program._method("embed")), "buckets need a table"


def test_a_causal_backbone_embeds_and_still_predicts_tokens(tmp_path, capsys):
    stand_ins.save_embedder(tmp_path)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**stand_ins.SIZES))
    model.save_pretrained(tmp_path)
    pooling = {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True}
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    stand_ins.word_pieces(padding_side="left").save_pretrained(tmp_path)
    assert main(["export", str(tmp_path), "-o", str(tmp_path / "a.pte"), "--max-context", "9"]) == 0
    assert "Task: sentence-embedding" in capsys.readouterr().out
    compare(delegate.pipeline(tmp_path / "a.pte"), tmp_path)
    (logits,) = delegate.run(tmp_path / "a.pte", [[[7, 8, 9]], [0]])
    assert_close(logits, model(torch.tensor([[7, 8, 9]])).logits[:, -1].detach())


def test_a_plain_checkpoint_embeds_when_asked(tmp_path):
    save_text_model(tmp_path, "bert", hf.AutoModelForMaskedLM)
    compare(exported(tmp_path, "sentence-embedding"), tmp_path)


def test_an_embedder_that_lowers_its_text(tmp_path):
    stand_ins.save_embedder(tmp_path)
    stand_ins.word_pieces(do_lower_case=False).save_pretrained(tmp_path)
    settings = {"max_seq_length": 20, "do_lower_case": True}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))
    compare(exported(tmp_path), tmp_path)


def test_an_embedder_in_memory_with_a_chat_template(tmp_path):
    stand_ins.save_chat_model(tmp_path / "base")
    model = SentenceTransformer(str(tmp_path / "base"), prompts={"query": "Find it"}, device="cpu")
    model.tokenizer.pad_token, model.max_seq_length = "!", 50
    model.save(str(tmp_path / "model"))
    pipe = exported(model)
    compare(pipe, tmp_path / "model")
    compare(pipe, tmp_path / "model", prompt_name="query")


def test_a_language_model_ranks_by_yes_and_no(tmp_path):
    save_text_model(tmp_path / "base", "qwen3", hf.AutoModelForCausalLM)
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}answer:"
    model = CrossEncoder(
        str(tmp_path / "base"), processor_kwargs={"chat_template": template}, device="cpu"
    )
    model.save(str(tmp_path / "model"))
    compare(exported(tmp_path / "model"), tmp_path / "model")


@pytest.mark.parametrize("labels", [1, 3])
def test_a_saved_cross_encoder(labels, tmp_path):
    save_text_model(tmp_path / "base", "roberta", hf.AutoModelForSequenceClassification, labels)
    model = CrossEncoder(
        str(tmp_path / "base"), max_length=30, activation_fn=torch.nn.Tanh(), device="cpu"
    )
    model.save(str(tmp_path / "model"))
    compare(exported(tmp_path / "model"), tmp_path / "model")


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_text_classifiers(kind, tmp_path):
    save_text_model(tmp_path, kind, hf.AutoModelForSequenceClassification, 3)
    compare(delegate.pipeline(export_pipeline(tmp_path)), tmp_path, top_k=None)


@pytest.mark.parametrize("name", IMAGE_CLASSIFIERS)
def test_image_classifiers(name, tmp_path):
    IMAGE_CLASSIFIERS[name](tmp_path)
    compare(exported(tmp_path), tmp_path, function_to_apply="none")


@pytest.mark.parametrize("name", DETECTORS)
def test_detectors(name, tmp_path):
    DETECTORS[name](tmp_path)
    compare(exported(tmp_path), tmp_path, threshold=0.05)


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"weights": "int8"}])
def test_smaller_files(options, tmp_path):
    stand_ins.save_embedder(tmp_path)
    pipe = delegate.pipeline(export_pipeline(tmp_path, **options))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(pipe(TEXTS), expected, 3e-2)


@pytest.mark.parametrize(
    "config",
    [
        hf.ConvNextConfig(**RESNET, num_stages=2, image_size=32),
        hf.Dinov2Config(**SIZES, image_size=32, patch_size=4),
        hf.Dinov2WithRegistersConfig(**SIZES, image_size=32, patch_size=4),
        hf.SwinConfig(embed_dim=8, depths=[2], num_heads=[2], window_size=4, image_size=32),
    ],
    ids=lambda config: config.model_type,
)
def test_forward_keeps_other_sizes(config):
    model = hf.AutoModel.from_config(config).eval()
    with pytest.warns(UserWarning, match="only `forward`"):
        program = export_pipeline(model)
    for x in (torch.randn(1, 3, 32, 32), torch.randn(2, 3, 48, 64), torch.randn(1, 3, 16, 64)):
        assert_close(program(pixel_values=x).pooler_output, model(x).pooler_output.detach())


def test_forward_takes_the_image_size_of_a_vision_tower():
    """As in TrOCR, whose task we lack."""
    encoder = hf.ViTConfig(**SIZES, image_size=24, patch_size=8)
    decoder = hf.TrOCRConfig(**SIZES, decoder_layers=1, decoder_ffn_dim=32, init_std=0.3)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = hf.VisionEncoderDecoderModel(config).eval()
    with pytest.warns(UserWarning, match="no supported task fits VisionEncoderDecoderModel"):
        program = export_pipeline(model)
    inputs = {
        "pixel_values": torch.randn(1, 3, 24, 24),
        "decoder_input_ids": torch.tensor([[5, 6]]),
    }
    assert_close(program(**inputs).logits, model(**inputs).logits.detach())
