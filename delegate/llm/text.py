"""Between text and tokens: the tokenizer and its chat templates."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from delegate.llm.grammar import read_vocabulary
from delegate.llm.streaming import UNFINISHED, Detokenizer, Transcript
from delegate.llm.templates import render
from delegate.schema.errors import FormatError, InputError, UnsupportedError


class Text:
    def __init__(self, definition: str, config: str) -> None:
        """Takes the contents of a tokenizer.json and of a tokenizer_config.json."""
        self.definition, self.config = definition, config
        self._spellings: dict[int, bytes] = {}

    @staticmethod
    def of(tokenizer: Any) -> Text:
        """From a folder, a tokenizer.json, or a tokenizer of `tokenizers` or `transformers`."""
        if isinstance(tokenizer, str | os.PathLike):
            return _read(Path(tokenizer))
        if hasattr(tokenizer, "backend_tokenizer"):
            config = {**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
            return Text(tokenizer.backend_tokenizer.to_str(), json.dumps(config))
        if hasattr(tokenizer, "to_str"):
            return Text(tokenizer.to_str(), "{}")
        if type(tokenizer).__name__ == "CompiledTokenizer":  # pickles as its tokenizer.json
            _, (definition,) = tokenizer.__reduce__()
            return Text(definition.decode(), "{}")
        raise InputError(
            "tokenizer: expected a tokenizer.json, its folder, or a tokenizer that can be saved "
            f"as one, found {type(tokenizer).__name__}"
        )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise UnsupportedError("text needs a tokenizer: `pip install tokenizers`") from None
        try:
            tokenizer: Any = Tokenizer.from_str(self.definition)
            if hasattr(tokenizer, "compile"):  # since tokenizers 1.0, only its result can encode
                tokenizer.truncation = tokenizer.padding = None
                return tokenizer.compile()
        except Exception as error:  # before 1.0 the library raises nothing narrower
            # 1.0 has dropped some layouts, such as Falcon's.
            advice = '; `pip install "tokenizers<1"` may read it' * ("v1" in str(error))
            raise FormatError(f"the tokenizer cannot be read: {error}{advice}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return _parse_config(self.config)

    @property
    def _special_tokens(self) -> dict[str, str]:
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {key: value for key, value in spelled.items() if isinstance(value, str)}

    @property
    def end_ids(self) -> list[int]:
        token = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        """The tokens that `decode` leaves out, by their text."""
        self._tokenizer  # noqa: B018 - refuses a damaged definition
        added = json.loads(self.definition).get("added_tokens") or []
        return {token["content"]: token["id"] for token in added if token.get("special")}

    @functools.cached_property
    def vocabulary(self) -> Any:
        """For `Grammar`."""
        return read_vocabulary(self.definition)

    @property
    def template(self) -> str | None:
        return self._templates.get("default")

    @property
    def _templates(self) -> dict[Any, str]:
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            found = {x.get("name"): x.get("template") for x in found if isinstance(x, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        # transformers keeps the byte-order mark of a chat_template.jinja, so exports may hold one.
        mark = "\N{BYTE ORDER MARK}"
        return {name: x.removeprefix(mark) for name, x in named.items() if isinstance(x, str)}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"expected text, found {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def spelling(self, token: int) -> bytes:
        """The token's bytes in the middle of a text. They may be only part of a character."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        once, twice = (self.decode([token] * count, False) for count in (1, 2))
        if UNFINISHED in once:
            with contextlib.suppress(UnsupportedError):
                return bytes(self.vocabulary.decode_bytes([token]))
        return twice[len(once) :].encode()  # a decoder may strip the first token's space

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """The prompt for the assistant's next turn."""
        template = self._templates.get("default" if variables.get("tools") is None else "tool_use")
        template = self.template if template is None else template
        if template is None:
            raise UnsupportedError("this model has no chat template; `complete` continues a text")
        return render(template, messages, self._special_tokens, variables)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields text as soon as its characters are whole. `after` is what the tokens continue."""
        transcript = Transcript(Detokenizer(self.decode, after), ())
        for token in tokens:
            yield from transcript.add(token)
        yield from transcript.flush()


def _read(path: Path) -> Text:
    file = path / "tokenizer.json" if path.is_dir() else path
    config, template = file.parent / "tokenizer_config.json", file.parent / "chat_template.jinja"
    try:
        settings = _parse_config(config.read_text("utf-8-sig")) if config.exists() else {}
        if template.exists():
            settings["chat_template"] = template.read_text("utf-8-sig")
        return Text(file.read_text("utf-8-sig"), json.dumps(settings))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"tokenizer: expected a tokenizer.json or its folder: {error}") from None


def _parse_config(config: str) -> dict[str, Any]:
    try:
        settings = json.loads(config)
    except (ValueError, TypeError) as error:
        raise FormatError(f"the tokenizer's configuration is not a JSON object: {error}") from None
    if not isinstance(settings, dict):
        raise FormatError("the tokenizer's configuration is not a JSON object")
    return settings
