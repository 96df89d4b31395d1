"""The method `classify`, for a sequence classifier of transformers."""

from torch import Tensor, nn

from delegate.export.pipelines.labels import Scores, classifier_settings, scores_of
from delegate.export.pipelines.parts import Options, Parts
from delegate.export.pipelines.text import Backbone, Reading, longest_input, text_method
from delegate.export.pretrained import Pretrained
from delegate.schema.errors import UnsupportedError


class _Classify(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone = Backbone(model)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Scores:
        return scores_of(self.backbone(input_ids, attention_mask, token_type_ids).logits)


def fits(source: Pretrained) -> bool:
    return source.architecture.endswith("ForSequenceClassification")


def parts(source: Pretrained, options: Options) -> Parts:
    if not fits(source):
        raise UnsupportedError(f"{source.architecture} has no head for classifying a text")
    model, tokenizer = source.model, source.tokenizer
    reading = Reading(tokenizer, longest_input(model, tokenizer.model_max_length))
    classify, settings = text_method(_Classify(model), source.config, reading, ("right", "left"))
    settings |= classifier_settings(source.config)
    return Parts(settings, {"classify": classify}, tokenizer=tokenizer)
