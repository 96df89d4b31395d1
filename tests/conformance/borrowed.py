"""Other projects' test cases, read from their installed packages."""

import functools
import importlib
import importlib.util
import pkgutil
import types
import unittest
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

DTYPES = ("float32", "float16", "int64", "bool")


@dataclass
class Case:
    module: torch.nn.Module
    inputs: tuple
    description: str
    has_values: bool = True  # False for uninitialised memory
    ties_along: int | None = None  # among equal values along this dim, any one's index is right


@dataclass
class Group:
    """The cases of one op in one dtype, or of one test."""

    suite: str
    name: str
    cases: Callable[[], list[Case]]


class Sample(torch.nn.Module):
    """An OpInfo sample as a module whose inputs are the sample's tensors."""

    def __init__(self, function, leaves, spec):
        super().__init__()
        self.call = functools.partial(self._call, function, leaves, spec)

    @staticmethod
    def _call(function, leaves, spec, tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, spec)
        return function(first, *args, **kwargs)

    def forward(self, *tensors):
        return self.call(tensors)


def opinfo_groups(dtypes=DTYPES):
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        Group("opinfo", f"{op.full_name}-{dtype}", functools.partial(_samples, op, dtype))
        for op in op_db
        for dtype in dtypes
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
    ]


def _samples(op, dtype):
    torch.manual_seed(0)
    cases = []
    for sample in op.sample_inputs("cpu", getattr(torch, dtype)):
        leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        description = _describe((sample.input, *sample.args, sample.kwargs))
        has_values = "empty" not in op.name and not op.name.startswith("resize")
        module = Sample(op.op, leaves, spec)
        cases.append(Case(module, tensors, description, has_values, _open_ties(op.name, sample)))
    return cases


def _open_ties(name, sample):
    """The dim of an op for which PyTorch's documentation leaves the order of equal values open."""
    position = {"kthvalue": 1, "topk": 1, "sort": 0, "argsort": 0}.get(name)
    if position is None or sample.kwargs.get("stable"):
        return None
    return sample.args[position] if position < len(sample.args) else sample.kwargs.get("dim", -1)


def executorch_groups():
    if importlib.util.find_spec("executorch") is None:
        return []
    suite = importlib.import_module("executorch.backends.test.suite.operators")
    groups = []
    for found in pkgutil.iter_modules(suite.__path__):
        module = importlib.import_module(f"{suite.__name__}.{found.name}")
        groups += [
            Group("executorch", f"{found.name}.{name}", functools.partial(_collect, test))
            for name, test in vars(module).items()
            if name.startswith("test_")
        ]
    return groups


def _collect(test):
    """Runs one of ExecuTorch's tests with a runner that only notes what it is given."""
    cases = []

    def note(model, inputs, generate_random_test_inputs=True):
        cases.append(Case(model, tuple(inputs), _describe(inputs)))

    runner = types.SimpleNamespace(
        _flow=types.SimpleNamespace(quantize=False), lower_and_run_model=note
    )
    marks = [mark for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    torch.manual_seed(0)
    try:
        for parameters in [[value] for mark in marks for value in mark.args[1]] or [[]]:
            test(runner, *parameters)
    except unittest.SkipTest:
        return []
    return cases


def _describe(values):
    def brief(tensor):
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    return repr(pytree.tree_map_only(torch.Tensor, brief, values)).replace("'", "")[:200]
