"""/v1/completions"""

from typing import Any

from delegate.llm import Reply
from delegate.llm.streaming import Detokenizer
from delegate.serve import limits
from delegate.serve.bodies import Fields
from delegate.serve.engine import Update
from delegate.serve.generation import IGNORED, LARGEST_INTEGER, Generation
from delegate.serve.logprobs import Entry
from delegate.serve.models import Generator

_DEFAULT_LENGTH = 16  # OpenAI's


class Completion(Generation):
    id_prefix, objects, prompt_field = "cmpl-", ("text_completion", "text_completion"), "prompt"

    def __init__(self, model: Generator, name: str, fields: Fields) -> None:
        super().__init__(model, name, fields)
        self._prompts = _prompts(fields)
        self.prompt_count = len(self._prompts)
        if self.prompt_count * self.n > limits.CHOICES:
            raise fields.error("prompt", f"a request may ask for {limits.CHOICES} choices in all")
        options, length = self.options, self.options.max_new_tokens or _DEFAULT_LENGTH
        options.max_new_tokens = fields.number("max_tokens", int, 0, LARGEST_INTEGER, length)
        options.logprobs = fields.number("logprobs", int, 0, limits.LOGPROBS)
        self._echoes = fields.take("echo", bool)
        if self._echoes and options.logprobs is not None:
            problem = "the prompt's log-probabilities are not computed"
            raise fields.error("echo", problem, "unsupported_value")
        fields.one_of("best_of", self.n)
        fields.one_of("suffix", "")
        fields.finish(*IGNORED)
        self._unsent: list[str] = []  # each choice's echo
        self._offsets: list[int] = []  # where each choice's next token starts, in characters

    def prepare(self) -> list[Reply[str]]:
        replies, decode = [], self.model.text.decode
        for prompt in self._prompts:
            tokens = self.encode(prompt, True) if isinstance(prompt, str) else prompt
            tokens = self.model.llm._checked_ids(tokens)
            replies += self.replies(tokens, [Detokenizer(decode, tokens) for _ in range(self.n)])
            text = prompt if isinstance(prompt, str) else decode(tokens)
            self._unsent += [text if self._echoes else ""] * self.n
            self._offsets += [len(text)] * self.n
        return replies

    def choice(self, update: Update, logprobs: list[Entry] | None) -> dict[str, Any]:
        index = update.choice
        text, self._unsent[index] = self._unsent[index] + update.text, ""
        return {
            "index": index,
            "text": text,
            "logprobs": None if logprobs is None else self._listed(index, logprobs),
            "finish_reason": update.finish_reason,
        }

    def _listed(self, index: int, entries: list[Entry]) -> dict[str, Any]:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            # UTF-8 starts each character with a byte that is not 10xxxxxx.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in entry.chosen.spelling)
        return {
            "tokens": [entry.chosen.text for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": [
                {token.text: token.logprob for token in (*entry.likeliest, entry.chosen)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _prompts(fields: Fields) -> list[str | list[int]]:
    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and all(type(item) is int for item in value)

    given = fields.need("prompt", str, list)
    prompts = [given] if isinstance(given, str) or is_tokens(given) else given
    if not all(isinstance(prompt, str) or is_tokens(prompt) for prompt in prompts):
        raise fields.error("prompt", "expected text or token ids, or an array of either")
    return prompts
