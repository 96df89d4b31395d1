"""Times Whisper on one window of sound, beside transformers, with random weights.

    python benchmarks/transcription.py [--shape small] [--precision fp16] [--tokens 100]

Both go from samples on the host to text, and detect the language. transformers runs on CUDA, if
there is one, at the same precision.
"""

import argparse
import sys
import tempfile
from itertools import takewhile
from pathlib import Path

import torch
import transformers
from common import hold_clocks, median_ms

import delegate
from delegate.export import export_pipeline

sys.path.append(str(Path(__file__).parents[1] / "tests" / "pipelines"))
from speech_models import RATE, sound, whisper

# The width, the layers of each half, and the seconds of a window.
SHAPES = {"toy": (64, 1, 2), "tiny": (384, 4, 30), "base": (512, 6, 30), "small": (768, 12, 30)}
VOCABULARY = 51865


def save_random_whisper(folder: str, shape: str) -> None:
    width, layers, seconds = SHAPES[shape]
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    model, extractor, tokenizer = whisper(
        seconds=seconds,
        vocabulary=VOCABULARY,
        d_model=width,
        max_target_positions=448,
        init_std=0.05,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    config = model.generation_config  # two timestamps in a row would start a second window
    config.suppress_tokens += range(config.no_timestamps_token_id, VOCABULARY)
    for part in (model, extractor, tokenizer):
        part.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--precision", choices=("fp32", "fp16"), default="fp16")
    parser.add_argument("--tokens", type=int, default=100)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hold_clocks()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.half if options.precision == "fp16" else torch.float32
    samples = sound(SHAPES[options.shape][2])
    lengths = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}

    with tempfile.TemporaryDirectory() as folder:
        save_random_whisper(folder, options.shape)
        pipe = delegate.pipeline(export_pipeline(folder, precision=options.precision))
        peer = transformers.pipeline(pipe.task, folder, device=device, dtype=dtype, num_beams=1)
    texts = pipe(samples, **lengths)["text"], peer(samples, **lengths)["text"]
    shared = sum(1 for _ in takewhile(bool, map(str.__eq__, *texts)))
    print(f"the texts agree on their first {shared} of {len(texts[1])} characters")

    ours = median_ms(lambda: pipe(samples, **lengths), 2)
    first = median_ms(lambda: pipe(samples, max_new_tokens=1))
    each = (ours - first) / max(options.tokens - 1, 1)
    print(f"delegate: {ours:.1f} ms; {first:.1f} ms to the first token, then {each:.3f} ms each")
    features = peer.feature_extractor(samples, sampling_rate=RATE, return_tensors="pt")
    features = features.input_features.to(device, dtype)
    for name, call in {
        "pipeline": lambda: peer(samples, **lengths),
        "generate alone": lambda: peer.model.generate(features, num_beams=1, **lengths).cpu(),
    }.items():
        theirs = median_ms(call, 2)
        print(f"transformers on {device}, {name}: {theirs:.1f} ms, {theirs / ours:.2f}x ours")


if __name__ == "__main__":
    main()
