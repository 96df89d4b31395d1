"""Rewrites the Python tokenizers of Marian, M2M100 and ByT5 in the form of a tokenizer.json."""

from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode, import_protobuf

from delegate.schema.errors import UnsupportedError

_UNIGRAM, _NORMAL_PIECE, _USER_PIECE = 1, 1, 4  # in SentencePiece's enums
_UNMATCHABLE = "\uffff"  # not a character; it marks the tokens that only answers have


def rewritten(slow: Any) -> Any:
    """Ids past the slow tokenizer's own stand for its unknown token."""
    name = type(slow).__name__
    if name == "ByT5Tokenizer":
        tokenizer = _of_bytes(slow)
    elif name == "M2M100Tokenizer":
        tokenizer = _of_pieces(slow, slow.sp_model)
    elif name == "MarianTokenizer" and not slow.separate_vocabs:
        tokenizer = _of_pieces(slow, slow.spm_source)
        tokenizer.add_tokens(
            [AddedToken(x, normalized=False) for x in slow.supported_language_codes]
        )
    else:
        raise UnsupportedError(f"this {name} cannot be written as a tokenizer.json")
    added = [  # the slow tokenizer cuts these out before it normalizes
        AddedToken(
            x.content,
            single_word=x.single_word,
            lstrip=x.lstrip,
            rstrip=x.rstrip,
            normalized=False,
            special=x.special,
        )
        for _, x in sorted(slow.added_tokens_decoder.items())
    ]
    tokenizer.add_tokens(added)
    tokenizer.add_special_tokens([x for x in added if x.content in slow.all_special_tokens])
    *before, end = slow.encode("")
    special = [(slow.convert_ids_to_tokens(token), token) for token in (*before, end)]
    template = [*(text for text, _ in special[:-1]), "$A", special[-1][0]]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def spellings(slow: Any) -> list[str]:
    """Each token by its id. M2M100's languages may lie past the tokenizer's length."""
    known = slow.get_vocab() | getattr(slow, "lang_token_to_id", {})
    by_id = {token: text for text, token in known.items()}
    return [by_id.get(token, f"{_UNMATCHABLE}{token}") for token in range(max(by_id) + 1)]


def _of_bytes(slow: Any) -> Tokenizer:
    texts = spellings(slow)
    texts[slow.offset : slow.offset + 256] = map(bytes_to_unicode().get, range(256))
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    broken = decoders.Replace("\N{REPLACEMENT CHARACTER}", "")
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), broken])
    return tokenizer


def _of_pieces(slow: Any, processor: Any) -> Tokenizer:
    """SentencePiece cuts the text, and the pieces have the ids of a vocabulary of their own."""
    try:
        proto = import_protobuf().ModelProto.FromString(processor.serialized_model_proto())
    except ImportError:
        raise UnsupportedError(f"{type(slow).__name__} needs `pip install protobuf`") from None
    is_unigram = proto.trainer_spec.model_type == _UNIGRAM
    has_user_pieces = any(piece.type == _USER_PIECE for piece in proto.pieces)
    if proto.trainer_spec.byte_fallback or (has_user_pieces and not is_unigram):
        raise UnsupportedError(f"this {type(slow).__name__} cannot be written as a tokenizer.json")
    scores = {x.piece: x.score for x in proto.pieces if x.type in (_NORMAL_PIECE, _USER_PIECE)}
    texts = spellings(slow)
    texts += sorted(scores.keys() - texts)
    if is_unigram:
        whole = {
            *scores,
            *slow.added_tokens_encoder,
            *getattr(slow, "supported_language_codes", ()),
        }
        lowest = min(scores.values())
        vocabulary = [
            (
                text if text in whole or len(text) == 1 else _UNMATCHABLE + text,
                scores.get(text, lowest),
            )
            for text in texts
        ]
        tokenizer = Tokenizer(models.Unigram(vocabulary, slow.unk_token_id))
    else:
        ids = {text: token for token, text in enumerate(texts)}
        merges = _merges(scores)
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=slow.unk_token, fuse_unk=True))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(_UNMATCHABLE, ""),
            decoders.Replace("▁", " "),
            decoders.Fuse(),
            decoders.Replace(Regex(r"\A\s+|\s+\z"), ""),
        ]
    )
    return tokenizer


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece stores none: it joins the two neighbours that make the best-scored piece."""
    best_first = sorted(scores, key=lambda piece: -scores[piece])
    halves = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(1, len(piece)))
    return [pair for pair in halves if all(half in scores for half in pair)]


def _normalizer(spec: Any) -> normalizers.Normalizer:
    """The converter in transformers follows these settings only in its later versions."""
    steps: list[normalizers.Normalizer] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" +"), " "))
        steps.append(normalizers.Replace(Regex(r"\A | \z"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    if spec.escape_whitespaces:
        steps.append(normalizers.Replace(" ", "▁"))
    return normalizers.Sequence(steps)
