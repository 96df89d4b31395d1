"""Random graphs of views, pointwise ops and kernels, with random dynamic shapes.

    python tests/compiler/random_graphs.py COUNT [--first SEED] [--jobs N] [--seconds N]

Each is run fused and unfused with spare memory poisoned, and compared with PyTorch. A graph that
fails, hangs or kills its worker is printed with its seed, and the run goes on.
"""

import random
import sys
from pathlib import Path

import torch
from torch.nn import functional as F

sys.path += [str(Path(__file__).resolve().parents[up]) for up in (1, 2)]

from conformance.seeds import run_seeds
from harness import Dyn, check, rand


def _dim(rng, x):
    return rng.randrange(x.dim())


def _fixed_dim(rng, x, fixed):
    return rng.choice([d for d in range(x.dim()) if fixed(x.shape[d])])


def _permute(rng, x, y, fixed):
    return x.permute(rng.sample(range(x.dim()), x.dim()))


def _merge(rng, x, y, fixed):
    dim = rng.randrange(x.dim() - 1)
    return x.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


def _split(rng, x, y, fixed):
    dim = _fixed_dim(rng, x, fixed)
    return x.unflatten(dim, (rng.choice([n for n in (1, 2, 3, 4) if x.shape[dim] % n == 0]), -1))


def _slice(rng, x, y, fixed):
    dim = _fixed_dim(rng, x, fixed)
    start = rng.randrange(x.shape[dim])
    return x[(slice(None),) * dim + (slice(start, None, rng.choice([1, 1, 2])),)]


def _assign(rng, x, y, fixed):
    dim = _fixed_dim(rng, x, fixed)
    return x.select_scatter(x.select(dim, 0).cos(), dim, rng.randrange(x.shape[dim]))


def _gather(rng, x, y, fixed):
    dim = _fixed_dim(rng, x, fixed)
    return x.index_select(dim, torch.arange(rng.choice([3, 4])) * 5 % x.shape[dim])


def _weight(rng, *shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count) * rng.uniform(1, 2)).sin().view(shape) / (count / shape[0]) ** 0.5


def _linear(rng, x, y, fixed):
    x = x.movedim(_fixed_dim(rng, x, fixed), -1)
    return F.linear(x, _weight(rng, rng.choice([3, 4, 8]), x.shape[-1]))


def _convolve(rng, x, y, fixed):
    x = x.movedim(_fixed_dim(rng, x, fixed), 1)
    groups = rng.choice([1, x.shape[1]])
    weight = _weight(rng, 4 if groups == 1 else groups, x.shape[1] // groups, *[3] * (x.dim() - 2))
    return [F.conv1d, F.conv2d][x.dim() - 3](x, weight, padding=1, groups=groups)


def _layer_norm(rng, x, y, fixed):
    x = x.movedim(_fixed_dim(rng, x, fixed), -1)
    return F.layer_norm(x, x.shape[-1:], _weight(rng, x.shape[-1]), eps=0.1)


def _pool(rng, x, y, fixed):
    return rng.choice([F.max_pool2d, F.avg_pool2d])(x, 3, 1, 1)


STEPS = [
    *[_permute, _permute, _merge, _split, _slice, _assign, _gather, _linear, _linear, _convolve],
    *[_layer_norm, _pool],
    lambda rng, x, y, fixed: x.sort(_dim(rng, x)).values,
    lambda rng, x, y, fixed: x.logsumexp(_dim(rng, x), keepdim=True) - y,
    lambda rng, x, y, fixed: x.tril(rng.randrange(-1, 2)),
    lambda rng, x, y, fixed: x.roll(1, _fixed_dim(rng, x, fixed)),
    lambda rng, x, y, fixed: F.scaled_dot_product_attention(x, y.tanh(), x),
    lambda rng, x, y, fixed: x.flip(_dim(rng, x)),
    lambda rng, x, y, fixed: x.select(_fixed_dim(rng, x, fixed), -1),
    lambda rng, x, y, fixed: torch.stack([x, x.tanh()], _dim(rng, x)),
    lambda rng, x, y, fixed: torch.cat([x, -x], _dim(rng, x)),
    lambda rng, x, y, fixed: F.pad(x, (rng.randrange(3), rng.randrange(3)), value=0.5),
    lambda rng, x, y, fixed: rng.choice([torch.tanh, torch.relu, torch.sigmoid, F.gelu])(x),
    lambda rng, x, y, fixed: x * y.sin() + 1,
    lambda rng, x, y, fixed: x - y,
    lambda rng, x, y, fixed: torch.where(torch.arange(x.shape[-1]) % 3 == 0, x, y),
    lambda rng, x, y, fixed: x + x.mean(_dim(rng, x), keepdim=True),
    lambda rng, x, y, fixed: x.amax(_dim(rng, x)),
    lambda rng, x, y, fixed: x.softmax(_dim(rng, x)),
    lambda rng, x, y, fixed: x.cumsum(_dim(rng, x)).tanh(),
    lambda rng, x, y, fixed: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.1),
    lambda rng, x, y, fixed: (x @ y.transpose(-1, -2) * 0.1).softmax(-1) @ x,
]
# A size that is a multiple of one of these varies between calls; fixed sizes never get so large.
_MARKERS = (101, 103)


def _plan(rng, shape):
    """Draws valid steps, by trying each on placeholders whose varying sizes are recognisable."""
    markers = iter(_MARKERS)
    values = [
        torch.empty([next(markers) if isinstance(n, Dyn) else n for n in shape], device="meta")
    ]
    plan = []
    while len(plan) < 14:
        first = rng.randrange(max(0, len(values) - 3), len(values))
        second = rng.choice([i for i, v in enumerate(values) if v.shape == values[first].shape])
        step = rng.choice(STEPS), rng.random(), first, second
        try:
            with torch.device("meta"):
                result = _apply(step, values, lambda n: n < min(_MARKERS))
        except (IndexError, ValueError, RuntimeError):
            continue
        sizes = [n for n in result.shape if n < min(_MARKERS)]
        if 1 <= result.dim() <= 5 and all(n <= 48 for n in sizes) and result.numel() < 4e6:
            values.append(result)
            plan.append((step, [n < min(_MARKERS) for n in values[first].shape]))
    return plan


def _apply(step, values, fixed):
    function, seed, first, second = step
    return function(random.Random(seed), values[first], values[second], fixed)


def random_graph(seed):
    """A function, and its input."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.randrange(2, 5))]
    for dim in rng.sample(range(len(shape)), rng.randrange(3)):
        shape[dim] = Dyn(1, rng.randrange(2, 10))
    plan = _plan(rng, shape)
    outputs = sorted({len(plan), rng.randrange(1, len(plan))})
    needed = set(outputs)  # tracing the others would take time, and test nothing
    for position in range(len(plan), 0, -1):
        if position in needed:
            needed.update(plan[position - 1][0][2:])

    def graph(x):
        values = {0: x}
        for position in sorted(needed - {0}):
            step, is_fixed = plan[position - 1]
            flags = iter(is_fixed)  # a step asks about each dim once, in order
            values[position] = _apply(step, values, lambda n, flags=flags: next(flags))
        return [values[position] for position in outputs]

    return graph, rand(*shape)


def check_graph(seed):
    check(*random_graph(seed), wide=False)


def _outcome(seed):
    try:
        check_graph(seed)
    except Exception as error:
        if "torch.export cannot capture" not in str(error):
            raise
        return "not exportable"
    return "passed"


if __name__ == "__main__":
    run_seeds(_outcome, __doc__)
