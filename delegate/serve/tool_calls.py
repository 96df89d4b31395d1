"""Finds the tool calls in a reply, in the formats that families of models are trained to write."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from delegate.llm.streaming import split_at

_OPENERS = (
    "<tool_call>",
    "<|tool_call|>",
    "<|tool_call_start|>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<function=",
)
_CLOSERS = ("</tool_call>", "<|/tool_call|>", "<|tool_call_end|>")
_INNER_MARKS = ("[ARGS]", "[CALL_ID]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
MARKS = {*_OPENERS, *_CLOSERS, *_INNER_MARKS}  # any of these may be a special token

_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_GAP = re.compile(rf"(?:[\s;]|{'|'.join(map(re.escape, _CLOSERS))})*")
_NAME = r"([\w.-]+)"
_JSON = json.JSONDecoder(strict=False)  # models put bare line breaks in strings

Tools = Mapping[str, Mapping[str, Any]]  # the schema of each one's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallFinder:
    """Passes a reply's text on as it comes, until what may be a call begins."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held = ""
        self._has_begun = self._holds_all = False

    def add(self, text: str) -> str:
        self._held += text
        if self._holds_all:
            return ""
        if not self._has_begun and self._held.lstrip().startswith(("{", "[")):
            self._holds_all = True  # some families write a call with no mark before it
            return ""
        passed, _, self._holds_all = split_at(self._held, _OPENERS)
        passed = passed.rstrip()  # space before a call is no part of the content
        self._held = self._held[len(passed) :]
        self._has_begun |= bool(passed)
        return passed

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls. What is no call of a given tool stays text."""
        text, content = self._held, ""
        calls, position = ([], 0) if self._has_begun else self._calls_at(text, 0)
        while opener := _OPENER.search(text, position):
            start = opener.start() if opener[0] == "<function=" else opener.end()
            found, end = self._calls_at(text, start)
            before = text[position : opener.start()]
            content += before.rstrip() if found else before + opener[0]
            calls, position = calls + found, end if found else opener.end()
        return content + text[position:], calls

    def _calls_at(self, text: str, position: int) -> tuple[list[Call], int]:
        """The calls that follow each other from there, and where they end."""
        calls: list[Call] = []
        while found := self._one_form(text[position:].lstrip()):
            more, rest = found
            gap = _GAP.match(rest)
            calls, position = calls + more, len(text) - len(rest) + (gap.end() if gap else 0)
        return calls, position

    def _one_form(self, text: str) -> tuple[list[Call], str] | None:
        for read in _READERS:
            try:
                found, rest = read(text, self._tools)
                if found and all(n in self._tools and isinstance(a, dict) for n, a in found):
                    return [Call(name, _dumps(arguments)) for name, arguments in found], rest
            except (ValueError, TypeError, KeyError, SyntaxError, RecursionError):
                continue
        return None


# A reader gives names with their arguments, and the text after them. It raises at another format.
_Found = tuple[list[tuple[str, Any]], str]


def _json_objects(text: str, tools: Tools) -> _Found:
    """{"name": ..., "arguments": {...}}, or a list of such: Qwen, Llama, Mistral, Granite, Phi."""
    value, end = _JSON.raw_decode(text)
    found = []
    for item in value if isinstance(value, list) else [value]:
        name, arguments = item["name"], item.get("arguments", item.get("parameters"))
        arguments = {} if len(item) == 1 else arguments
        found.append((name, json.loads(arguments) if isinstance(arguments, str) else arguments))
    return found, text[end:]


def _name_then_json(text: str, tools: Tools) -> _Found:
    """name[ARGS]{...} of newer Mistrals, and <function=name>{...}</function> of Llama 3.1."""
    head = _match(rf"{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]\s*|<function={_NAME}>\s*", text)
    arguments, end = _JSON.raw_decode(text, head.end())
    return [(head[1] or head[2], arguments)], text[end:].lstrip().removeprefix("</function>")


def _tagged_parameters(text: str, tools: Tools) -> _Found:
    """<function=name><parameter=key>value</parameter></function>: Qwen3-Coder and Qwen3.5."""
    call = _match(rf"<function={_NAME}>\s*((?:<parameter=.*?)?)</function>", text)
    pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL)
    return [(call[1], _typed(pairs, tools[call[1]]))], text[call.end() :]


def _tagged_pairs(text: str, tools: Tools) -> _Found:
    """name<arg_key>key</arg_key><arg_value>value</arg_value>: GLM."""
    call = _match(rf"{_NAME}\s*((?:<arg_key>.*?)?)</tool_call>", text)
    pairs = re.findall(
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", call[2], re.DOTALL
    )
    return [(call[1], _typed(pairs, tools[call[1]]))], text[call.end() :]


def _python_list(text: str, tools: Tools) -> _Found:
    """[name(key=value), ...]: LFM2, and Llama 3.2 and 4."""
    source = _match(r"\[.*?\](?=\s*(?:<\|tool_call_end\|>|\Z))", text)
    found = []
    for call in getattr(ast.parse(source[0], mode="eval").body, "elts", []):
        if not isinstance(call, ast.Call) or call.args or not all(x.arg for x in call.keywords):
            raise ValueError("not a call by keywords")
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        found.append((ast.unparse(call.func), arguments))
    return found, text[source.end() :]


_READERS: list[Callable[[str, Tools], _Found]] = [
    _json_objects,
    _name_then_json,
    _tagged_parameters,
    _tagged_pairs,
    _python_list,
]


def _match(pattern: str, text: str) -> re.Match[str]:
    found = re.match(pattern, text, re.DOTALL)
    if found is None:
        raise ValueError("another format")
    return found


def _typed(pairs: list[tuple[str, str]], schema: Mapping[str, Any]) -> dict[str, Any]:
    """These formats quote nothing, so only the schema tells the string "7" from the number."""
    arguments: dict[str, Any] = dict(pairs)
    for key, text in pairs:
        try:
            declared = schema["properties"][key]
            kinds = [each.get("type") for each in declared.get("anyOf", [declared])]
            is_text = text != "null" or kinds == ["string"]
            is_text &= any(kind and "string" in kind for kind in kinds)
        except (KeyError, TypeError, AttributeError):
            is_text = False
        if not is_text:
            arguments[key] = _value(text)
    return arguments


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _dumps(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False)
