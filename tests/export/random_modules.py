"""Random modules with state, aliasing and branches on sizes. Each matches eager or is refused.

    python tests/export/random_modules.py COUNT [--first SEED] [--jobs N] [--seconds N]

A module that fails is printed with its seed and source, and the run goes on.
"""

import random
import sys
import warnings
from pathlib import Path

import torch
from torch.export import Dim

sys.path += [str(Path(__file__).resolve().parents[up]) for up in (1, 2)]

from conformance.seeds import run_seeds

import delegate
from delegate.export import export

# A layer maps (x[n, m], v[4]) to the same. It has the buffers a, b and i (int64), the parameter w,
# the plain tensor t, and the plain attributes k, cache, flag and log.
# These must export, and run at every size.
SUPPORTED = [
    "self.{buffer} = self.{buffer} * 0.5 + v",
    "self.{buffer} = v * {c}",
    "self.{buffer} += v",
    "self.{buffer}[1:3] = v[:2]",
    "self.{buffer}.data = self.{buffer}.data + v",
    "self.register_buffer('{buffer}', self.{buffer} - v)",
    "self.a, self.b = self.b + 1, self.a * 0.5",
    "self.a, self.b = self.b, self.a",
    "old = self.{buffer}; self.{buffer} = v + 1; v = v + old",
    "old = self.{buffer}[1:]; self.{buffer} = v * 2; v = torch.cat([old, v[:1]])",
    "self.i = self.i + 1; v = v + self.i",
    "self.w.data.mul_(0.5); v = v + self.w",
    "v = v + self.{buffer}",
    "v = v * 0.5 + self.t",
    "v = v * 2; {alias}.add_({c})",
    "v = v + 1; view = {alias}; v.mul_({c}); v = v + view.sum()",
    "x = x + v[0]; x[:, :1] = {c}",
    "self.calls += 1",
    "self.last = x",
    "self.cache = torch.arange(4.0) if self.cache is None else self.cache; v = v + self.cache",
    "x = x * 1 if x.shape[{dim}] > 1 else x + 0",
]
# These may be refused, as a whole or at some sizes.
DOUBTFUL = [
    "self.k += 1; v = v * self.k",
    "self.k += 1; v = v + (self.k > {late})",
    "self.k += 1; v = v + (self.k % {late} == 0)",
    "self.t = self.t * 0.5 + v",
    "self.t = self.t * 0.9999 + v * 0.0001; v = v + self.t",
    "self.t.add_(v); v = v + self.t",
    "self.i = self.i + v; v = v + self.i",
    "self.{buffer} = v.sum(); v = v + self.{buffer}",
    "self.{buffer} = torch.cat([self.{buffer}, v]); v = v + self.{buffer}.sum()",
    "self.{buffer} = self.t",
    "self.a = self.b",
    "self.{buffer} = v",
    "self.log.append(v); v = v + sum(self.log)",
    "self.first = v if self.first is None else self.first; v = v + self.first",
    "self.flag = not self.flag; v = -v if self.flag else v",
    "if not self.flag: self.flag = True; self.{buffer} = self.{buffer} + 1",
    "v = v + self.rows; self.rows = x.shape[0]",
    "x = x + 1 if {condition} else x * {c}",
    "if {condition}: v = v + {c}",
    "if {condition}: self.{buffer} = self.{buffer} + {c}",
    "if {condition}: self.k = {c}\nv = v + self.k",
    "v = v + x.squeeze().sum(0).max() if x.numel() else v",
    "v = v + x[{c}:].squeeze().dim()",
    "x = x * 2; x.t().contiguous().add_(1)",
    "x = x * 2; x[:, ::2].reshape(-1).add_(1)",
    "v = v + min(x.shape[{dim}], 2)",
]
ALIASES = [
    "v[1:]",
    "v.view(2, 2).t()[0]",
    "v.detach()",
    "v.data",
    "v.contiguous()",
    "v.to(torch.float32)",
    "v.type_as(v)",
    "v.chunk(2)[1]",
    "v.unsafe_chunk(2)[0]",
    "v.unsafe_split(3)[1]",
    "v.unsafe_split_with_sizes([1, 3])[1]",
    "v.unbind()[2]",
    "v.view(2, 2).diagonal()",
    "torch.atleast_2d(v)",
    "torch.broadcast_tensors(v, v)[0]",
    "torch.einsum('i->i', v)",
    "F.dropout(v, training=False)",
    "F.alpha_dropout(v)",
    "F.dropout1d(v[None], training=False)",
]
CONDITIONS = [
    "x.shape[{dim}] > 1",
    "x.shape[{dim}] == 1",
    "x.shape[{dim}] == 0",
    "x.shape[{dim}] - 1",
    "x.shape[{dim}] // 2",
    "x.shape[{dim}]",
    "x.numel() > 1",
    "x.numel() == 0",
    "x.shape[0] + x.shape[1] < 4",
    "x.shape[0] == 1 and x.shape[1] == 0",
    "x.shape[{dim}] == 1 and x.shape[1 - {dim}] > 5",
    "tuple(x.shape) == (1, 1)",
    "x[::2].shape[0] == 1",
    "(x[::3, ::2] + 1).numel() > 1",
]
LAYER = """
class {name}(torch.nn.Module):
    def __init__(self, *children):
        super().__init__()
        self.inner = torch.nn.ModuleList(children)
        self.register_buffer("a", torch.arange(4.0))
        self.register_buffer("b", {second}, persistent={persistent})
        self.register_buffer("i", torch.arange(4))
        self.w, self.t = torch.nn.Parameter(torch.ones(4)), torch.ones(4)
        self.k = self.calls = self.rows = 0
        self.cache, self.first, self.flag, self.log = None, None, False, []

    def forward(self, x, v):
{body}
        for layer in self.inner:
            x, v = layer(x, v)
        return x, v{returned}
"""


def draw(rng):
    """The source of `build()`, and whether it must export."""
    is_supported, count = True, rng.randint(1, 3)
    source = "import torch\nimport torch.nn.functional as F\n"
    for layer in range(count):
        lines = ["v = v + x.sum() / 8"]
        for _ in range(rng.randint(1, 3)):
            is_doubtful = rng.random() < 0.18
            is_supported &= not is_doubtful
            dim = rng.randrange(2)
            lines += rng.choice(DOUBTFUL if is_doubtful else SUPPORTED).format(
                buffer=rng.choice("ab"),
                alias=rng.choice(ALIASES),
                condition=rng.choice(CONDITIONS).format(dim=dim),
                c=rng.choice([2, 3]),
                late=rng.choice([2, 7, 50]),
                dim=dim,
            ).splitlines()  # fmt: skip
        second = rng.choice(["torch.ones(4)"] * 18 + ["self.a", "self.a[:1].expand(4)"])
        is_supported &= second == "torch.ones(4)"
        source += LAYER.format(
            name=f"Layer{layer}",
            second=second,
            persistent=rng.random() < 0.7,
            body="\n".join(" " * 8 + line for line in lines),
            returned="" if layer else rng.choice(["", ", self.a", ", self.b[:2]"]),
        )
    children = ["", "Layer1()", rng.choice(["Layer1(Layer2())", "Layer1(), Layer2()"])][count - 1]
    return f"{source}\ndef build():\n    return Layer0({children}).eval()\n", is_supported


def check_module(seed):
    """Says how the module ended. Raises if a result is wrong, or a supported module is refused."""
    rng = random.Random(seed)
    source, is_supported = draw(rng)
    scope = {"__name__": "generated"}
    exec(source, scope)
    try:
        return _compare(scope["build"], is_supported, rng)
    except Exception as error:
        error.add_note(source)
        raise


def _compare(build, is_supported, rng):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    dims = {dim: rng.choice([Dim.AUTO, Dim(f"d{dim}", max=9), Dim.STATIC]) for dim in (0, 1)}
    make = rng.choice([torch.zeros, torch.ones, lambda *n: torch.randn(n, generator=generator)])
    model, example = build(), (make(5, 4), make(4))
    try:
        with warnings.catch_warnings(action="ignore"):
            program = export(model, example, dynamic_shapes=(dims, None), fallback=False)
    except delegate.UnsupportedError:
        if is_supported:
            raise
        return "refused"

    outcome = "matched"  # `model` is the reference, so export must have left it as it was
    with program, torch.no_grad():
        for call in range(8):
            shape = [
                size if dims[dim] is Dim.STATIC or call < 2 else rng.choice([0, 1, 1, 2, 3, 7])
                for dim, size in enumerate(example[0].shape)
            ]
            inputs = [torch.randn(n, generator=generator) for n in (shape, [4])]
            try:
                found = delegate.run(program, [x.numpy() for x in inputs])
            except delegate.InputError:
                is_edge = any(not size and dims[dim] is Dim.AUTO for dim, size in enumerate(shape))
                if call < 2 or (is_supported and not is_edge):
                    raise
                outcome = outcome if is_edge else "matched, with sizes refused"
                continue
            try:
                expected = model(*inputs)
            except RuntimeError as error:
                if "a single memory location" not in str(error):
                    raise
                return "invalid in eager mode"
            ours = [torch.from_numpy(x) for x in found[-len(expected) :]]
            context = f"call {call} at {shape}"
            torch.testing.assert_close(
                ours, expected, atol=1e-4, rtol=1e-4, msg=lambda text, at=context: f"{at}: {text}"
            )
    return outcome


if __name__ == "__main__":
    run_seeds(check_module, __doc__)
