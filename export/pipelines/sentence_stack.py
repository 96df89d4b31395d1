"""A sentence-transformers model, read from its files: a transformer and the modules after it."""

import copy
from typing import Any

from tokenizers import normalizers
from torch import Tensor, nn

from delegate.export.pipelines.sentence_modules import load_module, refuse_unknown
from delegate.export.pipelines.text import Backbone, Reading, longest_input
from delegate.export.pretrained import Pretrained
from delegate.schema.errors import InputError, UnsupportedError

_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each `transformer_task`: the output that is read, and the feature that it becomes.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# `encode` and `predict` read neither the lengths of queries and documents, nor `unpad_inputs`.
_SETTINGS = (
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
    *("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"),
)
# The encoder-decoders of which sentence-transformers runs only the encoder.
_ENCODER_ONLY = (
    *("t5", "mt5", "umt5", "longt5", "udop", "switch_transformers", "t5gemma", "t5gemma2"),
    *("prophetnet", "blenderbot", "blenderbot-small", "m2m_100", "pegasus", "pegasus_x", "marian"),
)


def saved_as(source: Pretrained) -> str | None:
    """The class of sentence-transformers that saved the model, if one did."""
    if source.json("modules.json") is None:
        return None
    return str(model_settings(source).get("model_type", "SentenceTransformer"))


def model_settings(source: Pretrained) -> dict[str, Any]:
    return source.json("config_sentence_transformers.json") or {}


class Stack(nn.Module):
    """Takes padded tokens by name, and returns one of the features that its modules make."""

    def __init__(
        self, source: Pretrained, config: dict[str, Any], after: list[nn.Module], result: str
    ) -> None:
        """`config` is that of the module `Transformer`."""
        super().__init__()
        refuse_unknown("Transformer", config, _SETTINGS)
        self.task = config.get("transformer_task", "feature-extraction")
        if self.task not in _OUTPUTS:
            raise UnsupportedError(f"the transformer_task {self.task} is not supported")
        modalities = config.get("modality_config") or {}
        call = modalities.get("message") or modalities.get("text") or {}
        self.output = call.get("method_output_name", _OUTPUTS[self.task][0])
        if call.get("method", "forward") != "forward" or not isinstance(self.output, str):
            raise UnsupportedError(f"the modality_config {call} is not supported")
        self.feature = config.get("module_output_name", _OUTPUTS[self.task][1])
        self.backbone = Backbone(_transformer(source, self.task))
        self.after, self.result = nn.ModuleList(after), result
        self.reading = _reading(source, config, modalities.get("message"))

    @property
    def padding_sides(self) -> tuple[str, ...]:
        """Pooling takes the tokens to come first; a head may read the last position."""
        return ("right",) if self.task == "feature-extraction" else ("right", "left")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        prompt_length: Tensor,
        token_type_ids: Tensor | None = None,
    ) -> tuple[Tensor]:
        features = {"attention_mask": attention_mask, "prompt_length": prompt_length}
        features[self.feature] = self.backbone(input_ids, attention_mask, token_type_ids)[
            self.output
        ]
        for module in self.after:
            module(features)
        return (features[self.result],)


def saved_stack(source: Pretrained, result: str) -> Stack:
    """The one that modules.json lists."""
    try:
        listed = [(str(entry["type"]), str(entry["path"])) for entry in source.json("modules.json")]
        (first, folder), *rest = [(_kind(path), folder) for path, folder in listed]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{source.name}/modules.json is no list of modules: {error!r}") from None
    if first != "Transformer" or folder:
        raise UnsupportedError(f"the first module, {first} in {folder!r}, is not supported")
    configs = (source.json(f"sentence_{name}_config.json") for name in _CONFIG_NAMES)
    after = [load_module(source, kind, folder) for kind, folder in rest]
    return Stack(source, next(filter(None, configs), {}), after, result)


def default_stack(source: Pretrained, task: str, after: list[nn.Module], result: str) -> Stack:
    """What sentence-transformers makes of a model that it did not save."""
    config: dict[str, Any] = {"transformer_task": task}
    if template := source.tokenizer.chat_template:
        hints = ("content[0]", ".type", "'type'", '"type"', "message.content[")
        is_structured = any(hint in template for hint in hints)
        config["modality_config"] = {
            "message": {"format": "structured" if is_structured else "flat"}
        }
    return Stack(source, config, after, result)


def prompt_settings(saved: dict[str, Any], built_in: tuple[str, ...] = ()) -> dict[str, Any]:
    given = dict.fromkeys(built_in) | (saved.get("prompts") or {})
    prompts = {name: text or "" for name, text in given.items()}
    default = saved.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise InputError(f"the default prompt {default!r} is not among the prompts {[*prompts]}")
    return {"prompts": prompts, "default_prompt": prompts.get(default, "")}


def _kind(path: str) -> str:
    if not path.startswith("sentence_transformers."):
        raise UnsupportedError(f"the module {path} is the model's own code, which is never run")
    return path.rpartition(".")[2]


def _transformer(source: Pretrained, task: str) -> Any:
    model = source.model
    if task == "feature-extraction":
        has_decoder = source.config.model_type in _ENCODER_ONLY and hasattr(model, "get_encoder")
        return model.get_encoder() if has_decoder else model.base_model
    head = "ForCausalLM" if task == "text-generation" else "ForSequenceClassification"
    if not (source.architecture.endswith(head) or (source.is_language_model and "LM" in head)):
        raise UnsupportedError(f"{source.architecture} lacks the head of a model {head}")
    return model


def _reading(source: Pretrained, config: dict[str, Any], message: dict[str, Any] | None) -> Reading:
    tokenizer = source.tokenizer
    if config.get("do_lower_case"):
        tokenizer = copy.deepcopy(tokenizer)
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    processing = config.get("processing_kwargs") or {}
    refuse_unknown("processing_kwargs", processing, ("text", "chat_template"))
    text, template = processing.get("text") or {}, processing.get("chat_template") or {}
    refuse_unknown("processing_kwargs", text, ("max_length",))
    refuse_unknown("the chat template", dict.fromkeys(template, True), ("add_generation_prompt",))
    limit = text.get("max_length") or config.get("max_seq_length") or tokenizer.model_max_length
    # A length that is stated may exceed the trained one, where positions need no table.
    has_table = any(
        "position" in name or "wpe" in name for name, _ in source.model.named_parameters()
    )
    is_stated = bool(text.get("max_length") or config.get("max_seq_length"))
    chat = message and {
        "structured": message.get("format") == "structured",
        "add_generation_prompt": bool(template.get("add_generation_prompt")),
    }
    longest = limit if is_stated and not has_table else longest_input(source.model, limit)
    return Reading(tokenizer, longest, chat=chat or None)
