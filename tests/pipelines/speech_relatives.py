"""Tiny random relatives of T5, BART, Whisper and wav2vec2, too many for the default suite:
`pytest tests/pipelines/speech_relatives.py`."""

import pytest
from speech_models import (
    TEXT_MODELS,
    python_tokenizer,
    save_ctc_model,
    save_text_model,
    save_whisper,
    sound,
    speech_reference,
    text_reference,
)

import delegate
from delegate.export import export_pipeline

TEXTS = [" ".join("thequickbrownfoxjumpsoverthelazydog,ornot?abcde"), "z", "a b c d e , f"]
CTC_MODELS = ["hubert", "wavlm", "data2vec-audio", "unispeech-sat", "wav2vec2-conformer"]


@pytest.mark.parametrize("kind", [kind for kind in TEXT_MODELS if kind != "t5"])
def test_a_text_model_answers_as_generate_does(kind, tmp_path):
    rules = {
        "no_repeat_ngram_size": 3,
        "min_length": 48,
        "max_length": 48,
        "forced_bos_token_id": 3,
    }
    rules["encoder_no_repeat_ngram_size"] = 2 if kind == "blenderbot" else 0
    folder = save_text_model(tmp_path, kind, **rules)
    with delegate.pipeline(export_pipeline(folder, "text2text-generation")) as pipe:
        assert pipe(TEXTS) == list(map(text_reference(folder), TEXTS))
        if "t5" not in kind:
            with pytest.raises(delegate.InputError, match="has not ended after 48 tokens"):
                pipe("z", min_length=99, max_length=99)


def test_m2m100_with_its_own_tokenizer_and_languages(tmp_path):
    tokenizer, text = python_tokenizer("M2M100", tmp_path), "Parse the object's end, 日本"
    folder = save_text_model(tmp_path / "model", "m2m_100", vocabulary=400, max_length=12)
    tokenizer.save_pretrained(folder)
    french = {"forced_bos_token_id": tokenizer.get_lang_id("fr")}
    with delegate.pipeline(export_pipeline(folder, "text2text-generation")) as pipe:
        found = [pipe(text, tgt_lang="fr", src_lang=code) for code in (None, "de")]
        assert found == [text_reference(folder, src_lang=x)(text, **french) for x in ("en", "de")]
        with pytest.raises(delegate.InputError, match="no language 'elvish'"):
            pipe(text, tgt_lang="elvish")


def test_an_english_only_whisper(tmp_path):
    folder = save_whisper(tmp_path, multilingual=False, num_mel_bins=128)
    reference = speech_reference(folder)
    with delegate.pipeline(export_pipeline(folder)) as pipe:
        assert pipe(sound(1)) == pipe(sound(1), language="en") == reference(sound(1))
        options = {"return_timestamps": True, "return_language": True}
        assert pipe(sound(5), **options) == reference(sound(5), **options)
        with pytest.raises(delegate.InputError, match="transcribes English"):
            pipe(sound(1), language="de")


@pytest.mark.parametrize("kind", CTC_MODELS)
def test_a_ctc_model_transcribes_as_transformers_does(kind, tmp_path):
    folder = save_ctc_model(tmp_path, kind)
    reference = speech_reference(folder)
    with delegate.pipeline(export_pipeline(folder, "automatic-speech-recognition")) as pipe:
        for samples in (sound(0.3), sound(4)):
            assert pipe(samples) == reference(samples)
