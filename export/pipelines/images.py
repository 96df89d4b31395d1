"""An image processor of transformers as settings and modules, checked against the processor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from delegate.export.prepare import Prepared, prepare
from delegate.export.pretrained import Pretrained, loading
from delegate.pipelines.base import library
from delegate.pipelines.images import Geometry
from delegate.pipelines.resampling import FRACTION_BITS
from delegate.schema.errors import InputError, UnsupportedError

_TRIED_SIZES = ((97, 131), (211, 58), (64, 64))
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_BILINEAR = 2
_TIMM_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_MOST_LEVELS = 2.5  # of 255; releases of Pillow resize the two axes in different orders
_CONVNEXT_UNCROPPED = 384  # from this size on, ConvNeXt's processor squeezes an image into a square


class Resize(nn.Module):
    """uint8 [height, width, 3], by the tables of `delegate.pipelines.resampling`."""

    def forward(
        self,
        image: Tensor,
        rows: Tensor,
        row_weights: Tensor,
        columns: Tensor,
        column_weights: Tensor,
    ) -> Tensor:
        for sources, weights in ((rows, row_weights), (columns, column_weights)):
            torch._check(sources.shape[0] == weights.shape[0])
            torch._check(sources.shape[1] == weights.shape[1])
        image = _bytes(
            (image[:, columns].int() * column_weights[..., None]).sum(2, dtype=torch.int32)
        )
        return _bytes((image[rows].int() * row_weights[..., None, None]).sum(1, dtype=torch.int32))


def _bytes(fixed: Tensor) -> Tensor:
    return ((fixed + (1 << FRACTION_BITS - 1)) >> FRACTION_BITS).clamp(0, 255).to(torch.uint8)


class Normalize(nn.Module):
    """From resized images, uint8 [n, height, width, 3], to the model's inputs."""

    scale: Tensor
    shift: Tensor

    def __init__(self, processor: Any) -> None:
        super().__init__()
        pad = processor.pad_size if getattr(processor, "do_pad", False) else None
        self.padded_size = (pad["height"], pad["width"]) if pad else None
        # Rescaling and normalizing take many forms, and plain images show what they amount to.
        colours = ((0, 0, 0), (255, 255, 255), (255, 0, 0))
        plain = [_processed(processor, np.full((64, 64, 3), rgb, np.uint8)) for rgb in colours]
        self.names = list(plain[0])
        if not {"pixel_values"} <= {*self.names} <= {"pixel_values", "pixel_mask"}:
            raise UnsupportedError(f"an image processor that makes {self.names} is not supported")
        black, white, red = (made["pixel_values"][0].flatten(1) for made in plain)
        place = (white - black).abs().sum(0).argmax()  # one that is no padding
        self.is_bgr = bool(red[0, place] == black[0, place])
        self.register_buffer("scale", (white - black)[:, place] / 255)
        self.register_buffer("shift", black[:, place].clone())

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        values = (pixels.flip(-1) if self.is_bgr else pixels).float() * self.scale + self.shift
        made = {
            "pixel_values": values.permute(0, 3, 1, 2),
            "pixel_mask": torch.ones(pixels.shape[:3], dtype=torch.long),
        }
        if self.padded_size:
            margins = (
                0,
                self.padded_size[1] - pixels.shape[2],
                0,
                self.padded_size[0] - pixels.shape[1],
            )
            made = {name: nn.functional.pad(x, margins) for name, x in made.items()}
        return {name: made[name] for name in self.names}


class Preprocessing:
    def __init__(self, source: Pretrained) -> None:
        self.processor = processor = _load_processor(source)
        name = type(processor).__name__.removesuffix("Pil")
        self.geometry = geometry = _geometry(processor, name)
        if not geometry.is_known():
            raise UnsupportedError(f"these settings of {name} are not supported: {geometry}")
        self.normalize = Normalize(processor)
        self.has_one_size = bool(geometry.crop) or "height" in geometry.size
        random = np.random.default_rng(0)
        # Without the extremes, no filter overshoots and is clipped.
        images = [random.integers(48, 208, (*size, 3), np.uint8) for size in _TRIED_SIZES]
        resized = [torch.tensor(geometry.resize(image, _resize_in_torch)) for image in images]
        slack = _MOST_LEVELS * float(self.normalize.scale.abs().max())
        for image, pixels in zip(images, resized):
            found = self.normalize(pixels[None])
            for key, expected in _processed(processor, image).items():
                ours = found[key]
                if ours.shape != expected.shape or (ours - expected).abs().max() > slack:
                    raise UnsupportedError(f"{name} has a step or a setting that is not supported")
        self.example = resized[0].contiguous()

    @property
    def settings(self) -> dict[str, Any]:
        return self.geometry._asdict()

    def varying_dims(self, height_dim: int) -> dict[int, Any]:
        dims = () if self.has_one_size else (height_dim, height_dim + 1)
        return dict.fromkeys(dims, torch.export.Dim.AUTO)

    def trace_resize(self) -> Prepared:
        tables = [torch.ones(shape, dtype=torch.int32) for shape in [(6, 4)] * 2 + [(7, 5)] * 2]
        image = torch.ones(8, 9, 3, dtype=torch.uint8)
        shapes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 5
        # It has no branch, and checking its six dims would take seconds.
        return prepare(Resize().eval(), (image, *tables), None, shapes, check=False)["forward"]


def is_timm(source: Pretrained) -> bool:
    return bool(source.config.model_type == "timm_wrapper")


def _load_processor(source: Pretrained) -> Any:
    files = ["config.json"] if is_timm(source) else _PROCESSOR_FILES
    if not any(map(source.file, files)):
        raise UnsupportedError("the model has no preprocessor_config.json")
    try:
        with loading(source.name):
            # The other backend, torchvision, approximates this one.
            return AutoImageProcessor.from_pretrained(
                source.name, trust_remote_code=False, backend="pil"
            )
    except InputError as error:
        raise UnsupportedError(f"its image processor is not supported: {error}") from error


def _geometry(processor: Any, name: str) -> Geometry:
    def stated(flag: str, sizes: str) -> dict[str, int]:
        given = getattr(processor, sizes, None) if getattr(processor, flag, False) else None
        return {key: number for key, number in dict(given or {}).items() if number}

    if name == "TimmWrapperImageProcessor":
        return _timm_geometry(processor.data_config)
    size, crop = stated("do_resize", "size"), stated("do_center_crop", "crop_size")
    edge = size.get("shortest_edge", 0)
    if name == "ConvNextImageProcessor" and edge:
        size = square = {"height": edge, "width": edge}
        if edge < _CONVNEXT_UNCROPPED:
            size, crop = {"shortest_edge": int(edge / processor.crop_pct)}, square
    elif name == "PoolFormerImageProcessor" and size and processor.crop_pct:
        size = {"shortest_edge": int((edge or size["height"]) / processor.crop_pct)}
    elif name == "LevitImageProcessor" and edge:
        size = {"shortest_edge": int(256 / 224 * edge)}
    elif name == "YolosImageProcessor" and edge:
        size["multiple"] = 16
    resample = getattr(processor, "resample", None)
    return Geometry(size, crop, _BILINEAR if resample is None else int(resample))


def _timm_geometry(config: dict[str, Any]) -> Geometry:
    crop = dict(zip(("height", "width"), config["input_size"][1:]))
    size = {side: int(number / config["crop_pct"]) for side, number in crop.items()}
    if config["crop_mode"] != "squash":
        size = {"shortest_edge": size["height"]}
    return Geometry(size, crop, _TIMM_FILTERS.get(config["interpolation"], -1), rounds_crop=True)


def _processed(processor: Any, image: np.ndarray) -> dict[str, Tensor]:
    picture = library("PIL.Image", "tasks").fromarray(image)
    try:
        return dict(processor(images=[picture], return_tensors="pt"))
    except Exception as error:  # each processor has demands of its own
        name = type(processor).__name__
        raise UnsupportedError(f"{name} fails on an RGB image: {error}") from error


def _resize_in_torch(inputs: list[np.ndarray]) -> np.ndarray:
    return Resize()(*map(torch.from_numpy, inputs)).numpy()
