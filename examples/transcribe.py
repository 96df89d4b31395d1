"""Export Whisper as one file with two methods, and turn speech into text on the GPU.

`listen` leaves what it heard in a buffer on the GPU, which `next_token` reads.
"""

import argparse
import tempfile
import wave
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

import delegate
from delegate.export import export

SAMPLE_RATE = 16000


@dataclass
class Whisper:
    model: transformers.WhisperForConditionalGeneration
    extractor: transformers.WhisperFeatureExtractor
    prompt: list[int]
    spell: Callable[[list[int]], str]


class Listen(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, heard: torch.Tensor) -> None:
        super().__init__()
        self.encoder = model.get_encoder()
        self.register_buffer("heard", heard)

    def forward(self, features: torch.Tensor) -> tuple[()]:
        self.heard.copy_(self.encoder(features).last_hidden_state)
        return ()


class NextToken(torch.nn.Module):
    """Picks the likeliest token. To stay short it keeps no cache, and reads all tokens again."""

    def __init__(self, model: torch.nn.Module, heard: torch.Tensor) -> None:
        super().__init__()
        self.decoder, self.head = model.get_decoder(), model.proj_out
        self.register_buffer("heard", heard)
        banned = torch.zeros(model.config.vocab_size, dtype=torch.bool)
        banned[model.generation_config.suppress_tokens or []] = True
        self.register_buffer("banned", banned)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states = self.decoder(tokens, encoder_hidden_states=self.heard, use_cache=False)[0]
        return self.head(states[0, -1]).masked_fill(self.banned, -torch.inf).argmax()


def fetch(name: str, language: str) -> Whisper:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    tokenizer = processor.tokenizer
    tokenizer.clean_up_tokenization_spaces = False
    if getattr(model.generation_config, "is_multilingual", True):
        tokenizer.set_prefix_tokens(language=language, task="transcribe")
    return Whisper(model, processor.feature_extractor, tokenizer.prefix_tokens, tokenizer.decode)


def random_model() -> Whisper:
    """It hears one second at a time, and its words are token ids."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        vocab_size=64,
        d_model=16,
        max_source_positions=50,
        max_target_positions=8,
        init_std=0.5,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return Whisper(model, extractor, [1, 2], lambda ids: "".join(f" {token}" for token in ids))


def save(model: torch.nn.Module, path: Path) -> None:
    """The only step that needs torch. Methods share the buffers that their modules share."""
    config = model.config
    heard = torch.zeros(1, config.max_source_positions, config.d_model)
    features = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    tokens = torch.ones(1, 3, dtype=torch.int64)
    length = {1: torch.export.Dim("length", min=2, max=config.max_target_positions - 1)}
    with torch.no_grad():
        methods = {
            "listen": torch.export.export(Listen(model, heard), (features,)),
            "next_token": torch.export.export(
                NextToken(model, heard), (tokens,), dynamic_shapes=(length,)
            ),
        }
    export(methods, fallback=False).save(path)


def transcribe(program: delegate.Program, whisper: Whisper, samples: np.ndarray) -> str:
    """Takes as much sound as the model hears at once: 30 seconds, for the real one."""
    features = whisper.extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="np")
    delegate.run(program, [features.input_features], "listen")
    config, tokens = whisper.model.config, list(whisper.prompt)
    while len(tokens) < config.max_target_positions:
        (token,) = delegate.run(program, [np.array([tokens])], "next_token")
        if token == config.eos_token_id:
            break
        tokens.append(int(token))
    return whisper.spell(tokens[len(whisper.prompt) :]).strip()


def read_sound(path: Path) -> np.ndarray:
    """One channel, at Whisper's sample rate."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2 or file.getnframes() == 0:
            raise SystemExit(f"{path} must hold 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = frames.reshape(-1, file.getnchannels()).mean(axis=1) / 32768
        count = max(1, round(len(samples) * SAMPLE_RATE / file.getframerate()))
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, help="a 16-bit .wav file")
    parser.add_argument("--language", default="en")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a folder or hub name")
    parser.add_argument("--random", action="store_true", help="use a small untrained model")
    options = parser.parse_args(arguments)

    samples = read_sound(options.sound)
    whisper = random_model() if options.random else fetch(options.model, options.language)
    window = whisper.extractor.n_samples
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "whisper.pte")
        save(whisper.model, path)
        with delegate.load(path) as program:
            for start in range(0, len(samples), window):
                print(transcribe(program, whisper, samples[start : start + window]), flush=True)


if __name__ == "__main__":
    main()
