"""Between text and tokens: the tokenizer, the chat template, and decoding as tokens arrive."""

from __future__ import annotations

import datetime
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from delegate.schema.errors import FormatError, InputError, UnsupportedError

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_CONTEXT = 4  # tokens before a new one that may change how it is spelled


class Text:
    def __init__(self, definition: str, config: str) -> None:
        """Takes the contents of a tokenizer.json and of a tokenizer_config.json."""
        self.definition, self.config = definition, config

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

    @property
    def template(self) -> str | None:
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            found = {x.get("name"): x.get("template") for x in found if isinstance(x, dict)}
        found = found.get("default") if isinstance(found, dict) else found
        # transformers keeps the byte-order mark of a chat_template.jinja, so exports may hold one.
        return found.removeprefix("\N{BYTE ORDER MARK}") if isinstance(found, str) else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"expected text, found {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The prompt for the assistant's next turn."""
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not is_list or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise InputError('messages: expected a list like [{"role": "user", "content": "Hi"}]')
        if self.template is None:
            raise UnsupportedError("this model has no chat template; `complete` continues a text")
        try:
            return _compiled(self.template).render(
                self._special_tokens, messages=messages, add_generation_prompt=True, tools=None
            )
        except InputError:
            raise
        except (jinja2.TemplateSyntaxError, jinja2.exceptions.SecurityError) as error:
            raise FormatError(f"the chat template is not allowed to run: {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"the chat template fails on these messages: {error}") from None

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields text as soon as its characters are whole. `after` is what the tokens continue."""
        decode = self._tokenizer.decode
        starts = range(max(len(after) - _CONTEXT, 0), 0, -1)
        whole = (start for start in starts if _UNFINISHED not in decode(after[start:])[:1])
        window = list(after[next(whole, 0) :])
        done, shown = len(window), decode(window)
        text = shown
        for token in tokens:
            window.append(token)
            text = decode(window)
            if len(text) > len(shown) and not text.endswith(_UNFINISHED):
                yield text[len(shown) :]
                window = window[done:]
                done, shown = len(window), decode(window)
                text = shown
        if len(text) > len(shown):
            yield text[len(shown) :]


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


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> jinja2.Template:
    """Compiles a chat template in a sandbox, with the names and settings of transformers."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # A `generation` block only marks text for training.
    return sandbox.from_string(
        re.sub(r"({%-?\s*(?:end)?)generation(?=\s*-?%})", r"\1with", template)
    )


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")
