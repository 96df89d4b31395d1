"""Tiny random encoder-decoder and speech models, saved as a download would be."""

import io
import json
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

RATE = 16000
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 2}
T5 |= {"decoder_start_token_id": 0, "relative_attention_max_distance": 32}
BART = {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1, "bos_token_id": 3}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
POSITIONS = {"max_position_embeddings": 48}
TEXT_MODELS = {
    "t5": T5,
    "mt5": T5,
    "umt5": T5,
    "bart": BART | POSITIONS | {"decoder_layers": 2},
    **dict.fromkeys(
        ("mbart", "marian", "pegasus", "m2m_100", "blenderbot", "mvp"), BART | POSITIONS
    ),
    **dict.fromkeys(("plbart", "blenderbot-small"), BART | POSITIONS),
}
LINES = [x for x in Path(json.decoder.__file__).read_text().splitlines() if x.strip()]
WORDS = ["<pad>", "</s>", "<unk>", "<s>", ".", ",", "?", *"abcdefghijklmnopqrstuvwxyz"]


def save_text_model(folder, kind="t5", vocabulary=None, **generation):
    torch.manual_seed(0)
    sizes = {"vocab_size": vocabulary or len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
    model = hf.AutoModelForSeq2SeqLM.from_config(
        hf.AutoConfig.for_model(kind, **TEXT_MODELS[kind], **sizes)
    )
    # An untrained model with tied embeddings would only repeat the token that it is given.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:
                weight.normal_(0, 3 if "relative" in name else 1 if "weight" in name else 0.1)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    if vocabulary:  # the caller has a tokenizer
        return str(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    special = dict(zip(("pad_token", "eos_token", "unk_token", "bos_token"), WORDS))
    hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        clean_up_tokenization_spaces=True,
        model_max_length=16,
        **special,
    ).save_pretrained(folder)
    return str(folder)


def text_reference(folder, **tokenizer_options):
    """Greedy `generate`, decoded."""
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, **tokenizer_options)

    def answer(text, truncation=False, **options):
        inputs = tokenizer(text, return_tensors="pt", truncation=truncation)
        tokens = model.generate(**inputs, num_beams=1, do_sample=False, **options)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    return answer


def pieces(path, lines, kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=250,
        model_type=kind,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(str(path)).id_to_piece(list(range(3, 250)))


def python_tokenizer(kind, folder):
    """As in real checkpoints, the vocabulary has an order of its own, and lacks some pieces."""
    if kind == "ByT5":
        return hf.ByT5Tokenizer()
    source, target, ids = (folder / name for name in ("source", "target", "ids"))
    if kind == "Marian":
        known = {*pieces(source, LINES[::2], "unigram"), *pieces(target, LINES[1::2], "unigram")}
    else:
        known = {"<s>", *pieces(source, LINES, "bpe")}
    tokens = ["<pad>", "</s>", "<unk>", *sorted(known)[:-9], ">>fr<<"]
    ids.write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    if kind == "Marian":
        return hf.MarianTokenizer(str(source), str(target), str(ids))
    return hf.M2M100Tokenizer(str(ids), str(source))


def whisper(multilingual=True, seconds=2, vocabulary=None, **sizes):
    """The model, its feature extractor and its tokenizer. It hears `seconds` at a time."""
    torch.manual_seed(0)
    letters = [*"Ġabcdefghijklmnopqrstuvwxyz"]
    special = "endoftext startoftranscript en de fr translate transcribe startofprev notimestamps"
    special = [f"<|{name}|>" for name in special.split()]
    times = [f"<|{n / 50:.2f}|>" for n in range(50 * seconds + 1)]
    letters += [f"w{n}" for n in range((vocabulary or 0) - len(letters + special + times))]
    ids = {token: n for n, token in enumerate(letters + special + times)}
    end, start, *_, previous, no_timestamps = map(ids.get, special)
    tokenizer = hf.WhisperTokenizer(vocab=ids, merges=[], pad_token=special[0])
    tokenizer.add_special_tokens({"extra_special_tokens": special[1:]})
    tokens = {"decoder_start_token_id": start, "eos_token_id": end}
    tokens |= {"bos_token_id": end, "pad_token_id": end, "begin_suppress_tokens": [0, end]}
    sizes = {name: BART[name] for name in BART if "token" not in name} | sizes
    sizes = {"max_source_positions": 50 * seconds, "max_target_positions": 24} | sizes
    config = hf.WhisperConfig(vocab_size=len(ids), **tokens, **sizes)
    model = hf.WhisperForConditionalGeneration(config).eval()
    tokens |= {"no_timestamps_token_id": no_timestamps, "prev_sot_token_id": previous}
    tokens |= {"suppress_tokens": [3, 5, *range(start, no_timestamps)]}
    if multilingual:
        tokens["lang_to_id"] = {token: ids[token] for token in special[2:5]}
        tokens["task_to_id"] = {token[2:-2]: ids[token] for token in special[5:7]}
    tokens["forced_decoder_ids"] = (
        [[1, None], [2, start + 5]] if multilingual else [[1, no_timestamps]]
    )
    model.generation_config = hf.GenerationConfig(
        **tokens,
        is_multilingual=multilingual,
        max_initial_timestamp_index=10,
        max_length=config.max_target_positions,
    )
    extractor = hf.WhisperFeatureExtractor(feature_size=config.num_mel_bins, chunk_length=seconds)
    return model, extractor, tokenizer


def save_whisper(folder, **options):
    model, extractor, tokenizer = whisper(**options)
    with torch.no_grad():  # or the many timestamps would outweigh every letter
        model.proj_out.weight[model.generation_config.no_timestamps_token_id :] *= 0.6
    for part in (model, extractor, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def save_ctc_model(folder, kind="wav2vec2", **sizes):
    torch.manual_seed(0)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABC"]
    sizes |= {"conv_dim": [8] * 3, "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
    sizes |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.3, "vocab_size": len(letters)}
    hf.AutoModelForCTC.from_config(hf.AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(letters)}))
    hf.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return str(folder)


def speech_reference(folder):
    return hf.pipeline("automatic-speech-recognition", folder, device="cpu", num_beams=1)


def sound(seconds, seed=0, rate=RATE):
    """Tones that change ten times a second, at any rate the same."""
    random, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    knots = np.arange(0, seconds + 0.1, 0.1)
    tones = [
        np.interp(times, knots, random.random(len(knots)) ** 4) * np.sin(2 * np.pi * pitch * times)
        for pitch in random.uniform(100, 3500, 12)
    ]
    return (np.sum(tones, 0) / 12).astype(np.float32)
