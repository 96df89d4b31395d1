"""The tokenizer that a GGUF file describes, as llama.cpp would run it."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from delegate.export.gguf.file import GgufFile, gguf
from delegate.export.gguf.splitting import TAKE_WHOLE_WORDS, splitter
from delegate.export.messages import warn
from delegate.schema.errors import UnsupportedError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_TEMPLATE = "tokenizer.chat_template"
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp stops at these too, since many files name only one of a model's stop tokens.
_TURN_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"}
_TURN_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<eos>", "<turn|>", "<|tool_response>"}
_KEEP_SPACES = {"<unk>", "<s>", "<|endoftext|>"}  # Phi-3's other tokens swallow those that follow


def _get(file: GgufFile, key: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{key}", default)


def _is_gemma4(file: GgufFile) -> bool:
    return "gemma4" in (_get(file, "model"), _get(file, "pre"))


def stop_ids(file: GgufFile) -> list[int]:
    named = [_get(file, f"{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = _get(file, "tokens")
    tokens = tokens if isinstance(tokens, list) else []
    spelled = [number for number, token in enumerate(tokens) if token in _TURN_ENDS]
    return sorted({*spelled, *(token for token in named if isinstance(token, int))})


def tokenizer_of(file: GgufFile) -> Any:
    """A transformers tokenizer with the file's chat template, or None if it has no vocabulary."""
    kind = _get(file, "model", "none")
    if kind in ("none", "no_vocab") or not _get(file, "tokens"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
        raise UnsupportedError(
            f"{file.path} has a tokenizer of the kind {kind!r:.60}; pass the model's `tokenizer`"
        )
    is_byte_level = kind == "gpt2" and not _is_gemma4(file)
    try:
        return _assembled(file, _byte_level(file) if is_byte_level else _sentencepiece(file))
    except (ImportError, Warning):
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise file.damaged(f"its tokenizer cannot be built: {error}") from error


def _vocabulary(file: GgufFile) -> dict[str, int]:
    return {token: number for number, token in enumerate(_get(file, "tokens"))}


def _listed_merges(file: GgufFile) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in _get(file, "merges", [])]


def _byte_level(file: GgufFile) -> Tokenizer:
    rule, merges = _get(file, "pre", "default"), _listed_merges(file)
    tokenizer = Tokenizer(BPE(_vocabulary(file), merges, ignore_merges=rule in TAKE_WHOLE_WORDS))
    if (words := splitter(rule)) is None:
        warn(
            f"{file.path} splits text by the unknown rule {rule!r:.60}, so GPT-2's is used; "
            "for the same tokens as in training, pass the model's own `tokenizer`"
        )
        words = splitter("gpt-2")
    tokenizer.pre_tokenizer, tokenizer.decoder = words, decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile) -> Tokenizer:
    tokens, vocabulary = _get(file, "tokens"), _vocabulary(file)
    kinds = _get(file, "token_type", [gguf.TokenType.NORMAL] * len(tokens))
    scored = zip(tokens, _get(file, "scores", [0.0] * len(tokens)), kinds)
    scores = {token: score for token, score, kind in scored if kind == gguf.TokenType.NORMAL}
    unknown = tokens[_get(file, "unknown_token_id", 0)]
    # Gemma 4's scores are placeholders.
    merges = _listed_merges(file) if _is_gemma4(file) else generate_merges(vocabulary, scores)
    if _is_gemma4(file) and not merges:
        raise ValueError("it lists no merges")
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixes = bool(_get(file, "add_space_prefix", True)) and not _is_gemma4(file)
    spelling = [*[normalizers.Prepend(_SPACE)] * prefixes, normalizers.Replace(" ", _SPACE)]
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(spelling)
    tokenizer.decoder = decoders.Sequence([*reading, *[decoders.Strip(" ", 1, 0)] * prefixes])
    return tokenizer


def _assembled(file: GgufFile, tokenizer: Tokenizer) -> Any:
    """Adds the tokens that are matched whole, those around a text, and the chat template."""
    tokens, types = _get(file, "tokens"), gguf.TokenType
    whole = (types.CONTROL, types.UNKNOWN, types.USER_DEFINED)
    is_pieces = _get(file, "model") == "llama"
    is_phi3 = is_pieces and file.metadata.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != types.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in _KEEP_SPACES,
            )
            for token, kind in zip(tokens, _get(file, "token_type", []))
            if kind in whole or token in _TURN_ENDS
        ]
    )
    ids = {name: _get(file, f"{key}_token_id") for name, key in _NAMED.items()}
    ids |= {name: n for name, n in (("bos", 1), ("eos", 2)) if is_pieces and ids[name] is None}
    named = {name: tokens[n] for name, n in ids.items() if n is not None and n < len(tokens)}
    adds_bos = _get(file, "add_bos_token", is_pieces or _get(file, "pre") in TAKE_WHOLE_WORDS)
    adds_bos = adds_bos or _is_gemma4(file)  # its first files wrongly say that it has none
    # Naming a token makes it special, and a converter may name an ordinary one, such as "!".
    needs_bos = adds_bos or "bos_token" in str(_chat_templates(file))
    kinds = dict(enumerate(_get(file, "token_type", [])))
    for name in {"unk", "pad", *["bos"] * (not needs_bos)} & named.keys():
        if kinds.get(ids[name]) == types.NORMAL:
            del named[name]
    before = ["bos"] * bool(adds_bos and "bos" in named)
    after = ["eos"] * bool(_get(file, "add_eos_token") and "eos" in named)
    special = [{"id": name, "ids": [ids[name]], "tokens": [named[name]]} for name in before + after]
    tokenizer.post_processor = TemplateProcessing([*before, "$A", *after], special_tokens=special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=_chat_templates(file),
        **{f"{name}_token": token for name, token in named.items()},
    )


def _chat_templates(file: GgufFile) -> Any:
    """The one template, or all by name if there are others, such as `tool_use`."""
    default, prefix = file.metadata.get(_TEMPLATE), f"{_TEMPLATE}."
    named = {
        key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)
    }
    return named | {"default": default} if named and default is not None else named or default
