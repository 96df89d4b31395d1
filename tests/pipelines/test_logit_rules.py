"""The logit rules, in eager mode, against the processors of transformers' `generate`."""

import pytest
import torch
import transformers as hf

from delegate import UnsupportedError
from delegate.export.pipelines.logit_rules import LogitRules, generation_settings
from delegate.pipelines.generation import Rules

VOCABULARY, CAPACITY, END = 24, 14, 7
SOURCE = torch.tensor([[1, 2, 3, 1, 2, 4, 0, 0]])
BAD_WORDS = [[3], [END], [0, 1], [1, 2, 1]]


def without_bad_words(tokens, scores):
    """After one more token, since transformers 5.17 misses a word that starts at the first."""
    padded = torch.nn.functional.pad(tokens, (1, 0), value=9)
    return hf.NoBadWordsLogitsProcessor(BAD_WORDS, END)(padded, scores)


RULES = {
    "bad words": ({"bad_words_ids": BAD_WORDS}, {}, without_bad_words),
    **{
        f"{n}-grams": ({}, {"no_repeat_ngram_size": n}, hf.NoRepeatNGramLogitsProcessor(n))
        for n in (1, 2, 3)
    },
    **{
        f"the source's {n}-grams": (
            {"encoder_no_repeat_ngram_size": n},
            {},
            hf.EncoderNoRepeatNGramLogitsProcessor(n, SOURCE),
        )
        for n in (1, 2, 3)
    },
    "min_length": ({}, {"min_length": 5}, hf.MinLengthLogitsProcessor(5, END)),
    "forced start": ({}, {"forced_bos_token_id": 0}, hf.ForcedBOSTokenLogitsProcessor(0)),
    "forced end": (
        {"forced_eos_token_id": [END, 2]},
        {"max_length": 9},
        hf.ForcedEOSTokenLogitsProcessor(9, [END, 2]),
    ),
    "suppressed": ({"suppress_tokens": [0, 9]}, {}, hf.SuppressTokensLogitsProcessor([0, 9])),
    "suppressed first": (
        {"begin_suppress_tokens": [0, 9]},
        {"begin": 3},
        hf.SuppressTokensAtBeginLogitsProcessor([0, 9], 3),
    ),
}


def compare(config, rules, processor, next_token, prompt=(1,), penalty=1.0):
    """Over many answers, so that the buffer holds what an earlier one left."""
    module = LogitRules(config, VOCABULARY, CAPACITY, 10)
    module.note_source(torch.full((1, 10), 2))
    module.note_source(SOURCE)
    inputs = (
        SOURCE.shape[1],
        torch.tensor(Rules(**rules), dtype=torch.int32),
        torch.tensor([penalty]),
    )
    changes = 0
    for _ in range(12):
        tokens = list(prompt)
        for position in range(CAPACITY):
            logits = torch.randn(VOCABULARY) * 2
            found = module(logits, torch.tensor([[tokens[position]]]), position, *inputs)
            if position == len(tokens) - 1:
                expected = processor(torch.tensor([tokens]), logits[None].clone())[0]
                assert torch.equal(found, expected), tokens
                changes += not torch.equal(found, logits)
                tokens.append(int(next_token(expected)))
    assert changes


@pytest.mark.parametrize("name", RULES)
def test_a_rule_is_that_of_transformers(name):
    config, rules, processor = RULES[name]
    config = hf.GenerationConfig(eos_token_id=END, **config)
    compare(config, rules, processor, lambda _: torch.randint(3, ()))


def test_the_repetition_penalty_is_that_of_transformers():
    processor = hf.RepetitionPenaltyLogitsProcessor(1.5)
    compare(hf.GenerationConfig(), {}, processor, torch.argmax, penalty=1.5)


@pytest.mark.parametrize("latest_start", [None, 2])
def test_the_rules_of_timestamps_are_those_of_transformers(latest_start):
    config = hf.GenerationConfig(
        eos_token_id=END, no_timestamps_token_id=10, max_initial_timestamp_index=latest_start
    )
    processor = hf.WhisperTimeStampLogitsProcessor(config, begin_index=3)
    compare(config, {"begin": 3, "timestamps": 1}, processor, torch.argmax, prompt=(20, 8, 9))


@pytest.mark.parametrize(
    "asked",
    [
        {"sequence_bias": [[[3], 1.0]]},
        {"encoder_repetition_penalty": 1.2},
        {"no_speech_threshold": 0.6},
        {"no_repeat_ngram_size": 17},
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(asked):
    with pytest.raises(UnsupportedError, match=next(iter(asked))):
        generation_settings(hf.GenerationConfig(decoder_start_token_id=0, **asked))
