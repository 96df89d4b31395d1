"""`check(function, rand(Dyn(1, 9), 33))`: export, save, load, run at several shapes, compare.

Each program runs fused and unfused, with its spare memory poisoned, at the largest, the smallest,
an odd and again the largest shape. Floats are compared with PyTorch's result in float64.
"""

import copy
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

import delegate
from delegate.export import export
from delegate.schema.dtypes import DType

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclasses.dataclass(frozen=True, eq=False)
class Dyn:
    """A dim that varies. Use one object wherever the sizes must agree."""

    low: int
    high: int

    def sizes(self):
        return [self.high, self.low, min((self.low + self.high) // 2 | 1, self.high), self.high]


@dataclasses.dataclass(frozen=True)
class Spec:
    shape: tuple
    make: object  # from a shape and a generator to a tensor

    def at(self, step, generator):
        shape = [n.sizes()[step] if isinstance(n, Dyn) else n for n in self.shape]
        return self.make(shape, generator)


def rand(*shape, dtype=torch.float32, low=None, high=None):
    """Normal floats, or uniform ones in [low, high); integers in [low, high); fair bools."""

    def make(sizes, generator):
        if dtype == torch.bool:
            return torch.rand(sizes, generator=generator) < 0.5
        if not (dtype.is_floating_point or dtype.is_complex):
            start = (0 if dtype == torch.uint8 else -9) if low is None else low
            return torch.randint(
                start, 10 if high is None else high, sizes, generator=generator
            ).to(dtype)
        if low is None:
            return torch.randn(sizes, generator=generator, dtype=dtype)
        return (torch.rand(sizes, generator=generator) * (high - low) + low).to(dtype)

    return Spec(shape, make)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().float().numpy().astype(DType.BFLOAT16.numpy)
    return value.detach().resolve_conj().numpy()


def draw(specs, step=0):
    generator = torch.Generator().manual_seed(step)
    return tuple(s.at(step, generator) if isinstance(s, Spec) else s for s in specs)


def exported(function, *specs, **options):
    """The bytes of the function's file. A spec is `rand(...)` or a tensor."""
    dims = {}

    def dim(size):
        if size not in dims:
            dims[size] = torch.export.Dim(f"d{len(dims)}", min=size.low, max=size.high)
        return dims[size]

    shapes = tuple(
        {axis: dim(n) for axis, n in enumerate(spec.shape) if isinstance(n, Dyn)} or None
        if isinstance(spec, Spec)
        else None
        for spec in specs
    )
    options = {"fallback": False, "dynamic_shapes": (shapes,) if dims else None, **options}
    with tempfile.TemporaryDirectory() as folder:
        export(Function(function).eval(), draw(specs), **options).save(Path(folder) / "case.pte")
        return (Path(folder) / "case.pte").read_bytes()


def load(content, routes=(), **caps):
    """Loads with some of `Caps` replaced, such as `fuse=False`, or with routes forced."""
    program = delegate.load(content)
    shared = program._open()
    forced = shared.device.caps.forced_routes | set(routes)
    caps = dataclasses.replace(shared.device.caps, forced_routes=forced, **caps)
    shared.device = shared.persistent.device = dataclasses.replace(shared.device, caps=caps)
    return program


def poison(program, method="forward"):
    """Fills the memory that tensors share with NaN, so that a read of stale data shows."""
    for block in program._executor(method).workspace.pool.slots:
        block.write(memoryview(b"\xff" * block.nbytes))


def dispatches(program, inputs, method="forward"):
    """The dispatches that a call on these inputs makes, in order."""
    executor = program._executor(method)
    for stage in executor._stages:
        stage.recent.clear()
    delegate.run(program, [to_numpy(x) for x in inputs], method)
    resized = [item for stage in executor._stages for item in stage.recent.values()]
    return [dispatch for item in resized for dispatch in item.sizes.dispatches]


def reference(function, inputs, wide=True):
    """PyTorch's flat results in its own dtypes, from float64 arithmetic where it allows that."""

    def call(function, inputs):
        with torch.no_grad():
            inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            return pytree.tree_leaves(function(*inputs))

    def widen(x):
        return x.double() if isinstance(x, torch.Tensor) and x.dtype == torch.float32 else x

    plain = call(function, inputs)
    if not wide:
        return plain
    try:
        is_module = isinstance(function, torch.nn.Module)
        exact = call(
            copy.deepcopy(function).double() if is_module else function, map(widen, inputs)
        )
    except RuntimeError:  # it holds float32 tensors of its own, or the op has no float64 form
        return plain
    return [
        e.float() if getattr(p, "dtype", None) == torch.float32 and e.shape == p.shape else p
        for p, e in zip(plain, exact)
    ]


def assert_matches(got, want, tolerance=1e-4, context=""):
    assert len(got) == len(want), f"{context}: {len(got)} outputs, expected {len(want)}"
    for position, (actual, expected) in enumerate(zip(got, want)):
        where = f"{context}, output {position}"
        if not isinstance(expected, torch.Tensor):
            assert actual == expected, where
            continue
        allowed, wanted = max(tolerance, TOLERANCES.get(expected.dtype, 0)), to_numpy(expected)
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), where
        if expected.is_floating_point() or expected.is_complex():
            wide = np.complex128 if expected.is_complex() else np.float64
            np.testing.assert_allclose(
                actual.astype(wide), wanted.astype(wide), allowed, allowed, err_msg=where
            )
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=where)


def check(
    function, *specs, routes=(), count=None, unfused=True, wide=True, tolerance=1e-4, **options
):
    """Checks a function or module against PyTorch.

    Each of `routes` (a name, or a tuple of names) is also forced in turn, and must run. `count` is
    the number of dispatches that the fused program must make. `wide=False` compares with PyTorch's
    float32 arithmetic, for results that jump. Other options go to `export`.
    """
    function = function.eval() if isinstance(function, torch.nn.Module) else function
    content = exported(function, *specs, **options)
    varies = any(isinstance(n, Dyn) for s in specs if isinstance(s, Spec) for n in s.shape)
    calls = [draw(specs, step) for step in range(4 if varies else 1)]
    wanted = [reference(function, inputs, wide) for inputs in calls]
    variants = [{}, *([{"fuse": False}] if unfused else [])]
    variants += [{"routes": (route,) if isinstance(route, str) else route} for route in routes]
    for variant in variants:
        with load(content, **variant) as program:
            for inputs, want in zip(calls, wanted):
                poison(program)
                got = delegate.run(program, [to_numpy(x) for x in inputs])
                shapes = [tuple(np.shape(x)) for x in inputs]
                assert_matches(got, want, tolerance, f"{variant or 'fused'} at {shapes}")
            if "routes" in variant:
                ran = {d.launch.route.split()[0] for d in dispatches(program, calls[0])}
                assert variant["routes"][0] in ran, f"{variant} did not run; {ran} did"
            if count is not None and not variant:
                made = [(d.launch.route, d.ops) for d in dispatches(program, calls[0])]
                assert len(made) == count, made
