"""Example inputs for a transformers model's `forward`, made from its configuration."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from delegate.export.position_buckets import has_buckets
from delegate.export.prepare import Prepared, prepare
from delegate.schema.errors import UnsupportedError

Example = tuple[Tensor, tuple[int, ...]]  # an input, and its dims that vary

_BATCH, _TOKENS, _ANSWER_TOKENS = 2, 16, 5
_IMAGE_SIZE, _SAMPLES = 224, 16000
_WINDOW_SIZES = ("num_mel_bins", "max_source_positions")  # of a model like Whisper
_OTHER_SIZE_STEP = 32  # pixels; one more position even after the usual stride of 32


def trace_forward(model: Any) -> Prepared:
    """The batch varies, and so do lengths and an image's sides where the model allows it."""
    inputs = _example(model)
    if _takes_one_row(model, inputs):
        inputs = {name: (x[:1], dims[1:]) for name, (x, dims) in inputs.items()}
    tower = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", None)
    if "pixel_values" in inputs and tower and not _runs(model, _values(inputs)):
        inputs["pixel_values"] = _image(tower)
    if has_buckets(model):
        _runs(model, _values(inputs))  # fills their tables
    image, dims = inputs.get("pixel_values", (None, ()))
    if image is not None and 2 not in dims and _takes_other_sizes(model, image):
        with contextlib.suppress(UnsupportedError), _always_interpolating(model):
            return _traced(model, inputs | {"pixel_values": (image, (*dims, 2, 3))})
    return _traced(model, inputs)


def _values(inputs: dict[str, Example]) -> dict[str, Tensor]:
    return {name: example for name, (example, _) in inputs.items()}


def _traced(model: Any, inputs: dict[str, Example]) -> Prepared:
    shapes = {
        name: dict.fromkeys(dims, torch.export.Dim.AUTO) for name, (_, dims) in inputs.items()
    }
    with model.register_forward_pre_hook(tie_dims, with_kwargs=True):
        return prepare(model, (), _values(inputs), shapes, check=True)["forward"]


def tie_dims(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Gives dims that must agree one symbol. transformers only indexes a mask, which ties none."""
    first = kwargs.get("input_ids", kwargs.get(getattr(model, "main_input_name", "")))
    for name in ("attention_mask", "token_type_ids", "decoder_input_ids"):
        if name in kwargs and first is not None:
            tied = kwargs[name].shape[: 1 if name == "decoder_input_ids" else 2]
            for size, same in zip(tied, first.shape):
                torch._check(size == same)


def _takes_one_row(model: Any, inputs: dict[str, Example]) -> bool:
    """A decoder that classifies finds each row's end by the padding token, which it may lack."""
    if "input_ids" not in inputs or getattr(model.config, "pad_token_id", 0) is not None:
        return False
    return not _runs(model, _values(inputs))


def _takes_other_sizes(model: Any, image: Tensor) -> bool:
    *leading, height, width = image[:1].shape
    other = torch.zeros(*leading, height + _OTHER_SIZE_STEP, width + 2 * _OTHER_SIZE_STEP)
    return _runs(model, {"pixel_values": other})


def _runs(model: Any, kwargs: dict[str, Tensor]) -> bool:
    try:
        with torch.no_grad():
            model(**kwargs)
    except (AssertionError, IndexError, RuntimeError, ValueError):
        return False
    return True


@contextlib.contextmanager
def _always_interpolating(model: Any) -> Iterator[None]:
    """DINOv2 and its kin skip resizing their positions at the trained size, which they tell by the
    count of patches. A graph holds one branch, and resizing to the same size changes nothing."""

    def miscounted(original: Any, embeddings: Tensor, *sizes: Any) -> Any:
        return original(embeddings[:, :0], *sizes)

    modules = [
        module
        for module in model.modules()
        if inspect.ismethod(method := getattr(module, "interpolate_pos_encoding", None))
        and [*inspect.signature(method).parameters] == ["embeddings", "height", "width"]
    ]
    for module in modules:
        module.interpolate_pos_encoding = functools.partial(
            miscounted, module.interpolate_pos_encoding
        )
    try:
        yield
    finally:
        for module in modules:
            del module.interpolate_pos_encoding


def _image(config: Any) -> Example:
    side = getattr(config, "image_size", None)
    sides = side if isinstance(side, list | tuple) else [side or _IMAGE_SIZE] * 2
    image = torch.zeros(_BATCH, getattr(config, "num_channels", 3), *sides)
    return image, (0,) if side else (0, 2, 3)


def _example(model: Any) -> dict[str, Example]:
    """By keyword."""
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Example] = {}

    def tokens(length: int = _TOKENS) -> Example:
        return torch.ones(_BATCH, length, dtype=torch.int64), (0, 1)

    if main == "input_ids" and "pixel_values" not in accepted:
        inputs[main] = tokens()
        if hasattr(model, "classification_head"):  # BART's reads the last end token
            inputs[main][0][:, -1] = getattr(config, "eos_token_id", None) or 1
        if "attention_mask" in accepted:
            inputs["attention_mask"] = tokens()
        if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = tokens()
    elif main == "pixel_values":
        inputs[main] = _image(config)
    elif main == "input_values":
        inputs[main] = torch.zeros(_BATCH, _SAMPLES), (0, 1)
    elif main == "input_features" and all(hasattr(config, name) for name in _WINDOW_SIZES):
        frames = 2 * config.max_source_positions
        inputs[main] = torch.zeros(_BATCH, config.num_mel_bins, frames), (0,)
    else:
        raise UnsupportedError(
            f"the inputs of {type(model).__name__} cannot be guessed; "
            "call delegate.export.export from Python with example inputs"
        )
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens(_ANSWER_TOKENS)
    return inputs
