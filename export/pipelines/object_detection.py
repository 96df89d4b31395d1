"""The methods `resize` and `detect`, for DETR and its relatives."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from delegate.export.pipelines.images import Preprocessing
from delegate.export.pipelines.labels import labels_of
from delegate.export.pipelines.parts import Options, Parts, is_close, traced
from delegate.export.pretrained import Pretrained
from delegate.schema.errors import UnsupportedError


class Objects(NamedTuple):
    scores: Tensor
    labels: Tensor
    boxes: Tensor


Choice = Callable[[Tensor, Tensor], Objects]  # from each query's logits and box


def _each_query(logits: Tensor, boxes: Tensor) -> Objects:
    """The last class means that there is no object."""
    scores, labels = logits.softmax(-1)[:, :-1].max(-1)
    return Objects(scores, labels, boxes)


def _best_overall(count: int, logits: Tensor, boxes: Tensor) -> Objects:
    """For models trained with a focal loss, whose classes do not compete."""
    scores, places = logits.sigmoid().flatten().topk(count)
    return Objects(scores, places % logits.shape[1], boxes[places // logits.shape[1]])


def _decoded(choose: Choice, outputs: Any, image_size: Tensor) -> Objects:
    centres, sizes = outputs.pred_boxes[0].split(2, -1)
    corners = torch.cat([centres - 0.5 * sizes, centres + 0.5 * sizes], -1)
    return choose(outputs.logits[0], corners * image_size.flip(0).repeat(2))


class _Detect(nn.Module):
    def __init__(self, model: nn.Module, normalize: nn.Module) -> None:
        super().__init__()
        self.model, self.normalize = model, normalize
        self.choose: Choice = _each_query
        self._accepted = set(inspect.signature(model.forward).parameters)

    def outputs(self, pixels: Tensor) -> Any:
        inputs = {k: x for k, x in self.normalize(pixels[None]).items() if k in self._accepted}
        return self.model(**inputs, return_dict=True)

    def forward(self, pixels: Tensor, image_size: Tensor) -> Objects:
        found = _decoded(self.choose, self.outputs(pixels), image_size)
        return found._replace(boxes=found.boxes.int())


def fits(source: Pretrained) -> bool:
    return source.architecture.endswith("ForObjectDetection")


def parts(source: Pretrained, options: Options) -> Parts:
    if not fits(source):
        raise UnsupportedError(f"{source.architecture} has no head for detecting objects")
    images = Preprocessing(source)
    module, image_size = _Detect(source.model, images.normalize), torch.tensor([480, 640])
    try:
        with torch.no_grad():
            module.choose = _choice(images.processor, module.outputs(images.example), image_size)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{source.architecture} is no detector like DETR: {error}"
        ) from error
    detect = traced(module, [images.example, image_size], [images.varying_dims(0), None])
    graphs = {"resize": images.trace_resize(), "detect": detect}
    return Parts(images.settings | {"labels": labels_of(source.config)}, graphs)


def _choice(processor: Any, like: Any, image_size: Tensor) -> Choice:
    """The one that gives what the processor does, on random outputs."""
    generator = torch.Generator().manual_seed(0)
    outputs = SimpleNamespace(
        logits=torch.randn(like.logits.shape, generator=generator),
        pred_boxes=torch.rand(like.pred_boxes.shape, generator=generator),
    )
    (expected,) = processor.post_process_object_detection(outputs, 0.0, image_size[None])
    choices: list[Choice] = [_each_query, functools.partial(_best_overall, len(expected["scores"]))]
    for choose in choices:
        found = _decoded(choose, outputs, image_size)._asdict()
        if all(is_close(x, expected[name]) for name, x in found.items()):
            return choose
    raise UnsupportedError(
        f"{type(processor).__name__} decodes boxes in a way that is not supported"
    )
