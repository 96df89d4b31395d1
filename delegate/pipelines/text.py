"""What the tasks on text share: items sorted by length, in batches that need little padding."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate.loading import run
from delegate.pipelines.base import Pipeline
from delegate.pipelines.lists import checked_count, prefetched, progress_bar
from delegate.pipelines.tokens import ChatTokenizer, Item, Tokenizer, Tokens, checked_text
from delegate.program import Program
from delegate.schema.errors import FormatError, InputError

# Items are tokenized in chunks. The first is small, so that the GPU starts early.
_FIRST_CHUNK, _CHUNK = 256, 2048
# A batch ends before an item this much shorter than its first, unless it would not fill a GPU.
_SHORTEST_SHARE, _SMALL_BATCH_TOKENS = 0.8, 4096


class Batch(NamedTuple):
    places: list[int]  # of its rows, in the caller's list
    inputs: dict[str, np.ndarray]


class TextPipeline(Pipeline):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.max_length = self._count("max_length")  # in tokens
        self._batch_tokens, self._batch_rows = (
            self._count("batch_tokens"),
            self._count("batch_rows"),
        )
        self._padding, self._pad_id = self._setting("padding", str), self._setting("pad_id", int)
        self._tokenizer = self._make_tokenizer(self.max_length)

    def _make_tokenizer(self, max_length: int) -> Tokenizer:
        text = self._stored_tokenizer()
        cut: Any = "left" if self._setting("cut", str) == "left" else "right"
        if "chat" in self._settings:
            return ChatTokenizer(text, max_length, cut, self._setting("chat", dict))
        return Tokenizer(text, max_length, cut)

    def _prompt(self, prompt_name: str | None, prompt: str | None) -> str:
        """As in sentence-transformers: the given one, the named one, or the model's default."""
        prompts = self._setting("prompts", dict)
        if not all(isinstance(text, str) for text in prompts.values()):
            raise FormatError("the setting prompts: expected strings")
        if prompt is not None:
            if prompt_name is not None:
                raise InputError("give either prompt or prompt_name, not both")
            return checked_text(prompt, "prompt")
        if prompt_name is None:
            return self._setting("default_prompt", str)
        if not isinstance(prompt_name, str) or prompt_name not in prompts:
            raise InputError(
                f"prompt_name: expected one of {[*prompts]}, found {prompt_name!r:.80}"
            )
        return str(prompts[prompt_name])

    def _rows(
        self,
        method: str,
        items: Sequence[Item],
        batch_size: int | None,
        show_progress_bar: bool | None,
        prompt: str = "",
        tokenizer: Tokenizer | None = None,
        output: int = 0,
    ) -> tuple[np.ndarray, int]:
        """The method's result for each item, and how many tokens it read."""
        rows = self._batch_rows
        if batch_size is not None:
            rows = min(rows, checked_count("batch_size", batch_size))
        names = [item.name for item in self.program._method(method).inputs]
        shared = {"prompt_length": np.array([self._prompt_length(prompt)])}
        # Longest first: memory then grows once, and a call that lacks it fails at once.
        order = sorted(range(len(items)), key=lambda place: -_characters(items[place]))
        edges = [0, *range(_FIRST_CHUNK, len(order), _CHUNK), len(order)]
        chunks = [order[start:end] for start, end in itertools.pairwise(edges)]
        prepare = functools.partial(
            self._batches, items, tokenizer or self._tokenizer, prompt, rows
        )
        results, tokens = np.empty(0), 0
        with progress_bar(len(items), "text", show_progress_bar) as advance:
            for places, inputs in itertools.chain.from_iterable(prefetched(prepare, chunks)):
                given = {name: x for name, x in (inputs | shared).items() if name in names}
                (found,) = run(self.program, given, method, outputs=[output])
                if not tokens:
                    results = np.empty((len(items), *found.shape[1:]), found.dtype)
                results[places] = found
                tokens += int(inputs["attention_mask"].sum())
                advance(len(places))
        return results, tokens

    def _prompt_length(self, prompt: str) -> int:
        """How many leading tokens are the prompt's, for pooling that leaves them out."""
        if not prompt or "chat" in self._settings:
            return 0
        ids = self._tokenizer([prompt])[0].ids
        return len(ids) - any(last in self._setting("special_ids", list) for last in ids[-1:])

    def _batches(
        self, items: Sequence[Item], tokenizer: Tokenizer, prompt: str, rows: int, chunk: list[int]
    ) -> list[Batch]:
        encoded = dict(zip(chunk, tokenizer([items[place] for place in chunk], prompt)))
        lengths = {place: len(tokens.ids) for place, tokens in encoded.items()}
        places = sorted(chunk, key=lengths.__getitem__, reverse=True)
        if not lengths[places[-1]]:
            raise InputError(f"text {places[-1]} is empty: it has no tokens")
        if lengths[places[0]] > self.max_length:
            raise InputError(
                f"text {places[0]} is longer than the model's {self.max_length} tokens; "
                "pass truncation=True to cut it"
            )
        groups = (places[part] for part in self._cuts([lengths[place] for place in places], rows))
        return [Batch(group, self._padded([encoded[place] for place in group])) for group in groups]

    def _cuts(self, lengths: list[int], rows: int) -> Iterator[slice]:
        """Cuts falling lengths into batches."""
        start = 0
        for place, length in enumerate(lengths):
            width, count = lengths[start], place - start
            is_full = count >= rows or (count + 1) * width > self._batch_tokens
            is_wasteful = length < _SHORTEST_SHARE * width and count * width >= _SMALL_BATCH_TOKENS
            if count and (is_full or is_wasteful or (length < width and self._padding == "none")):
                yield slice(start, place)
                start = place
        yield slice(start, None)

    def _padded(self, rows: list[Tokens]) -> dict[str, np.ndarray]:
        return padded(rows, self._padding, self._pad_id)


def padded(rows: Sequence[Tokens], side: str, pad_id: int) -> dict[str, np.ndarray]:
    lengths = np.array([len(row.ids) for row in rows])
    # Torch traces lengths of 2 or more, and some models take another path at 1.
    width = max(lengths.max(), 1 if side == "none" else 2)
    mask = np.arange(width)[:: -1 if side == "left" else 1] < lengths[:, None]
    ids, type_ids = np.full(mask.shape, pad_id, np.int64), np.zeros(mask.shape, np.int64)
    for array, field in zip((ids, type_ids), zip(*rows)):
        array[mask] = np.fromiter(itertools.chain.from_iterable(field), np.int64)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": type_ids}


def _characters(item: Item) -> int:
    return len(item) if isinstance(item, str) else len(item[0]) + len(item[1])
