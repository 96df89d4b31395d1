"""Small helpers that the export tests share."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

import delegate
from delegate.schema.reader import read_methods

AUTO = torch.export.Dim.AUTO


class Holder(torch.nn.Module):
    """A module made of a function of (module, *inputs) and its modules, parameters and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def module_of(function):
    return Holder(lambda _, *inputs: function(*inputs))


def content(program, folder):
    program.save(folder / "saved.pte")
    return (folder / "saved.pte").read_bytes()


def method_of(program, folder):
    return read_methods(memoryview(content(program, folder)), [])["forward"]


def assert_matches(program, model, *inputs, tolerance=1e-4, method="forward"):
    arrays = pytree.tree_map_only(torch.Tensor, lambda x: x.numpy().copy(), list(inputs))
    found = delegate.run(program, arrays, method=method)
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*inputs))
    for ours, theirs in zip(found, expected, strict=True):
        ours = torch.from_numpy(ours) if isinstance(ours, np.ndarray) else ours
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True)
