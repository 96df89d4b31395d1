"""`text2text-generation`: T5, BART and other models from text to text."""

from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from delegate.export.pipelines.encoder_decoder import generation_parts, source_capacity
from delegate.export.pipelines.parts import Options, Parts
from delegate.export.pipelines.slow_tokenizers import rewritten, spellings
from delegate.export.pretrained import Pretrained, loading
from delegate.llm.text import Text
from delegate.schema.errors import InputError, UnsupportedError

# They show whether tokenizing is right. fp16 finds its ranges on them: function words, digits and
# marks bring the largest activations.
_SAMPLES = (
    "Summarize: The ferry left the harbour at 7:45, and by noon (despite a strong wind) it had "
    "reached the island. “Is this the last stop?” asked one of the 312 passengers. It was not.",
    "Translate to German: What do you think of  this café?",
    "Q: 12 + 30 = ? A:",
)
_UNTIDY = "a . a ? a ! a , a ' a n't a 'm a 's a 've a 're"
_SHORTEST_EXAMPLE = 3  # torch fixes a size whose example is 1


def fits(source: Pretrained) -> bool:
    is_listed = source.architecture in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values()
    return is_listed and source.config.is_encoder_decoder


def parts(source: Pretrained, options: Options) -> Parts:
    if not fits(source):
        raise UnsupportedError(f"{source.architecture} does not generate text from text")
    model, tokenizer = source.model, _tokenizer(source)
    samples = tokenizer(list(_SAMPLES), verbose=False).input_ids
    stored, settings = stored_tokenizer(tokenizer, samples)
    capacity = source_capacity(model)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    padded = ([0] * (_SHORTEST_EXAMPLE - len(ids)) + ids for ids in samples)
    sources = [torch.tensor([ids[1 - capacity :]]) % vocabulary for ids in padded]
    made = generation_parts(model, sources, options)
    made.tokenizer = stored
    made.settings |= settings | {"truncated_length": int(min(tokenizer.model_max_length, capacity))}
    return made


def _tokenizer(source: Pretrained) -> Any:
    """The model's own, even if it has no tokenizer.json."""
    try:
        return source.tokenizer
    except UnsupportedError:
        if not any(map(source.file, ("tokenizer_config.json", "vocab.json"))):
            raise
    except ImportError as error:  # of sentencepiece
        raise UnsupportedError(" ".join(str(error).split())) from None
    try:
        with loading(source.name):
            return AutoTokenizer.from_pretrained(source.name, trust_remote_code=False)
    except InputError as error:
        raise UnsupportedError(str(error)) from None


def stored_tokenizer(tokenizer: Any, samples: list[list[int]]) -> tuple[Any, dict[str, Any]]:
    """The file's tokenizer, which must encode the sample texts as `samples`, and its settings."""
    settings = {"cut": tokenizer.truncation_side, "tidies_spaces": tidies_spaces(tokenizer)}
    stored, known = tokenizer, None
    if not hasattr(tokenizer, "backend_tokenizer"):
        stored, known = rewritten(tokenizer), len(spellings(tokenizer))
        settings |= {"known_tokens": known, "unknown_token": tokenizer.unk_token_id}
    for found, expected in zip(map(Text.of(stored).encode, _SAMPLES), samples):
        if [x if known is None or x < known else tokenizer.unk_token_id for x in found] != expected:
            raise UnsupportedError(f"{type(tokenizer).__name__} does more than its tokenizer.json")
    added = [token for token in tokenizer.encode("") if token != tokenizer.eos_token_id]
    if hasattr(tokenizer, "src_lang") and len(added) == 1:
        settings["source_language"] = added[0]
    return stored, settings


def tidies_spaces(tokenizer: Any) -> bool:
    """Whether `decode` drops the space before a mark. Some tokenizers ignore that setting."""
    ids = tokenizer.encode(_UNTIDY, add_special_tokens=False, verbose=False)
    return bool(tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False))
