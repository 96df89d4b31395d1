"""Small modules with weights in GGUF's block types, for testing each route of their kernels."""

import copy

import gguf
import numpy as np
import torch
from gguf_files import quantized
from harness import dispatches, draw, exported, load, poison, reference
from torch import nn

import delegate
from delegate.export.gguf.file import Stored
from delegate.export.llm.experts import StackedLinear


def with_blocks(layer, kind):
    """Gives the layer the values that the `gguf` package reads from blocks, and notes those."""
    shape = tuple(layer.weight.shape)
    data = quantized(0.15 * torch.randn(shape).numpy(), kind)
    layer.weight.data = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    layer.stored = Stored(kind, shape, torch.from_numpy(data))
    return layer


class Siblings(nn.Module):
    """Layers of several types on one norm, as Q, K and V are in Q4_K_M."""

    def __init__(self, kinds, width):
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-5)
        nn.init.normal_(self.norm.weight)
        layers = (nn.Linear(width, rows, bias=rows == 8) for rows in (36, 8, 72))
        self.layers = nn.ModuleList(map(with_blocks, layers, kinds))

    def forward(self, x):
        normed = self.norm(x)
        return torch.cat([layer(normed) for layer in self.layers], -1)


class Mixture(nn.Module):
    """Five gated experts, of which each token has two."""

    def __init__(self, up_kind, down_kind, width, hidden=32):
        super().__init__()
        shapes = [(5, hidden, width)] * 2 + [(5, 38, hidden)]
        stacks = (StackedLinear(torch.empty(shape)) for shape in shapes)
        self.gate, self.up, self.down = map(with_blocks, stacks, (up_kind, up_kind, down_kind))

    def forward(self, x, ids):
        return self.down(nn.functional.silu(self.gate(x, ids)) * self.up(x, ids), ids, summed=True)


def export_blocks(module, *specs, precision="fp32"):
    twin = copy.deepcopy(module).eval()
    for layer in twin.modules():
        if hasattr(layer, "stored"):
            layer.weight = nn.Parameter(layer.stored.weight(), requires_grad=False)
    return exported(twin, *specs, precision=precision, check=False)


def routes_taken(content, module, calls, route, tolerance, **caps):
    """Compares each call with PyTorch, with the route forced, and lists the last call's routes."""
    with load(content, [route], **caps) as program:
        for inputs in calls:
            poison(program)
            (got,) = delegate.run(program, [x.numpy() for x in inputs])
            want = reference(module, inputs, wide=False)[0].numpy()
            np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max(), rtol=0)
        launches = [dispatch.launch for dispatch in dispatches(program, inputs)]
    taken = [launch.route for launch in launches]
    assert route in taken + [launch.work.cost for launch in launches if launch.work]
    return taken


def check_blocks(module, specs, routes, tolerance=1e-5, precision="fp32", **caps):
    content = export_blocks(module, *specs, precision=precision)
    calls = [draw(specs, step) for step in range(3)]
    return [routes_taken(content, module, calls, route, tolerance, **caps) for route in routes]


def routed(width, tokens=(1, 70, 37)):
    """Calls of a `Mixture`. One expert has no token, and another more than a tile's rows."""
    choices = torch.tensor([[0, 4], [0, 1], [3, 0], [4, 3]])
    return [(torch.randn(n, width), choices[torch.randint(4, (n,))]) for n in tokens]
