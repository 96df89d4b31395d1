"""Random small models under precision="fp16", with weights and inputs across float32's range.

Each call matches eager within 3e-2 of the largest magnitude, if float16's digits allow that, and
is finite wherever float32 has room to spare.
`python tests/models/random_ranges.py 2000` checks that many seeds, from
an optional second number on.
"""

import copy
import random
import sys
import warnings
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import delegate
from delegate.export import export

WIDTH, TOLERANCE = 16, 3e-2
SHAPE = (2, 4, WIDTH)  # one for every case, so that the driver's shader cache serves most of them


class Block(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def linears(rng, count):
    bias = rng.random() < 0.5
    return [nn.Linear(WIDTH, WIDTH, bias) for _ in range(count)]


def convolved(x, convolution, norm):
    return norm(convolution(x.transpose(1, 2))).relu().transpose(1, 2)


def attended(x, q, k, v):
    return F.scaled_dot_product_attention(q(x), k(x), v(x))


BLOCKS = {
    "linear": lambda rng: linears(rng, 1)[0],
    "mlp": lambda rng: Block(lambda x, a, b: b(a(x).relu()), *linears(rng, 2)),
    "residual": lambda rng: Block(lambda x, a: x + a(x), *linears(rng, 1)),
    "gate": lambda rng: Block(lambda x, a, b: a(x) * b(x), *linears(rng, 2)),
    "joined": lambda rng: Block(
        lambda x, a, b: b(torch.cat([a(x), x], -1)), *linears(rng, 1), nn.Linear(2 * WIDTH, WIDTH)
    ),
    "layer norm": lambda rng: nn.Sequential(*linears(rng, 1), nn.LayerNorm(WIDTH)),
    "rms norm": lambda rng: nn.Sequential(nn.RMSNorm(WIDTH, 1e-6), *linears(rng, 1)),
    "batch norm": lambda rng: Block(
        convolved, nn.Conv1d(WIDTH, WIDTH, 1, bias=False), nn.BatchNorm1d(WIDTH, eps=1e-12)
    ),
    "attention": lambda rng: Block(attended, *linears(rng, 3)),
}


def magnitude(rng):
    """Ordinary, near either end of float16's range, or anywhere in float32's."""
    spread = rng.choice([0, 0, 3, 7, 15, 36])
    return 10 ** rng.uniform(-spread, spread)


def draw(rng):
    names = rng.choices(list(BLOCKS), k=rng.choice([1, 2]))
    model = nn.Sequential(*(BLOCKS[name](rng) for name in names)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("weight", "bias", "running_var")) and rng.random() < 0.5:
            tensor[: rng.choice([1, WIDTH // 2, WIDTH, WIDTH, WIDTH])] *= magnitude(rng)
    return model, names


def is_near(found, expected, share):
    return (found - expected).abs().max() <= share * expected.abs().max()


def fits_float32(model, x, expected):
    exact = copy.deepcopy(model).double()(x.double())
    return 1e-30 < expected.abs().max() < 1e36 and is_near(exact, expected, 1e-4)


def is_well_posed(model, x, expected):
    """Whether float16's digits would do if it had every range."""
    exact = copy.deepcopy(model).double()

    def jitter(value):
        return value * (1 + 2**-11 * torch.randn_like(value).sign())

    for layer in exact.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d):
            layer.register_forward_hook(lambda layer, args, y: jitter(y))
    return all(is_near(exact(jitter(x.double())), expected, TOLERANCE / 3) for _ in range(8))


def check_case(seed):
    """Says how the case ended. Raises if a result is wrong."""
    rng = random.Random(seed)
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        model, names = draw(rng)
        scales = [scale := magnitude(rng), scale, *(magnitude(rng) for _ in range(3))]
        calls = [torch.randn(SHAPE) * scale for scale in scales]
        compared = 0
        with export(model, (calls[0],), precision="fp16", fallback=False) as program:
            for number, (x, scale) in enumerate(zip(calls, scales)):
                expected = model(x)
                if not fits_float32(model, x, expected):
                    continue
                found = delegate.run(program, [x.numpy()])[0]
                if not np.isfinite(found).all():
                    with export(model, (x,)) as plain:
                        is_finite = np.isfinite(plain(x.numpy())).all()
                    assert not is_finite, f"{names}, call {number} at {scale:.1e}: not finite"
                    return 'not finite, as with precision="fp32"'
                if not is_well_posed(model, x, expected):
                    continue
                error = np.abs(found - expected.numpy()).max() / float(expected.abs().max())
                assert error <= TOLERANCE, f"{names}, call {number} at {scale:.1e}: {error:.2g}"
                compared += 1
            repeated = getattr(program._executor("forward"), "_float32", True)
    return "ill-posed" if not compared else "matched, with float32" if repeated else "matched"


def outcome(seed):
    try:
        return check_case(seed)
    except AssertionError as error:
        print(f"seed {seed}: {error}", flush=True)
        return "wrong"


if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], 0][:2])
    print(outcomes := Counter(map(outcome, range(first, first + count))))
    sys.exit("wrong" in outcomes)
