"""A transformers model behind ExecuTorch's convention: tokens and a position in, logits out."""

from typing import Any

import torch
from torch import Tensor, nn

from delegate.export.llm.attention import IMPLEMENTATION, STEP, Step
from delegate.export.llm.calibration import column_importance
from delegate.export.llm.copying import float32_copy
from delegate.export.llm.rotary import RotaryTables, is_rotary
from delegate.schema.errors import UnsupportedError

_PROBE_CHUNKS = (4, 2, 1)  # tokens


class Decoder(nn.Module):
    """Works on a copy of the model, which shares its float32 weights."""

    def __init__(self, model: Any, max_context: int, calibrate: bool) -> None:
        super().__init__()
        self.model = float32_copy(model)
        rotary = [name for name, module in self.model.named_modules() if is_rotary(module)]
        self.capacity = min([max_context, *_position_limits(model.config, bool(rotary))])

        count = min(sum(_PROBE_CHUNKS), self.capacity)
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0))
        self._use("eager")
        expected = self.model(input_ids=tokens, use_cache=False).logits[:, -1]
        self.importance = column_importance(self.model, self.capacity) if calibrate else {}
        self._use(IMPLEMENTATION)
        for name in rotary:
            self.model.set_submodule(name, RotaryTables(self.model.get_submodule(name)))
        self._check(tokens, expected)
        self.eval()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        start, length = input_pos.item(), tokens.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= self.capacity)
        return self._logits(tokens, Step(start, length, self.capacity))

    def _logits(self, tokens: Tensor, step: Step) -> Tensor:
        previous = STEP.set(step)
        try:
            output = self.model(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),  # or it looks for packed sequences
                position_ids=torch.arange(step.length)[None] + step.start,
                use_cache=False,
                logits_to_keep=1,
            )
        finally:
            STEP.reset(previous)
        if not step.caches:
            raise UnsupportedError("its attention is not one that transformers lets us replace")
        return output.logits[:, -1].float()

    def _use(self, implementation: str) -> None:
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = implementation

    def _check(self, tokens: Tensor, expected: Tensor) -> None:
        """Refuses a model with state besides keys and values, by running a prompt in chunks."""
        history: list[Tensor] = []
        start = 0
        for length in _PROBE_CHUNKS:
            chunk = tokens[:, start : start + length]
            if chunk.numel():
                step = Step(start, chunk.shape[1], self.capacity, history)
                found = self._logits(chunk, step)
            start += length
        if not (found - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise UnsupportedError("a cache of keys and values does not reproduce its logits")


def _position_limits(config: Any, rotates: bool) -> list[int]:
    """Lengths past which a model has no position embeddings, or rescales the earlier ones."""
    config = config.get_text_config()
    trained = getattr(config, "max_position_embeddings", None)
    if not rotates:
        return [trained] if trained else []
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(item for item in parameters.values() if isinstance(item, dict))]:
        kind = rope.get("rope_type", "")
        if "dynamic" in kind:
            limits.append(trained)
        elif kind == "longrope" or "llama_4_scaling_beta" in rope:
            limits.append(rope["original_max_position_embeddings"])
    return [limit for limit in limits if limit]
