"""The methods `resize` and `classify`, for an image classifier of transformers."""

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from delegate.export.checkpoints import Checkpoint
from delegate.export.pipelines.images import Preprocessing, is_timm
from delegate.export.pipelines.labels import Scores, classifier_settings, scores_of
from delegate.export.pipelines.parts import Options, Parts, traced
from delegate.export.pretrained import Pretrained, loading
from delegate.schema.errors import UnsupportedError


class _Classify(nn.Module):
    def __init__(self, model: nn.Module, normalize: nn.Module) -> None:
        super().__init__()
        self.model, self.normalize = model, normalize

    def forward(self, pixels: Tensor) -> Scores:
        return scores_of(self.model(**self.normalize(pixels), return_dict=True).logits)


def fits(source: Pretrained) -> bool:
    is_saved_by_timm = is_timm(source) and source.architecture == "AutoModel"
    return _has_head(source) or (is_saved_by_timm and source.config.num_labels > 0)


def _has_head(source: Pretrained) -> bool:
    return "ForImageClassification" in source.architecture


def _classifier(source: Pretrained) -> nn.Module:
    """timm's checkpoints name no architecture, so their `forward` ends before the head."""
    if _has_head(source):
        return source.model
    with loading(source.name):
        return Checkpoint.load(AutoModelForImageClassification, source.name).model


def parts(source: Pretrained, options: Options) -> Parts:
    if not fits(source):
        raise UnsupportedError(f"{source.architecture} has no head for classifying an image")
    images = Preprocessing(source)
    example = torch.stack([images.example, images.example.flip(0)])
    dims = {0: torch.export.Dim.AUTO} | images.varying_dims(1)
    classify = traced(_Classify(_classifier(source), images.normalize), [example], [dims])
    graphs = {"resize": images.trace_resize(), "classify": classify}
    return Parts(images.settings | classifier_settings(source.config), graphs)
