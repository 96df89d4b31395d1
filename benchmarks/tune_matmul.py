"""Times every matmul tile over many shapes, and fits the costs in `ops/kernels/matmul/tiles.py`.

python benchmarks/tune_matmul.py [--save FILE | --fit FILE]
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from common import hold_clocks, one_op
from tuning import fitted, nanoseconds

from delegate.ops.kernels.matmul import kernel, tiles
from delegate.ops.kernels.matmul.tiles import Choice, Tile
from delegate.ops.kernels.tuning.costs import Cost

# Each is M, N, K; or for a 3x3 convolution the batch, the image's side and the channels.
_LINEAR = [
    *[
        (4096, 4096, 4096),
        (4096, 768, 768),
        (4096, 3072, 768),
        (1536, 512, 2048),
        (25088, 512, 128),
    ],
    *[(1500, 1536, 384), (512, 1024, 1024), (128, 2304, 768), (128, 768, 768), (128, 768, 3072)],
    *[(200, 3072, 768), (200, 768, 768), (128, 1536, 384), (80, 384, 1536), (3136, 256, 64)],
    *[(49, 2048, 512), (784, 128, 512), (12544, 96, 16), (196, 64, 384), (196, 1024, 256)],
    *[(32, 1024, 2048), (16, 4096, 1024), (8, 768, 3072), (4, 2048, 2048), (1, 1024, 2048)],
    *[(1, 768, 768), (1, 16384, 1024), (1370, 1152, 384), (3136, 384, 1536), (384, 3072, 768)],
    *[(65536, 16, 144), (50176, 8, 72), (36864, 32, 864)],
]
_CONVOLUTIONS = [(32, 14, 256), (16, 56, 64), (1, 56, 64), (1, 28, 128), (1, 7, 512), (1, 256, 32)]


class Sample(NamedTuple):
    tile: str
    cores: int
    shape: tuple[int, int, int]
    splits: int
    nanoseconds: float


def _count(tile: Tile, m: int, n: int) -> int:
    return -(-m // tile.BM) * -(-n // tile.BN)


def measure(case: tuple[int, int, int], convolves: bool, half: bool) -> list[Sample]:
    if convolves:
        batch, side, channels = case
        m, n, k = batch * side * side, channels, 9 * channels
        image, weight = [batch, channels, side, side], np.zeros((n, n, 3, 3))
        program = one_op("aten.conv2d.default", [image, weight, None, (1,), (1,)], image, half)
    else:
        m, n, k = case
        program = one_op("aten.linear.default", [[m, k], np.zeros((n, k))], [m, n], half)
    caps = program._open().device.caps
    choices = []
    for tile in tiles.TILES:
        count = _count(tile, m, n)
        if tile.half == half and tile.workgroup_bytes <= caps.workgroup_bytes and count < 20000:
            options = {min(max(wave * caps.cores // count, 1), 16) for wave in range(4)}
            choices += [Choice(tile, True, s) for s in options if s == 1 or k // s >= 2 * tile.BK]
    choices.sort(key=lambda choice: choice.splits)  # the last one sizes the partial sums
    with program, mock.patch.object(kernel, "choose", lambda *args: choices):
        executor = program._executor("forward")
        dispatches = executor.plan.segments[0].dispatches
        dispatches = [d for d in dispatches if d.launch.template in ("matmul", "matvec")]
        times = nanoseconds(executor, dispatches, 2 if m * n * k > 2e9 else 10)
    return [Sample(c.tile.name, caps.cores, (m, n, k), c.splits, t) for c, t in zip(choices, times)]


def fit(tile: Tile, samples: list[Sample]) -> str:
    def estimates(cost: Cost) -> list[Any]:
        return [
            tiles.estimate(cost, cores, tile, _count(tile, m, n), k, splits)
            for _, cores, (m, n, k), splits, _ in samples
        ]

    return fitted(tile.name, [sample.nanoseconds for sample in samples], estimates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="only measure, and write the samples here")
    parser.add_argument("--fit", type=Path, help="only fit, to the samples saved here")
    options = parser.parse_args()
    if options.fit:
        samples = [Sample(*row) for row in json.loads(options.fit.read_text())]
    else:
        hold_clocks()
        cases = [(case, False) for case in _LINEAR] + [(case, True) for case in _CONVOLUTIONS]
        samples = [s for case in cases for s in measure(*case, half=False)]
        # Not the convolutions: as a program's last op, they would store f16 one element at a time.
        samples += [s for case in _LINEAR for s in measure(case, convolves=False, half=True)]
    if options.save:
        options.save.write_text(json.dumps(samples))
        return
    for tile in tiles.TILES:
        if own := [sample for sample in samples if sample.tile == tile.name]:
            print(fit(tile, own))


if __name__ == "__main__":
    main()
