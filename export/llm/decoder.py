"""A transformers model behind ExecuTorch's convention: tokens and a position in, logits out."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from delegate.export.llm.attention import IMPLEMENTATION, STEP, DropsQueries, Step
from delegate.export.llm.caches import EmptyCache, FilledCache
from delegate.export.llm.calibration import column_importance
from delegate.export.llm.causes import check_conventions, failing_module
from delegate.export.llm.comparison import LastRows, check_layers, check_logits, last_rows
from delegate.export.llm.copying import ReadOnlyWeights, float32_copy
from delegate.export.llm.positions import check_positions
from delegate.export.llm.recurrent import RecurrentLayers
from delegate.export.llm.rotary import RotaryTables, is_rotary
from delegate.export.llm.sparse import causal_masks, remove_indexers
from delegate.export.torch_compat.patches import patched
from delegate.schema.errors import UnsupportedError

_PROBE_TOKENS = 7
_LAST_CHUNK = 2  # of those, which go in a second call
_LENGTH_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


class Decoder(nn.Module):
    """Works on a copy of the model, which shares its float32 weights."""

    def __init__(self, model: Any, max_context: int, calibrate: bool) -> None:
        super().__init__()
        self.model = float32_copy(model)
        rotary = [name for name, module in self.model.named_modules() if is_rotary(module)]
        self.capacity = min([max_context, *_position_limits(model.config, bool(rotary))])
        parameters = inspect.signature(self.model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._kept_logits = 1

        count = min(_PROBE_TOKENS, self.capacity)
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0))
        self._use("eager")
        with last_rows(self.model, count) as rows, ReadOnlyWeights(self.model):
            expected = self.model(input_ids=tokens, use_cache=False).logits[:, -1]
        self.importance = column_importance(self.model, self.capacity) if calibrate else {}
        for name in rotary:
            self.model.set_submodule(name, RotaryTables(self.model.get_submodule(name)))
        remove_indexers(self.model, self.capacity)
        try:
            self._choose_attention(partial(self._check, tokens, rows, expected))
        except UnsupportedError:
            self.model = float32_copy(model)
            self._use("eager")
            check_conventions(self.model, tokens)
            raise
        self.eval()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        start, length = input_pos.item(), tokens.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= self.capacity)
        return self._logits(tokens, Step(start, length, self.capacity))

    def check_graph(self, graph: fx.Graph) -> None:
        """Refuses a traced model whose results would depend on how a prompt is cut into calls."""
        try:
            check_positions(graph)
        except UnsupportedError as error:
            name = type(self.model).__name__
            raise UnsupportedError(f"{name} cannot be exported with a cache: {error}") from None

    def _logits(
        self, tokens: Tensor, step: Step, states: dict[int, Tensor] | None = None
    ) -> Tensor:
        cache = self._cache(step)
        patches = RecurrentLayers(step.start, states).patches(self.model)
        previous = STEP.set(step)
        try:
            with patched([*patches, *causal_masks(self.model, cache)]):
                output = self.model(
                    input_ids=tokens,
                    position_ids=torch.arange(step.length)[None] + step.start,
                    use_cache=False,
                    logits_to_keep=self._kept_logits,
                    **{self._cache_argument: cache},
                )
        finally:
            STEP.reset(previous)
        return output.logits[:, -1].float()

    def _choose_attention(self, check: Callable[[], None]) -> None:
        """Our fused attention where it is right, and else the model's own code."""
        self._use(IMPLEMENTATION)
        try:
            try:
                check()
            except DropsQueries:  # the compiler still computes only the last row of the logits
                self._kept_logits = 0
                check()
        except UnsupportedError:
            self._use("eager")
            check()

    def _use(self, implementation: str) -> None:
        self._cache = EmptyCache if implementation == IMPLEMENTATION else FilledCache
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = implementation

    def _check(self, tokens: Tensor, rows: LastRows, expected: Tensor) -> None:
        """Runs the tokens in two calls over our caches, and compares with the model's own run."""
        history: list[Tensor] = []
        states: dict[int, Tensor] = {}
        cut = tokens.shape[1] - _LAST_CHUNK
        try:
            self._logits(tokens[:, :cut], Step(0, cut, self.capacity, history), states)
            with last_rows(self.model, _LAST_CHUNK) as found:
                step = Step(cut, _LAST_CHUNK, self.capacity, history)
                logits = self._logits(tokens[:, cut:], step, states)
        except UnsupportedError:
            raise
        except Exception as error:  # the model has run on its own, so one of our stand-ins is why
            raise UnsupportedError(failing_module(error)) from error
        check_layers(self.model, found, rows)
        check_logits(logits, expected)
        if not history and not states:
            raise UnsupportedError("it has no attention or recurrent layer that we can replace")


def _position_limits(config: Any, rotates: bool) -> list[int]:
    """Lengths past which a model has no position embeddings, or rescales the earlier ones."""
    config = config.get_text_config()
    if not rotates:
        lengths = (getattr(config, name, None) for name in _LENGTH_SETTINGS)
        return [length for length in lengths if length and length > 0]
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(item for item in parameters.values() if isinstance(item, dict))]:
        kind = rope.get("rope_type", "")
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings)
        elif kind == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    return [limit for limit in limits if limit]
