"""The logits processors of transformers' `generate`, as one module that runs on the GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from delegate.pipelines.generation import LONGEST_NGRAM, Generation, Rules
from delegate.schema.errors import InputError, UnsupportedError

# What a generation config may ask for and we do not do, with the values that ask for nothing.
_LACKING = {
    "condition_on_prev_tokens": False,
    "constraints": None,
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_unique_generate_call": False,
    "force_words_ids": None,
    "guidance_scale": 1,
    "no_speech_threshold": None,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}
_LACKING_WHEN_SAMPLING = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
}
_SEEN, _BANNED = 1, 2  # a token's mark
_NO_TOKEN, _ANY_TOKEN, _OUTSIDE = -1, -2, -3
_LOWEST = -1e30


def token_list(ids: Any) -> list[int]:
    """A generation config gives one token, several or None."""
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


def generation_settings(config: Any) -> dict[str, Any]:
    """What `Generator` reads of a generation config. Refuses what we cannot follow."""
    if asked := _asked(config, _LACKING):
        raise UnsupportedError(f"the generation config asks for {', '.join(asked)}, which we lack")
    start = token_list(config.decoder_start_token_id) or token_list(config.bos_token_id)
    if len(start) != 1:
        raise UnsupportedError("the generation config needs one decoder_start_token_id")
    names = set(Generation._fields) - {"do_sample"}
    defaults = {name: x for name in sorted(names) if (x := getattr(config, name, None)) is not None}
    try:
        Generation().updated(defaults)
    except InputError as error:
        raise UnsupportedError(f"the generation config's {error}") from None
    return {
        "generation": defaults,
        "lacking_when_sampling": ", ".join(_asked(config, _LACKING_WHEN_SAMPLING)),
        "start_token": start[0],
        "end_tokens": token_list(config.eos_token_id),
    }


def _asked(config: Any, idle: dict[str, Any]) -> list[str]:
    return [name for name in idle if getattr(config, name, None) not in (None, idle[name])]


class LogitRules(nn.Module):
    """The config's token lists are built in. What a call may change comes in as `Rules`."""

    tokens: Tensor  # the decoder's, by position
    source: Tensor  # the encoder's, where a rule needs them

    def __init__(self, config: Any, vocabulary: int, capacity: int, source_capacity: int) -> None:
        super().__init__()
        ends = token_list(config.eos_token_id)
        words = [word for word in config.bad_words_ids or [] if word[1:] or word[0] not in ends]
        phrases = [word for word in words if word[1:]]
        self.source_ngram = config.encoder_no_repeat_ngram_size or 0
        self.memory = max(LONGEST_NGRAM, self.source_ngram, *map(len, phrases))

        def mask(ids: Any) -> Tensor:
            return torch.isin(
                torch.arange(vocabulary), torch.tensor(token_list(ids), dtype=torch.long)
            )

        self.ends, self.bad_words = mask(ends), mask([word for word in words if not word[1:]])
        self.forced_ends = mask(config.forced_eos_token_id)
        self.forces_end = bool(self.forced_ends.any())
        self.suppressed = mask(config.suppress_tokens)
        self.suppressed_first = mask(config.begin_suppress_tokens)
        languages = [*(getattr(config, "lang_to_id", None) or {}).values()]
        self.languages = mask(languages) if languages else None
        # Each phrase from its last token backwards.
        rows = [word[::-1] + [_ANY_TOKEN] * (self.memory - len(word)) for word in phrases]
        self.phrases = torch.tensor(rows, dtype=torch.int32) if rows else None
        has_timestamps = getattr(config, "no_timestamps_token_id", None) is not None
        self.timestamps = _Timestamps(config) if has_timestamps else None
        self.register_buffer("tokens", torch.zeros(capacity, dtype=torch.int32))
        self.register_buffer("source", torch.zeros(source_capacity + 1, dtype=torch.int32))

    def note_source(self, source: Tensor) -> None:
        if self.source_ngram and not source.is_floating_point():
            self.source.narrow(0, 0, source.shape[1]).copy_(source[0])

    def forward(
        self,
        logits: Tensor,
        token: Tensor,
        position: Any,
        source_length: Any,
        integers: Tensor,
        penalty: Tensor,
    ) -> Tensor:
        """The scores [V] of what follows `token`, in the order of transformers' processors."""
        # Conditions are computed for each token: on scalars, each would take a dispatch.
        rules, length = Rules(*integers[:, None].expand(-1, len(logits))), position + 1
        self.tokens.narrow(0, position, 1).copy_(token.flatten())
        backwards = position - torch.arange(self.memory - 1)
        recent = self.tokens[backwards.clamp(min=0)].masked_fill(backwards < 0, _NO_TOKEN)
        ids = torch.arange(len(logits), dtype=torch.int32)

        marks = self._marks(recent, length, source_length, rules.no_repeat_ngram_size[0])
        penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
        scores = torch.where(marks >= _SEEN, penalized, logits)
        too_early = self.ends & (rules.min_length > length)
        scores = _without(scores, (marks == _BANNED) | self.bad_words | too_early)
        forces_start = (rules.forced_bos_token_id >= 0) & (torch.full_like(ids, position) == 0)
        scores = _forced(scores, forces_start, ids == rules.forced_bos_token_id)
        if self.forces_end:
            scores = _forced(scores, rules.max_length - 1 == length, self.forced_ends)
        is_first = rules.begin == length
        scores = _without(scores, self.suppressed | (self.suppressed_first & is_first))
        if self.timestamps is not None:
            timed = self.timestamps(scores, self.tokens, recent, rules.begin, length)
            scores = torch.where(rules.timestamps != 0, timed, scores)
        if self.languages is not None:
            scores = torch.where(rules.begin > length, _without(logits, ~self.languages), scores)
        return scores

    def _marks(self, recent: Tensor, length: Any, source_length: Any, ngram: Tensor) -> Tensor:
        """For each token of the vocabulary: 0, `_SEEN` or `_BANNED`."""
        is_seen = torch.arange(len(self.tokens)) < length
        repeats = _completes_ngram(self.tokens, recent, ngram) & (ngram.expand_as(is_seen) > 0)
        marked = [(self.tokens, is_seen * torch.where(repeats, _BANNED, _SEEN))]
        if self.source_ngram:
            is_given = torch.arange(len(self.source)) < source_length
            repeats = _completes_ngram(self.source, recent, self.source_ngram)
            marked.append((self.source, (is_given & repeats) * _BANNED))
        if self.phrases is not None:
            before = self.phrases[:, 1:]
            begun = ((before == recent) | (before == _ANY_TOKEN)).all(1)
            marked.append((self.phrases[:, 0], begun * _BANNED))
        tokens, marks = (torch.cat(parts) for parts in zip(*marked))
        blank = torch.zeros_like(self.ends, dtype=torch.int32)
        return blank.scatter_reduce(0, tokens.long(), marks.int(), "amax")


def _completes_ngram(tokens: Tensor, recent: Tensor, size: Tensor | int) -> Tensor:
    """Whether the `size - 1` tokens before each one are the `recent` ones, which run backwards."""
    steps = torch.arange(len(recent))
    places = torch.arange(len(tokens))[:, None] - 1 - steps
    before = tokens[places.clamp(min=0)].masked_fill(places < 0, _OUTSIDE)
    return ((before == recent) | (steps + 1 >= size)).all(1)


def _without(scores: Tensor, banned: Tensor) -> Tensor:
    return scores.masked_fill(banned, -torch.inf)


def _forced(scores: Tensor, condition: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(condition, torch.where(allowed, 0.0, -torch.inf), scores)


class _Timestamps:
    """Whisper's rules: a timestamp opens and closes each segment, and time does not go back."""

    def __init__(self, config: Any) -> None:
        self.first = config.no_timestamps_token_id + 1
        self.end = [*token_list(config.eos_token_id), config.bos_token_id][0]
        self.latest_start = getattr(config, "max_initial_timestamp_index", None)

    def __call__(
        self, scores: Tensor, tokens: Tensor, recent: Tensor, begin: Tensor, length: Any
    ) -> Tensor:
        ids, places = torch.arange(len(scores), dtype=torch.int32), torch.arange(len(tokens))
        is_time, count = ids >= self.first, length - begin
        last, before_last = recent[:2, None].expand(-1, len(ids))
        after_time = (count >= 1) & (last >= self.first)
        opened = after_time & ((count < 2) | (before_last >= self.first))
        closed = after_time & ~opened
        latest = tokens.masked_fill((places < begin[0]) | (places >= length), 0).amax()
        banned = (ids == self.first - 1) | (closed & (ids < self.end))
        banned |= is_time & (opened | (ids < latest) | (~closed & (ids == latest)))
        banned |= (count == 0) & ~is_time
        if self.latest_start is not None:
            banned |= (count == 0) & (ids > self.first + self.latest_start)

        # A timestamp must follow if all of them together are likelier than any other token.
        best_other = scores.masked_fill(banned | is_time, _LOWEST).clamp(min=_LOWEST).amax()
        odds = (scores.clamp(min=_LOWEST) - best_other).clamp(max=1).exp()
        must_be_time = odds.masked_fill(banned | ~is_time, 0).sum() > 1
        return _without(scores, banned | (must_be_time & ~is_time))
