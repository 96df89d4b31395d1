"""Compares batched decoding with transformers, which runs each sequence alone."""

import numpy as np
import torch

from delegate.llm.batching import batched


def call(program, name, *inputs):
    with program._locked():
        (logits,) = program._run_locked([np.array(x, np.int64) for x in inputs], name)
    return logits


def check_batches(model, program, tolerance, prompts=(9, 1, 20), steps=6):
    """Prefills that many tokens of each sequence, then steps seeded choices of them together."""
    random, methods = np.random.default_rng(0), batched(program, len(prompts))
    tokens = random.integers(model.config.vocab_size, size=(len(prompts), max(prompts) + steps))
    with torch.no_grad():
        expected = model(torch.from_numpy(tokens)).logits.numpy()

    def compare(found, wanted):
        assert (found.shape, found.dtype) == (wanted.shape, np.float32)
        assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()

    for slot, length in enumerate(prompts):
        for start, end in ((0, length // 2), (length // 2, length)):
            if start < end:
                found = call(program, methods.prefill, tokens[[slot], start:end], [start], [slot])
        compare(found, expected[[slot], length - 1])
    filled = np.array(prompts)
    for step in range(steps):
        slots = random.permutation(len(prompts))[: len(prompts) - step % len(prompts)]
        positions = filled[slots]
        found = call(program, methods.step, tokens[slots, positions], positions, slots)
        compare(found, expected[slots, positions])
        filled[slots] += 1
