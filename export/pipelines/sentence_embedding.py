"""The methods `embed` and `normalize`, from a sentence-transformers model's own modules."""

import torch
from torch import Tensor, nn

from delegate.export.pipelines import sentence_stack
from delegate.export.pipelines.parts import Options, Parts, traced
from delegate.export.pipelines.sentence_modules import Pooling
from delegate.export.pipelines.text import text_method
from delegate.export.pretrained import Pretrained
from delegate.schema.errors import UnsupportedError


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings)


def fits(source: Pretrained) -> bool:
    return sentence_stack.saved_as(source) not in (None, "CrossEncoder")


def parts(source: Pretrained, options: Options) -> Parts:
    kind = sentence_stack.saved_as(source)
    if kind == "SentenceTransformer":
        saved = sentence_stack.model_settings(source)
        stack = sentence_stack.saved_stack(source, "sentence_embedding")
    elif kind in (None, "CrossEncoder"):
        is_causal = source.architecture.endswith("ForCausalLM")
        is_causal &= getattr(source.config, "is_causal", True)
        saved, pooling = {}, Pooling("lasttoken" if is_causal else "mean")
        stack = sentence_stack.default_stack(
            source, "feature-extraction", [pooling], "sentence_embedding"
        )
    else:
        raise UnsupportedError(f"a {kind} of sentence-transformers is not supported")
    no_prompt = torch.zeros(1, dtype=torch.long)
    embed, settings = text_method(
        stack, source.config, stack.reading, stack.padding_sides, prompt_length=no_prompt
    )
    width = int(embed.functional.graph.output_node().args[0][-1].meta["val"].shape[-1])
    settings |= sentence_stack.prompt_settings(saved, ("query", "document"))
    settings["untruncated_dimensions"] = width
    settings["dimensions"] = min(saved.get("truncate_dim") or width, width)
    any_shape = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    normalize = traced(_Normalize(), [torch.ones(2, 3)], any_shape)
    graphs = {"embed": embed, "normalize": normalize}
    return Parts(settings, graphs, tokenizer=stack.reading.tokenizer)
