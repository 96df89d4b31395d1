"""/v1/chat/completions"""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from delegate.llm import Reply
from delegate.llm.streaming import Decode, Detokenizer
from delegate.serve import limits
from delegate.serve.bodies import Fields
from delegate.serve.engine import Update
from delegate.serve.generation import IGNORED, LARGEST_INTEGER, Generation, checked_schema
from delegate.serve.logprobs import Entry, Token
from delegate.serve.models import Generator
from delegate.serve.tool_calls import MARKS, Call, CallFinder

_ANY_OBJECT = {"type": "object"}
_UNFINISHED = {"logprobs": None, "finish_reason": None}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Chat(Generation):
    id_prefix, prompt_field = "chatcmpl-", "messages"
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Generator, name: str, fields: Fields) -> None:
        super().__init__(model, name, fields)
        options = self.options
        self._messages = _messages(fields, model.text.template or "")
        for field in ("max_tokens", "max_completion_tokens"):
            length = options.max_new_tokens
            options.max_new_tokens = fields.number(field, int, 1, LARGEST_INTEGER, length)
        likeliest = fields.number("top_logprobs", int, 0, limits.LOGPROBS, 0)
        if fields.take("logprobs", bool):
            options.logprobs = likeliest
        elif likeliest:
            raise fields.error("top_logprobs", "it needs logprobs to be true")
        options.json_schema = _response_schema(fields)
        self._variables = dict(fields.take("chat_template_kwargs", dict, default={}))
        for field, kind in (("documents", list), ("reasoning_effort", str)):
            if value := fields.take(field, kind):
                self._variables[field] = value
        self._most_calls = None if fields.take("parallel_tool_calls", bool, default=True) else 1
        self._tools = self._read_tools(fields)
        self._finders = [CallFinder(self._tools) for _ in range(self.n if self._tools else 0)]
        self._unsent: list[list[Entry]] = [[] for _ in range(self.n)]
        fields.one_of("modalities", ["text"])
        fields.one_of("verbosity", "medium")
        fields.finish(*IGNORED)

    def prepare(self) -> list[Reply[str]]:
        prompt = self.encode(self.model.text.render(self._messages, **self._variables), False)
        decode = self._decode_with_marks() if self._tools else self.model.text.decode
        return self.replies(prompt, [Detokenizer(decode) for _ in range(self.n)])

    def openings(self) -> list[dict[str, Any]]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": n, "delta": delta, **_UNFINISHED} for n in range(self.n)]

    def streamed(self, choice: dict[str, Any]) -> list[dict[str, Any]]:
        """As with OpenAI, the finish reason comes alone: some clients read no more of its chunk."""
        if not (choice["finish_reason"] and choice["delta"]):
            return [choice]
        return [{**choice, "finish_reason": None}, {**choice, "delta": {}, "logprobs": None}]

    def choice(self, update: Update, logprobs: list[Entry] | None) -> dict[str, Any] | None:
        index, text, _, reason = update
        calls: list[Call] = []
        if self._tools:
            text = self._finders[index].add(text)
            if reason:
                rest, calls = self._finders[index].finish()
                text += rest
        if logprobs is not None:
            self._unsent[index] += logprobs
        if not (text or reason):
            return None
        message: dict[str, Any] = {"content": text} if text else {}
        if not self.streams:
            message = {
                "role": "assistant",
                "content": text or (None if calls else ""),
                "refusal": None,
            }
        if calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": place} if self.streams else {})
                for place, call in enumerate(calls[: self._most_calls])
            ]
        entries, self._unsent[index] = self._unsent[index], []
        return {
            "index": index,
            "delta" if self.streams else "message": message,
            "logprobs": None if logprobs is None else _listed(entries),
            "finish_reason": "tool_calls" if calls and reason == "stop" else reason,
        }

    def _read_tools(self, fields: Fields) -> dict[str, Any]:
        """Gives the tools to the template, and returns the schemas of those that may be called."""
        given, schemas, is_strict = fields.take("tools", list, default=[]), {}, False
        for tool in fields.each("tools", given, limits.TOOLS):
            tool.one_of("type", "function", required=True)
            function = tool.inner("function", required=True)
            parameters = function.take("parameters", dict, default=_NO_PARAMETERS)
            schemas[function.need("name", str)] = checked_schema("tools", parameters)
            is_strict |= function.take("strict", bool, default=False)
        mode, names = _tool_choice(fields, list(schemas))
        if mode == "none":
            return {}
        self._variables["tools"] = [tool for tool in given if tool["function"]["name"] in names]
        schemas = {name: schemas[name] for name in names}
        answer = self.options.json_schema
        if mode == "required" or answer is not None:
            forms = [_call_schema(*pair, number) for number, pair in enumerate(schemas.items())]
            if mode == "auto" and answer is not None:
                forms.append({"$id": "urn:answer", **answer})
            self.options.json_schema = checked_schema("tools", {"anyOf": forms})
        elif is_strict:
            problem = 'strict needs a tool_choice of "required" or of a function'
            raise fields.error("tools", problem, "unsupported_value")
        return schemas

    def _decode_with_marks(self) -> Decode:
        """Keeps those special tokens that mark a call."""
        text = self.model.text
        hidden = {token for spelling, token in text.special_ids.items() if spelling not in MARKS}

        def decode(tokens: Sequence[int]) -> str:
            return text.decode([token for token in tokens if token not in hidden], False)

        return decode


def _messages(fields: Fields, template: str) -> list[dict[str, Any]]:
    """In the form that chat templates take."""
    messages = []
    names: dict[str, str] = {}  # of the functions called, by the id of the call
    for given in fields.each("messages", fields.need("messages", list)):
        roles = "user", "assistant", "system", "developer", "tool"
        role = given.one_of("role", *roles, required=True)
        role = "system" if role == "developer" and role not in template else role
        message = {"role": role, "content": _content(given, role), "name": given.take("name", str)}
        if role == "assistant":
            calls = given.each("tool_calls", given.take("tool_calls", list, default=[]))
            message["tool_calls"] = [_earlier_call(call) for call in calls] or None
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"] or ()}
            message |= {key: given.take(key, str) for key in ("reasoning_content", "reasoning")}
        if role == "tool":
            message["tool_call_id"] = given.need("tool_call_id", str)
            message["name"] = message["name"] or names.get(message["tool_call_id"])
        given.finish("annotations", "parsed")  # OpenAI's client sends back what it was given
        messages.append(message)
    return messages


def _content(message: Fields, role: str) -> str:
    if role == "assistant":
        refusal = message.take("refusal", str, default="")
        content = message.take("content", str, list, default=refusal)
    else:
        content = message.need("content", str, list)
    if isinstance(content, str):
        return content
    parts = message.each("content", content)
    return "\n".join(x.need(x.one_of("type", "text", "refusal", required=True), str) for x in parts)


def _earlier_call(call: Fields) -> dict[str, Any]:
    call.one_of("type", "function")
    function = call.inner("function", required=True)
    name, arguments = function.need("name", str), function.need("arguments", str, dict)
    try:  # templates take an object, and would quote a string again
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise function.error("arguments", f"expected JSON: {error}") from None
    called = {"name": name, "arguments": arguments}
    return {"id": call.need("id", str), "type": "function", "function": called}


def _response_schema(fields: Fields) -> dict[str, Any] | None:
    given = fields.inner("response_format")
    kind, schema = given.one_of("type", "text", "json_object", "json_schema"), None
    if kind == "json_schema":
        described = given.inner("json_schema", required=True)
        schema = checked_schema("response_format", described.need("schema", dict))
        described.finish("name", "description", "strict")
    given.finish()
    return _ANY_OBJECT if kind == "json_object" else schema


def _tool_choice(fields: Fields, names: list[str]) -> tuple[str, list[str]]:
    """One of "none", "auto" and "required", and the tools that it applies to."""
    given = fields.take("tool_choice", str, dict, default="auto")
    choice = Fields({"type": given} if isinstance(given, str) else given, "tool_choice")
    mode = choice.one_of("type", "auto", "none", "required", "function", required=True)
    if mode == "function":
        name = choice.inner("function", required=True).need("name", str)
        mode, names = "required", [name] if name in names else []
    if mode == "required" and not names:
        raise fields.error("tool_choice", "it asks for a tool that `tools` lacks")
    return mode if names else "none", names


def _call_schema(name: str, parameters: dict[str, Any], number: int) -> dict[str, Any]:
    # With an id of their own, the parameters' references keep their meaning inside another schema.
    arguments = {"$id": f"urn:tool:{number}", **_ANY_OBJECT, **parameters}
    properties = {"name": {"const": name}, "arguments": arguments}
    return {**_NO_PARAMETERS, "properties": properties, "required": list(properties)}


def _tool_call(call: Call) -> dict[str, Any]:
    # Mistral's templates accept only ids of nine letters and digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}


def _listed(entries: list[Entry]) -> dict[str, Any]:
    def described(token: Token) -> dict[str, Any]:
        return {"token": token.text, "bytes": list(token.spelling), "logprob": token.logprob}

    content = [
        {**described(entry.chosen), "top_logprobs": list(map(described, entry.likeliest))}
        for entry in entries
    ]
    return {"content": content, "refusal": None}
