"""How a byte-level tokenizer cuts text into words, by the name in `tokenizer.ggml.pre`."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEADER = r"[^\r\n\p{L}\p{N}]?"  # one character, mostly a space, that joins the word after it
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEADER}{_UPPER}*{_LOWER}+", f"{_LEADER}{_UPPER}+{_LOWER}*"


def _pattern(words: list[str], digits: int, letters: str = r"\p{L}", trailer: str = "") -> str:
    number = rf"\p{{N}}{{1,{digits}}}"
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n{trailer}]*"
    return "|".join([*words, number, punctuation, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


def _by_letters(letters: str, digits: int) -> str:
    return _pattern([_CONTRACTION, f"{_LEADER}[{letters}]+"], digits, letters)


_LLAMA3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"}
_PATTERNS = {
    **dict.fromkeys([*_LLAMA3, "dbrx", "smaug-bpe"], _by_letters(r"\p{L}", 3)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "megrez", "kormo"], _by_letters(r"\p{L}", 1)),
    "qwen35": _by_letters(r"\p{L}\p{M}", 1),
    "tekken": _pattern([*_CASED_WORDS], 1, trailer="/"),
    **dict.fromkeys(
        ["gpt-4o", "llama4"],
        _pattern([f"{x}{_CONTRACTION}?" for x in _CASED_WORDS], 3, trailer="/"),
    ),
}
# Those that split as GPT-2, and those that first split off each digit.
_LIKE_GPT2 = {"default", "gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling"}
_BY_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
# These take a word that is a token whole, without merging, and start a text with the BOS token.
TAKE_WHOLE_WORDS = {*_LLAMA3, "tekken"}


def splitter(name: str) -> Any:
    """A pre-tokenizer, or None if the name is unknown."""
    if name in _PATTERNS:
        steps: list[Any] = [pre_tokenizers.Split(Regex(_PATTERNS[name]), "isolated")]
    elif name in _BY_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    elif name in _LIKE_GPT2:
        steps = []
    else:
        return None
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in _PATTERNS)
    return pre_tokenizers.Sequence([*steps, as_bytes])
