"""From texts and pairs of texts to the tokens that a model reads."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from delegate.llm.text import Text
from delegate.pipelines.base import library
from delegate.schema.errors import InputError

Item: TypeAlias = str | tuple[str, str]

MOST_CHARACTERS = 10_000_000  # of one text; all of it is tokenized before it is cut


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class Tokenizer:
    """Cuts each item to `max_length` tokens, at its `cut` side."""

    def __init__(self, text: Text, max_length: int, cut: Literal["left", "right"]) -> None:
        tokenizers = library("tokenizers", "text")
        self.max_length = max_length
        self._tokenizer = Text(text.definition, text.config)._tokenizer  # a copy, to set its cut
        self._options: dict[str, Any] = {}
        if hasattr(self._tokenizer, "enable_truncation"):  # before tokenizers 1.0
            self._tokenizer.enable_truncation(max_length, direction=cut)
            self._encode = self._tokenizer.encode_batch_fast
        else:
            self._options["truncation"] = tokenizers.Truncation(max_length, direction=cut)
            self._encode = self._tokenizer.encode_batch

    def __call__(self, items: Sequence[Item], prompt: str = "") -> list[Tokens]:
        prompted = [prompt + x if isinstance(x, str) else (prompt + x[0], x[1]) for x in items]
        return self._encoded(prompted, add_special_tokens=True)

    def _encoded(self, items: Sequence[Item], add_special_tokens: bool) -> list[Tokens]:
        try:
            found = self._encode(items, add_special_tokens=add_special_tokens, **self._options)
        except Exception as error:  # before 1.0 the library raises nothing narrower
            raise InputError(f"the tokenizer cannot encode the text: {error}") from None
        return [Tokens(encoding.ids, encoding.type_ids) for encoding in found]


class ChatTokenizer(Tokenizer):
    """Wraps each item in the chat template, as sentence-transformers does for `message` input."""

    def __init__(
        self, text: Text, max_length: int, cut: Literal["left", "right"], chat: dict[str, Any]
    ) -> None:
        super().__init__(text, max_length, cut)
        self._is_structured = bool(chat.get("structured"))
        opens_reply = "true" if chat.get("add_generation_prompt") else "false"
        template = f"{{% set add_generation_prompt = {opens_reply} %}}\n{text.template}"
        config = json.loads(text.config) | {"chat_template": template}
        self._text = Text(text.definition, json.dumps(config))

    def __call__(self, items: Sequence[Item], prompt: str = "") -> list[Tokens]:
        found = self._encoded([self._rendered(item, prompt) for item in items], False)
        full = [tokens.ids for tokens in found if len(tokens.ids) == self.max_length]
        if full and (ending := self._ending(items[0], prompt)[-self.max_length :]):
            for ids in full:  # the result is read at the template's last tokens, so they stay
                ids[-len(ending) :] = ending
        return found

    def messages(self, item: Item, prompt: str) -> list[dict[str, Any]]:
        turns = [("user", item)] if isinstance(item, str) else [*zip(("query", "document"), item)]
        return [
            {"role": role, "content": [{"type": "text", "text": x}] if self._is_structured else x}
            for role, x in [("system", prompt)] * bool(prompt) + turns
        ]

    def _rendered(self, item: Item, prompt: str) -> str:
        return self._text.render(self.messages(item, prompt))

    def _ending(self, like: Item, prompt: str) -> list[int]:
        """The tokens that close every such conversation."""
        items = [x if isinstance(like, str) else (x, x) for x in ("0", "1 2 3 4")]
        first, second = (self._text.encode(self._rendered(x, prompt), False) for x in items)
        pairs = enumerate(zip(reversed(first), reversed(second)))
        count = next((count for count, (a, b) in pairs if a != b), 0)
        return first[len(first) - count :]


def checked_text(text: Any, label: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{label} must be a string, but it is {type(text).__name__}")
    if len(text) > MOST_CHARACTERS:
        raise InputError(
            f"{label} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}; "
            "split it into passages"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{label} is not valid Unicode: {error}") from None
    return text
