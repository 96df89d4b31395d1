"""Renders a chat template as transformers' `apply_chat_template` does, in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.meta
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from delegate.schema.errors import FormatError, InputError

_REASONING = ("reasoning_content", "thinking", "reasoning")  # a message's names for one thing
_CONTINUE_HERE = "CONTINUE_THE_MESSAGE_HERE "


def render(
    template: str, messages: Any, special_tokens: Mapping[str, str], variables: Mapping[str, Any]
) -> str:
    compiled, names = _compiled(template)
    try:
        turns, given = _turns(messages), _plain(variables)
    except RecursionError:
        raise InputError("messages: they, or a variable, are nested too deeply") from None
    continues = given.pop("continue_final_message", False)
    defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues}
    for name, value in given.items():
        is_default = name in defaults and value is defaults[name]
        if name == "messages" or not (name in names or is_default):
            raise InputError(f"{name:.80}: it is no option, and the chat template never reads it")
    _check_lists(given)
    if continues:
        if given.get("add_generation_prompt") or not isinstance(turns[-1].get("content"), str):
            raise InputError(
                "continue_final_message: it needs a last message of text, and no generation prompt"
            )
        turns[-1]["content"] += _CONTINUE_HERE
    try:
        text = compiled.render({**special_tokens, **defaults, **given, "messages": turns})
    except InputError:
        raise
    except jinja2.exceptions.SecurityError as error:
        raise FormatError(f"the chat template is not allowed to run: {error}") from None
    except Exception as error:  # a template is a program, and may fail in any way
        raise InputError(f"the chat template fails on these messages: {error}") from None
    return _until_continuation(text) if continues else text


def _turns(messages: Any) -> list[dict[str, Any]]:
    turns = _plain(messages) if isinstance(messages, list | tuple) else []
    if not turns or not all(isinstance(turn, dict) and "role" in turn for turn in turns):
        raise InputError('messages: expected a list like [{"role": "user", "content": "Hi"}]')
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
    for turn in turns:
        if found := [turn[key] for key in _REASONING if key in turn]:
            turn.setdefault("thinking", found[0])
            turn["reasoning_content"] = found[0]
    return turns


def _plain(value: Any) -> Any:
    """A copy made of JSON's types: a template comes from a file, and must call no one's methods."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # of an enum too, this is the text itself
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: _plain(getattr(value, x.name)) for x in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):  # as the messages of OpenAI's client have
        return _plain(value.model_dump())
    return f"<{type(value).__name__}>"


def _check_lists(variables: dict[str, Any]) -> None:
    advice = {"tools": "; `transformers.utils.get_json_schema` makes one of a function"}
    for name in ("tools", "documents"):
        items = [] if variables.get(name) is None else variables[name]
        if not isinstance(items, list | tuple) or not all(isinstance(x, dict) for x in items):
            raise InputError(f"{name}: expected a list of dicts{advice.get(name, '')}")


def _until_continuation(text: str) -> str:
    before, mark, after = text.rpartition(_CONTINUE_HERE.strip())
    if not mark:
        raise InputError("continue_final_message: the chat template drops the last message")
    return before if after.startswith(" ") else before.rstrip()  # as the template trims messages


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> tuple[jinja2.Template, set[str]]:
    """The template, with the names and settings of transformers, and the variables it reads."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # A `generation` block only marks text for training.
    source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", template)
    try:
        names = jinja2.meta.find_undeclared_variables(sandbox.parse(source))
        return sandbox.from_string(source), names
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise FormatError(f"the chat template is not allowed to run: {error}") from None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")
