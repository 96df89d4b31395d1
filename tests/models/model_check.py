"""Compares a whole model with PyTorch at several shapes on one loaded program."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch.utils import _pytree as pytree

import delegate
from delegate.export import export

AUTO = torch.export.Dim.AUTO


@dataclasses.dataclass
class Inputs:
    """`make(*sizes)` gives keyword arguments. The first sizes are the example's."""

    make: Callable[..., dict]
    sizes: list[tuple[int, ...]]

    def dynamic_shapes(self):
        """Every dim that differs between two of the sizes."""
        samples = [self.make(*sizes) for sizes in self.sizes]

        def varying(name, first):
            if not isinstance(first, torch.Tensor):
                return None
            dims = zip(*(sample[name].shape for sample in samples))
            return {dim: AUTO for dim, sizes in enumerate(dims) if len(set(sizes)) > 1}

        return {name: varying(name, value) for name, value in samples[0].items()}


def padded_text(batch, length, vocabulary=90):
    lengths = torch.randint(1, length + 1, (batch, 1))
    lengths[0] = length
    return {
        "input_ids": torch.randint(4, vocabulary, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def translation(batch, length, answer):
    return padded_text(batch, length) | {"decoder_input_ids": torch.randint(4, 90, (batch, answer))}


def image(batch, height, width):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def assert_close(found, expected, tolerance):
    expected = expected.numpy()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
        return
    magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * magnitude)


def check_model(model, inputs, folder, tolerance=1e-3, **options):
    torch.manual_seed(0)
    path = folder / "model.pte"
    example = inputs.make(*inputs.sizes[0])
    export(model, (), example, inputs.dynamic_shapes(), fallback=False, **options).save(path)
    with delegate.load(path) as program:
        for sizes in inputs.sizes:
            kwargs = inputs.make(*sizes)
            with torch.no_grad():
                results = pytree.tree_leaves(model(**kwargs))
            expected = [leaf for leaf in results if isinstance(leaf, torch.Tensor)]
            assert expected[0].abs().max() > 1e-2, "any answer would pass"
            arrays = pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, list(kwargs.values()))
            found = [leaf for leaf in delegate.run(program, arrays) if isinstance(leaf, np.ndarray)]
            for pair in zip(found, expected, strict=True):
                assert_close(*pair, tolerance)
