"""`automatic-speech-recognition`: Whisper, and the CTC models such as wav2vec2."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CTC_MAPPING_NAMES,
    MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
)
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from delegate.export.pipelines.encoder_decoder import generation_parts
from delegate.export.pipelines.lowering import lowered
from delegate.export.pipelines.parts import Options, Parts, traced
from delegate.export.pipelines.text2text import tidies_spaces
from delegate.export.pretrained import Pretrained, loading
from delegate.pipelines.whisper import SILENCE
from delegate.schema.errors import UnsupportedError

_DYNAMIC_RANGE = 8.0  # of Whisper's features, in powers of ten
_LARGEST_ACTIVATION = 2**28  # elements, in the first layer of a CTC model
_LONGEST_CTC_SECONDS = 600  # attention's time grows with the square of this


def fits(source: Pretrained) -> bool:
    kinds = MODEL_FOR_CTC_MAPPING_NAMES, MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    return any(source.architecture in kind.values() for kind in kinds)


def parts(source: Pretrained, options: Options) -> Parts:
    if source.architecture == "WhisperForConditionalGeneration":
        extractor = _extractor(source, transformers.WhisperFeatureExtractor)
        return whisper_parts(source.model, extractor, source.tokenizer, options)
    if source.architecture in MODEL_FOR_CTC_MAPPING_NAMES.values():
        return _ctc_parts(source, options)
    raise UnsupportedError(f"{source.architecture} is neither Whisper nor a CTC model")


def _extractor(source: Pretrained, kind: type) -> Any:
    if not any(map(source.file, ("preprocessor_config.json", "processor_config.json"))):
        raise UnsupportedError("the model has no feature extractor saved beside it")
    with loading(source.name):
        found = transformers.AutoFeatureExtractor.from_pretrained(
            source.name, trust_remote_code=False
        )
    if not isinstance(found, kind):
        raise UnsupportedError(f"we lack the features of {type(found).__name__}")
    return found


def _voice(count: int, rate: int) -> Tensor:
    """Syllables at a wavering pitch, and then silence, on which fp16 finds its ranges."""
    seconds = torch.arange(count) / rate
    phase = 2 * math.pi * 140 * seconds + 30 * torch.sin(5 * seconds)
    harmonics = torch.stack([torch.sin(n * phase) / n for n in range(1, 24)]).sum(0)
    breath = torch.randn(count, generator=torch.Generator().manual_seed(0)) / 20
    loudness = torch.sin(20 * seconds).clamp(min=0) * (torch.arange(count) < 0.7 * count)
    return (harmonics + breath) * loudness / 4


class _LogMel(nn.Module):
    """Whisper's features of one window, whose samples come with half a frame on either side."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop = extractor.hop_length
        self.window = torch.hann_window(extractor.n_fft)
        self.filters = torch.from_numpy(extractor.mel_filters).float()

    def forward(self, samples: Tensor, frames: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        """Frames past `frames` are zero. `peak`, the highest level so far, comes back updated."""
        spectra = torch.fft.rfft(samples.unfold(0, len(self.window), self.hop) * self.window)
        power = torch.view_as_real(spectra).square().sum(-1)
        levels = (power @ self.filters).clamp(min=10**SILENCE).log10().t()
        is_past = torch.arange(levels.shape[1]) >= frames
        peak = torch.maximum(peak, levels.masked_fill(is_past, SILENCE).amax())
        features = (torch.maximum(levels, peak - _DYNAMIC_RANGE) + 4) / 4
        return features.masked_fill(is_past, 0)[None], peak


def whisper_parts(model: Any, extractor: Any, tokenizer: Any, options: Options) -> Parts:
    if extractor.dither:
        raise UnsupportedError("the feature extractor asks for dither, which we lack")
    config, frames = model.generation_config, extractor.nb_max_frames
    log_mel, count = _LogMel(extractor), (frames - 1) * extractor.hop_length + extractor.n_fft
    window = _voice(count, extractor.sampling_rate), torch.tensor([frames]), torch.tensor([SILENCE])
    made = generation_parts(model, [log_mel(*window)[0]], options)
    made.methods += lowered({"log_mel": traced(log_mel, window)}, Options(), {})
    made.tokenizer = tokenizer

    tokens = {token[2:-2]: n for token, n in (getattr(config, "lang_to_id", None) or {}).items()}
    names = TO_LANGUAGE_CODE | {
        spelling: code for code in tokens for spelling in (code, f"<|{code}|>")
    }
    forced = getattr(config, "forced_decoder_ids", None)
    forced = forced or getattr(model.config, "forced_decoder_ids", None) or []
    if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
        raise UnsupportedError("the generation config's forced_decoder_ids have gaps")
    known = "language", "task", "return_timestamps", "no_timestamps_token_id", "is_multilingual"
    made.settings |= {name: getattr(config, name, None) for name in known}
    made.settings |= {
        "model": "whisper",
        "sampling_rate": extractor.sampling_rate,
        "frames": frames,
        "frame_length": extractor.n_fft,
        "hop_length": extractor.hop_length,
        "padding_value": float(extractor.padding_value),
        "forced_tokens": [token for _, token in forced],
        "language_tokens": {name: tokens[code] for name, code in names.items() if code in tokens},
        "language_names": {LANGUAGES[code]: n for code, n in tokens.items() if code in LANGUAGES},
        "task_tokens": getattr(config, "task_to_id", None) or {},
        "previous_token": tokenizer.get_vocab().get("<|startofprev|>"),
        "special_tokens": tokenizer.all_special_ids,
        "tidies_spaces": tidies_spaces(tokenizer),
    }
    return made


class _Transcribe(nn.Module):
    """From samples [1, N] to the likeliest token of each frame, or -1 if it is not finite."""

    def __init__(self, model: Any, normalizes: bool) -> None:
        super().__init__()
        self.model, self.normalizes = model, normalizes

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The logits come too, for fp16 to check its accuracy on."""
        if self.normalizes:
            samples = nn.functional.layer_norm(samples, samples.shape[1:], eps=1e-7)
        logits = self.model(samples, return_dict=True).logits[0]
        peaks, tokens = logits.max(-1)
        return tokens.masked_fill(~peaks.isfinite(), -1), logits


def _ctc_parts(source: Pretrained, options: Options) -> Parts:
    extractor, config = _extractor(source, transformers.Wav2Vec2FeatureExtractor), source.config
    if not any(map(source.file, ("vocab.json", "tokenizer_config.json"))):
        raise UnsupportedError("the model has no tokenizer saved beside it")
    with loading(source.name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, trust_remote_code=False)
    if not isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        raise UnsupportedError(f"we lack the decoding of {type(tokenizer).__name__}")
    rate, module = extractor.sampling_rate, _Transcribe(source.model, extractor.do_normalize)
    example = _voice(rate, rate)[None]
    shortest = 2  # frames, the fewest that torch traces; the loop turns them into samples
    for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1]):
        shortest = (shortest - 1) * stride + kernel
    longest = _LARGEST_ACTIVATION * config.conv_stride[0] // config.conv_dim[0]
    spellings = {tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char}
    spellings[tokenizer.pad_token] = ""
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    settings = {
        "model": "ctc",
        "sampling_rate": rate,
        "shortest": shortest,
        "longest": min(longest, _LONGEST_CTC_SECONDS * rate),
        "hop_length": config.inputs_to_logits_ratio,
        "spellings": [spellings.get(token, token) for token in tokens],
        "word_delimiter": tokenizer.replace_word_delimiter_char,
        "lowers_case": bool(tokenizer.do_lower_case),
        "tidies_spaces": bool(tokenizer.clean_up_tokenization_spaces),
    }
    return Parts(settings, {"transcribe": traced(module, [example], ({1: torch.export.Dim.AUTO},))})
