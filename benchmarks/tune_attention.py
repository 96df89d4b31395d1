"""Times every attention block over many shapes, and fits `ops/kernels/attention/blocks.py`'s costs.

python benchmarks/tune_attention.py
"""

from typing import NamedTuple
from unittest import mock

from common import hold_clocks, one_op
from tuning import fitted, nanoseconds

from delegate.ops.kernels.attention import blocks
from delegate.ops.kernels.attention.blocks import BLOCKS, Block, Problem, estimate, usable_blocks

# Each is the batch times the heads, the queries, the keys and the head size.
_SHAPES = [
    *[(384, 128, 128, 64), (12, 128, 128, 64), (12, 197, 197, 64), (12, 384, 384, 64)],
    *[(6, 1500, 1500, 64), (32, 512, 512, 64), (12, 128, 128, 32), (192, 49, 49, 32)],
    *[(8, 100, 1000, 32), (16, 2048, 2048, 40), (16, 1024, 1024, 80), (16, 1024, 77, 80)],
    *[(8, 1024, 1024, 128), (32, 64, 512, 128), (16, 256, 256, 160), (4, 512, 512, 256)],
    *[(12, 24, 24, 64), (1024, 16, 16, 16)],
]


class Sample(NamedTuple):
    block: Block
    cores: int
    problem: Problem
    splits: int
    nanoseconds: float


def measure(layers: int, queries: int, keys: int, size: int) -> list[Sample]:
    q, k = [1, layers, queries, size], [1, layers, keys, size]
    program = one_op("aten.scaled_dot_product_attention.default", [q, k, k], q)
    caps = program._open().device.caps
    choices = [
        (block, True, splits)
        for splits in (1, 2, 5)  # the last one sizes the partial sums
        for block in usable_blocks(caps, size // 4)
        if splits == 1 or keys >= 2 * splits * block.keys
    ]
    with program, mock.patch.object(blocks, "choose", lambda *args: choices):
        executor = program._executor("forward")
        dispatches = executor.plan.segments[0].dispatches
        times = nanoseconds(
            executor, [d for d in dispatches if d.launch.template == "attention"], 4
        )
    problem = Problem(layers, queries, keys, size // 4, size // 4)
    return [Sample(b, caps.cores, problem, splits, t) for (b, _, splits), t in zip(choices, times)]


def fit(block: Block, samples: list[Sample]) -> str:
    return fitted(
        block.name,
        [sample.nanoseconds for sample in samples],
        lambda cost: [estimate(cost, s.cores, block, s.problem, s.splits) for s in samples],
    )


def main() -> None:
    hold_clocks()
    samples = [sample for shape in _SHAPES for sample in measure(*shape)]
    for block in BLOCKS:
        if own := [sample for sample in samples if sample.block == block]:
            print(fit(block, own))


if __name__ == "__main__":
    main()
