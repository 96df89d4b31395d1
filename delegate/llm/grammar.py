"""Which tokens may come next under a JSON schema. llguidance works that out on the host."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from delegate.schema.errors import InputError, UnsupportedError

# These override a schema's own. Given free whitespace, a weak model would never finish.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": False,
    "lenient": False,
}
# llguidance recurses along chains of references, and a long one overflows the stack.
_MOST_REFERENCE_DEPTH = 1000
_MOST_PROPERTIES = 500  # of one object; the time to compile them grows with their square


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise UnsupportedError("json_schema needs llguidance: `pip install llguidance`") from None
    return llguidance


def read_vocabulary(definition: str) -> Any:
    """llguidance's form of a tokenizer.json, with an end token of its own: each reply has its own
    stop tokens, or none, and llguidance would take some text for the end."""
    library = _llguidance()
    try:
        parsed = json.loads(definition)
        pieces, added = parsed["model"]["vocab"], parsed.get("added_tokens") or []
        ids = [*(pieces.values() if isinstance(pieces, dict) else ()), *(x["id"] for x in added)]
        end = max([len(pieces) - 1, *ids]) + 1
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        token = {"id": end, "content": "<|end of grammar|>", "special": True, **flags}
        parsed |= {"added_tokens": [*added, token], "truncation": None, "padding": None}
        return library.LLTokenizer(json.dumps(parsed), eos_token=end)
    except (ValueError, TypeError, KeyError) as error:
        raise UnsupportedError(f"json_schema cannot use this tokenizer: {error}") from None


def _reference_depth(value: Any, depth: int = 0) -> int:
    """The sum of how deep each `$ref` lies, which bounds the depth of any chain of them.

    It refuses an object with too many properties on its way.
    """
    if isinstance(value, list):
        return sum(_reference_depth(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return 0
    for listed in map(value.get, ("properties", "required")):
        if isinstance(listed, dict | list) and len(listed) > _MOST_PROPERTIES:
            raise ValueError(f"an object has over {_MOST_PROPERTIES} properties")
    return depth * ("$ref" in value) + _reference_depth(list(value.values()), depth)


class Grammar:
    def __init__(self, schema: Any, vocabulary: Any, size: int, stop_ids: Collection[int]) -> None:
        """`vocabulary` is from `read_vocabulary`, and `size` is the number of logits."""
        if not isinstance(schema, Mapping):
            raise InputError(f"json_schema: expected a dict, found {schema!r:.80}")
        library = _llguidance()
        try:
            text = json.dumps(dict(schema), allow_nan=False)
            if _reference_depth(json.loads(text)) > _MOST_REFERENCE_DEPTH:
                raise ValueError(f"the depths of its $refs add up to over {_MOST_REFERENCE_DEPTH}")
            source = library.LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"json_schema: {error}") from None
        limits = library.LLParserLimits(verbose_errors=False)
        self._matcher = library.LLMatcher(vocabulary, source, log_level=0, limits=limits)
        self._size, self._end = size, vocabulary.eos_token
        self._stop_ids = [token for token in stop_ids if 0 <= token < size]
        self._position = -1  # of the last token accepted
        self._check()

    def mask(self) -> np.ndarray:
        """A bit for each token, in int32 words. A stop token may follow a whole value."""
        given = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(given, count=self._size + -self._size % 32, bitorder="little")
        allowed[min(self._end, self._size) :] = 0
        allowed[self._stop_ids] |= self.is_whole()
        if not allowed.any():
            raise InputError("json_schema: no token of the model continues this reply")
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def is_whole(self) -> bool:
        """Whether the value may end here, though it may also go on, as a number can."""
        return bool(self._matcher.is_accepting())

    def accept(self, token: int, position: int) -> bool:
        """Returns whether nothing can follow. A repeated step accepts nothing twice."""
        if position > self._position:
            self._position = position
            self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().removesuffix("\n<non-verbose/>")
            raise InputError(f"json_schema: {reason:.300}")
