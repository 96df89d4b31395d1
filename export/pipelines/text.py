"""What the tasks on text share: a method on padded tokens, and how the runtime may batch them."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from delegate.export.example_inputs import tie_dims
from delegate.export.pipelines.parts import is_close
from delegate.export.prepare import Prepared, prepare
from delegate.llm.text import Text
from delegate.pipelines.text import padded
from delegate.pipelines.tokens import ChatTokenizer, Item, Tokenizer, Tokens
from delegate.schema.errors import UnsupportedError

# They show whether tokenizing and padding are right, and give fp16 its ranges.
_TEXTS = ("The quick brown fox jumps over the lazy dog.", "Is it true?", "Naïve  CAFÉ, 日本 42!")
_BATCH_ACTIVATIONS = 16384 * 384  # tokens times width; a feed-forward layer then takes 100 MB
_BATCH_ROWS = 4096
_UNLIMITED = 1 << 20  # tokens; transformers marks a missing limit with a huge number


class Reading(NamedTuple):
    """How a task turns its items into tokens."""

    tokenizer: Any
    max_length: int
    takes_pairs: bool = False
    chat: dict[str, bool] | None = None  # see `ChatTokenizer`


class Backbone(nn.Module):
    """Passes a transformers model the inputs that it declares."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._accepted = set(inspect.signature(model.forward).parameters)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None
    ) -> Any:
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        given |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tie_dims(self.model, (), given)
        options = {**given, "use_cache": False, "logits_to_keep": 1}
        accepted = {name: x for name, x in options.items() if name in self._accepted}
        return self.model(**accepted, return_dict=True)


def longest_input(model: Any, limit: int) -> int:
    """`limit`, or the positions that the model has if they are fewer."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    for module in model.modules():
        table = getattr(module, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            positions = table.num_embeddings - table.padding_idx - 1  # RoBERTa starts after it
    return int(min(limit, positions if positions > 0 else limit, _UNLIMITED))


def text_method(
    module: nn.Module, config: Any, reading: Reading, sides: tuple[str, ...], **fixed: Tensor
) -> tuple[Prepared, dict[str, Any]]:
    """The graph of `module`, with its settings for `TextPipeline`.

    The module takes `input_ids`, `attention_mask`, `token_type_ids` and the `fixed` inputs by
    name, and returns a tuple. `sides` are those on which it might be padded.
    """
    tokenizer, config = reading.tokenizer, config.get_text_config()
    rows = _sample_tokens(reading)
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] * ("token_type_ids" in tokenizer.model_input_names)
    pad_ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    pad_id = next(token for token in pad_ids if isinstance(token, int) and token >= 0)

    def inputs(batch: list[Tokens], side: str) -> dict[str, Tensor]:
        arrays = padded(batch, side, pad_id)
        return {name: torch.from_numpy(arrays[name]) for name in names} | fixed

    def reproduces(batch: list[Tokens], side: str, expected: Tensor) -> bool:
        try:
            return is_close(module(**inputs(batch, side))[0], expected)
        except (ValueError, AssertionError):  # a decoder with no padding token refuses batches
            return False

    with torch.no_grad():
        module.eval()
        try:
            alone = torch.cat([module(**inputs([row], "none"))[0] for row in rows])
        except Exception as error:  # a model that needs further inputs may fail anywhere
            raise UnsupportedError(f"the model cannot run on tokens alone: {error}") from error
        # Some models ignore the mask, as FNet does. Their batches hold texts of one length.
        side = next((side for side in sides if reproduces(rows, side, alone)), "none")
        batches = side != "none" or reproduces(rows[:1] * 2, side, alone[:1].expand_as(alone[:2]))
    example = inputs(rows if side != "none" else rows[:1] * (1 + batches), side)
    dims = dict.fromkeys((0, 1) if batches else (1,), torch.export.Dim.AUTO)
    shapes = {name: None if name in fixed else dims for name in example}
    graph = prepare(module, (), example, shapes, check=True)["forward"]
    _require_any_length(graph)
    settings = {
        "max_length": reading.max_length,
        "cut": tokenizer.truncation_side,
        "padding": side,
        "pad_id": pad_id,
        "special_ids": tokenizer.all_special_ids,
        "batch_tokens": _BATCH_ACTIVATIONS // getattr(config, "hidden_size", 1024),
        "batch_rows": _BATCH_ROWS if batches else 1,
    }
    return graph, settings | ({} if reading.chat is None else {"chat": reading.chat})


def _sample_tokens(reading: Reading) -> list[Tokens]:
    """From the runtime's tokenizer, which must agree with transformers'."""
    tokenizer, max_length, takes_pairs, chat = reading
    arguments = Text.of(tokenizer), max_length, tokenizer.truncation_side
    ours = Tokenizer(*arguments) if chat is None else ChatTokenizer(*arguments, chat)
    items: list[Item] = [*zip(_TEXTS, _TEXTS[::-1])] if takes_pairs else [*_TEXTS]
    rows = ours(items)
    for item, row in zip(items, rows):
        if isinstance(ours, ChatTokenizer):
            opens_reply = bool(chat and chat["add_generation_prompt"])
            theirs = tokenizer.apply_chat_template(
                ours.messages(item, ""), add_generation_prompt=opens_reply, return_dict=True
            )
        else:
            theirs = tokenizer(*([item] if isinstance(item, str) else item))
        expected = Tokens(theirs["input_ids"], theirs.get("token_type_ids", row.type_ids))
        if len(expected.ids) < max_length and row != expected:
            raise UnsupportedError(f"{type(tokenizer).__name__} does more than its tokenizer.json")
    # The last row keeps only its ends, so that padding comes near every token.
    return [*rows[:-1], Tokens(*(x[:1] + x[-1:] for x in rows[-1]))]


def _require_any_length(graph: Prepared) -> None:
    placeholders = graph.functional.graph.find_nodes(op="placeholder")
    first = graph.functional.graph_signature.user_inputs[0]
    length = next(node for node in placeholders if node.name == first).meta["val"].shape[1]
    if isinstance(length, int) or length.node.expr.is_number:
        raise UnsupportedError("the model can only be traced at one length of text")
