"""The methods `encode` and `decode` of an encoder-decoder model, traced from its own code.

`encode` leaves the cross-attention keys and values on the GPU. `decode` takes one token, which may
see every cached one, so it needs no causal mask. The model reads both through transformers' own
cache interface.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput

from delegate.export.llm.copying import float32_copy
from delegate.export.pipelines.logit_rules import LogitRules, generation_settings
from delegate.export.pipelines.lowering import lowered
from delegate.export.pipelines.parts import Options, Parts, traced
from delegate.pipelines.generation import Rules
from delegate.schema.dtypes import FAINTEST_HALF
from delegate.schema.errors import UnsupportedError

_IMPLEMENTATION = "delegate_encoder_decoder"
_LONGEST_SOURCE, _LONGEST_ANSWER = 2048, 1024  # tokens; the caches are allocated for these
_CHECKED_STEPS = 8
_LARGEST_HALVED = 2.0**13  # other inputs may give 8 times the example's magnitudes
_PLAIN_MASKS = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)


def source_capacity(model: Any) -> int:
    """How many tokens the encoder takes."""
    return _capacity(model.get_encoder().config, "encoder", "source", _LONGEST_SOURCE)


def _capacity(config: Any, part: str, side: str, most: int) -> int:
    names = f"max_{side}_positions", f"max_{part}_position_embeddings", "max_position_embeddings"
    return min(most, next(filter(None, (getattr(config, name, 0) for name in names)), most))


def generation_parts(model: Any, sources: Sequence[Tensor], options: Options) -> Parts:
    """`sources` are realistic inputs of the encoder: tokens [1, S], or features of one shape."""
    name, settings = type(model).__name__, generation_settings(model.generation_config)
    try:
        with torch.no_grad():
            step = _Decode(float32_copy(model), sources[0], settings["start_token"]).eval()
            encode = _Encode(step).eval()
            for source in reversed(sources):
                calls = _checked_calls(model, encode, step, source)
    except UnsupportedError:
        raise
    except Exception as error:  # a model that departs from the conventions may fail anywhere
        raise UnsupportedError(f"{name} cannot be exported with a cache: {error}") from error
    if options.precision == "fp16":
        step.cross.halve()
    length = torch.export.Dim("source", min=1, max=step.cross.capacity)
    shapes = None if step.has_fixed_source else ({1: length},)
    graphs = {"encode": traced(encode, sources[:1], shapes), "decode": traced(step, calls[-1])}
    other_calls = {"encode": [[source] for source in sources[1:]], "decode": calls[:-1]}
    settings |= {"capacity": step.own.capacity, "source_capacity": step.cross.capacity}
    return Parts(settings, methods=lowered(graphs, options, other_calls))


class _Buffers(nn.Module):
    """The keys and values [1, H, rows, D] of each layer, in one list."""

    def __init__(self, cache: Cache, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        for index, rows in enumerate(_contents(cache)):
            # With a spare row, torch need not ask whether a slice is the whole buffer.
            empty = torch.zeros(*rows.shape[:2], capacity + 1, rows.shape[3])
            self.register_buffer(str(index), empty)

    def halve(self) -> None:
        """Stores as float16 those whose present contents have its range."""
        for name, buffer in list(self.named_buffers()):
            if FAINTEST_HALF <= buffer.abs().max() <= _LARGEST_HALVED:
                self.register_buffer(name, buffer.half())

    def as_cache(self, length: Any) -> Cache:
        """With the first `length` rows filled."""
        buffers = list(self.buffers())
        return Cache(layers=[_Layer(pair, length) for pair in zip(buffers[::2], buffers[1::2])])


class _Layer(DynamicLayer):
    """A cache layer that writes into buffers, where transformers' concatenates."""

    def __init__(self, buffers: tuple[Tensor, Tensor], length: Any) -> None:
        super().__init__()
        self.is_initialized, self._buffers = True, buffers
        self._show(length)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for buffer, rows in zip(self._buffers, (keys, values)):
            buffer.narrow(2, self._length, rows.shape[2]).copy_(rows)
        self._show(self._length + keys.shape[2])
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._length

    def _show(self, length: Any) -> None:
        self._length = length
        self.keys, self.values = (x.narrow(2, 0, length).float() for x in self._buffers)


def _contents(cache: Cache) -> list[Tensor]:
    return [rows for layer in cache.layers for rows in (layer.keys, layer.values)]


class _Decode(nn.Module):
    """From a token and its position to the scores of the next one."""

    def __init__(self, model: Any, source: Tensor, start_token: int) -> None:
        super().__init__()
        self.model, self.start_token = model, start_token
        _prepare_attention(model)
        is_new = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if is_new else "past_key_values"
        output, cache = self.first_step(source)
        _, length, self._width = output.encoder_last_hidden_state.shape
        self.has_fixed_source = source.is_floating_point()
        capacity = _capacity(model.get_decoder().config, "decoder", "target", _LONGEST_ANSWER)
        self.own = _Buffers(cache.self_attention_cache, capacity)
        length = length if self.has_fixed_source else source_capacity(model)
        self.cross = _Buffers(cache.cross_attention_cache, length)
        self.rules = LogitRules(model.generation_config, output.logits.shape[-1], capacity, length)

    def first_step(self, source: Tensor) -> tuple[Any, EncoderDecoderCache]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = torch.full((1, 1), self.start_token)
        return self._run(start, cache, **{self.model.main_input_name: source}), cache

    def logits(self, token: Tensor, position: Any, source_length: Any) -> Tensor:
        cache = EncoderDecoderCache(self.own.as_cache(position), self.cross.as_cache(source_length))
        shape_only = BaseModelOutput(torch.zeros(1, source_length, self._width))
        return self._run(token, cache, encoder_outputs=shape_only).logits[0, -1]

    def forward(
        self,
        tokens: Tensor,
        input_pos: Tensor,
        source_length: Tensor,
        rules: Tensor,
        penalty: Tensor,
    ) -> Tensor:
        position = _within(input_pos, 0, self.own.capacity - 1)
        most = self.cross.capacity
        length = most if self.has_fixed_source else _within(source_length, 1, most)
        logits = self.logits(tokens, position, length)
        return self.rules(logits, tokens, position, length, rules, penalty)[None]

    def _run(self, token: Tensor, cache: EncoderDecoderCache, **inputs: Any) -> Any:
        inputs[self._cache_argument] = cache
        return self.model(decoder_input_ids=token, use_cache=True, return_dict=True, **inputs)


class _Encode(nn.Module):
    """Traces a whole first step, of which all but the cross-attention cache is dead code."""

    def __init__(self, step: _Decode) -> None:
        super().__init__()
        self.step = step

    def forward(self, source: Tensor) -> Tensor:
        output, cache = self.step.first_step(source)
        for buffer, rows in zip(self.step.cross.buffers(), _contents(cache.cross_attention_cache)):
            buffer.narrow(2, 0, rows.shape[2]).copy_(rows)
            if buffer.dtype == torch.half:
                overflows = (rows.abs() > torch.finfo(torch.half).max).any()
                message = 'a value is too large for a float16 cache; use precision="fp32"'
                torch._assert_async(~overflows, message)
        self.step.rules.note_source(source)
        return output.encoder_last_hidden_state


def _within(number: Tensor, low: int, high: int) -> Any:
    value = number.item()
    torch._check(value >= low)
    torch._check(value <= high)
    return value


def _checked_calls(
    model: Any, encode: _Encode, step: _Decode, source: Tensor
) -> list[list[Tensor]]:
    """The inputs of a few steps of `decode`, which must give the logits of the model itself."""
    length, tokens, found = encode(source).shape[1], [step.start_token], []
    for position in range(min(_CHECKED_STEPS, step.own.capacity)):
        found.append(step.logits(torch.tensor([tokens[-1:]]), position, length))
        # An untrained model repeats one token, which would hide a fault in the cache. Padding
        # would move the positions of some models.
        shunned = [*tokens, model.generation_config.pad_token_id or 0]
        ranked = found[-1].argsort(descending=True)[: len(shunned) + 1].tolist()
        tokens.append(next((token for token in ranked if token not in shunned), ranked[0]))
    given = torch.tensor([tokens[:-1]])
    inputs = {model.main_input_name: source, "decoder_input_ids": given}
    expected = model(**inputs, use_cache=False, return_dict=True).logits[0]
    if not (torch.stack(found) - expected).abs().max() <= 1e-3 * expected.abs().max():
        name = type(model).__name__
        raise UnsupportedError(f"a cache of keys and values does not reproduce {name}'s logits")
    rest = torch.tensor([length]), torch.tensor(Rules(), dtype=torch.int32), torch.ones(1)
    return [[given[:, i : i + 1], torch.tensor([i]), *rest] for i in range(given.shape[1])]


def _prepare_attention(model: Any) -> None:
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
            module.config._attn_implementation = _IMPLEMENTATION


def _mask(mask_function: Callable[..., Tensor], **options: Any) -> Tensor | None:
    """None where it would hide nothing, which transformers does not notice while it is traced."""
    if mask_function in _PLAIN_MASKS:
        return None
    return masking_utils.sdpa_mask(mask_function=mask_function, **options)


AttentionInterface.register(_IMPLEMENTATION, sdpa_attention_forward)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
