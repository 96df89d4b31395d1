import math

import pytest
import torch
from edges import FLUSHED, INTEGERS, all_pairs, check_edges, edge_values, name_of
from torch.nn import functional

NAMES = "relu relu6 gelu silu mish elu selu celu softplus hardswish hardsigmoid hardtanh logsigmoid"
ACTIVATIONS = {
    name: getattr(functional, name)
    for name in [*NAMES.split(), "leaky_relu", "hardshrink", "softshrink", "softsign", "tanhshrink"]
} | {
    "1 + tanh": lambda x: 1 + x.tanh(),
    "gelu tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus 3": lambda x: functional.softplus(x, beta=0.3, threshold=2),
    "softplus with no threshold": lambda x: functional.softplus(x, threshold=math.inf),
    "elu 2": lambda x: functional.elu(x, alpha=2.5),
    "steep": lambda x: functional.leaky_relu(x, -1.125),
    "threshold": lambda x: functional.threshold(x, 0.5, -3),
}


def test_activations_are_right_for_any_finite_input_and_pass_nan():
    edges = edge_values(torch.float32)
    x = torch.cat(
        [edges[~edges.isinf()], torch.linspace(-12, 12, 4001), torch.linspace(-99, 99, 199)]
    )
    functions = dict(ACTIVATIONS)
    del functions["softplus with no threshold"]  # PyTorch's overflows
    check_edges(functions, x, rtol=2e-6, atol=1e-6, precise=True)


def test_infinities():
    names = ["relu", "relu6", "elu", "softplus", "hardsigmoid", "logsigmoid", "leaky_relu", "silu"]
    x = torch.tensor([math.inf, -math.inf])
    check_edges({name: ACTIVATIONS[name] for name in names}, x, rtol=1e-6)


def test_tails_keep_their_relative_accuracy():
    functions = {name: ACTIVATIONS[name] for name in ("softplus", "logsigmoid", "silu", "elu")}
    x = torch.cat([torch.linspace(-80, 80, 161), torch.logspace(-20, 0, 21) * -1])
    check_edges(functions, x, rtol=2e-5, atol=FLUSHED, precise=True)


def test_float16():
    names = ["relu", "gelu", "silu", "hardswish", "leaky_relu", "softplus"]
    x = torch.linspace(-8, 8, 257).half()
    check_edges({name: ACTIVATIONS[name] for name in names}, x, rtol=1e-3, atol=1e-6, precise=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, *INTEGERS[::2]], ids=name_of)
def test_clamps(dtype):
    functions = {
        "both": lambda x, y: x.clamp(2, 7),
        "crossed": lambda x, y: x.clamp(7, 2),
        "low": lambda x, y: x.clamp_min(3),
        "high": lambda x, y: x.clamp(max=3),
        "fractions": lambda x, y: x.clamp(0.5, 2.5),
        "nan": lambda x, y: x.clamp(math.nan, 2.5),
        "tensors": lambda x, y: x.clamp(y, y.flip(0)),
        "one tensor": lambda x, y: x.clamp_max(y),
        "hardtanh": lambda x, y: functional.hardtanh(x, 1, 6),
        "relu": lambda x, y: x.relu(),
    }
    check_edges(functions, *all_pairs(edge_values(dtype)))


def test_gates_and_learned_slopes():
    functions = {
        "glu": lambda x, w: functional.glu(x),
        "glu over channels": lambda x, w: functional.glu(x, 1),
        "prelu": lambda x, w: functional.prelu(x, w),
        "one slope": lambda x, w: functional.prelu(x[0, 0], w[:1]),
    }
    torch.manual_seed(0)
    check_edges(functions, torch.randn(2, 4, 3, 6), torch.randn(4), rtol=1e-5)
