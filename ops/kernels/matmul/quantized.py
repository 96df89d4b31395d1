"""The kernel for y[M, N] = x[M, K] @ weights.T, whose weights stay as files hold them: rows of
4-bit or 8-bit codes, with a scale for every few blocks of 32."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import ClassVar, TypeAlias

from delegate.ops.ir.kernel import Access, Caps, Kernel, Launch, Scratch, first_of
from delegate.ops.ir.sizes import Condition, all_of, any_of, ceil_div, round_up
from delegate.ops.ir.tensor import Tensor
from delegate.schema.dtypes import DType

BLOCK = 32
# Pointwise steps, each with the positions of its arguments: 0 is the gate, and i is step i.
Gate: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_VECTOR = "quantized/vector"
_MOST_VECTOR_ROWS = 12  # each further row decodes the weights again


@dataclass(frozen=True)
class Strip:
    """The parameters of `quantized_matvec.wgsl`."""

    threads: int
    TX: int

    @property
    def rows(self) -> int:
        return 4 * self.threads // self.TX


@dataclass(frozen=True)
class Tile:
    """The parameters of `quantized_matmul.wgsl`."""

    BM: int
    BN: int
    TM: int
    KB: int
    slices: int
    coarse: bool

    @property
    def name(self) -> str:
        return f"quantized/{self.BM}x{self.BN}-{self.threads}{'-int8' * self.coarse}"

    @property
    def threads(self) -> int:
        return self.BM // self.TM * self.BN // 8 * self.slices

    @property
    def workgroup_bytes(self) -> int:
        a_lines, b_lines = (10, 9) if self.coarse else (32, 32)
        return 4 * self.KB * (a_lines * self.BM + b_lines * (self.BN + 4))


# The first is taken that makes so many workgroups for every ten cores.
TILES = {
    Tile(64, 64, 4, 2, 1, coarse=True): 40,
    Tile(64, 64, 4, 2, 2, coarse=True): 15,
    Tile(32, 32, 4, 4, 4, coarse=True): 18,
    Tile(32, 16, 4, 8, 8, coarse=True): 0,
    Tile(128, 128, 8, 1, 1, coarse=False): 25,
    Tile(64, 64, 8, 1, 2, coarse=False): 15,
    Tile(64, 32, 4, 1, 2, coarse=False): 15,
    Tile(32, 32, 4, 1, 4, coarse=False): 0,
}


def strip_for(caps: Caps, rows: int, blocks: int) -> Strip:
    """As many rows for a workgroup as leave none of the cores idle, since each stages all of x."""
    threads = 128
    waves = {8: 3.5, 16: 1.8, 32: 1.4}  # the fewest workgroups for each core, by the lanes of a row
    lanes = next((n for n in waves if rows * n >= 4 * threads * caps.cores * waves[n]), 64)
    while lanes > 4 and lanes // 2 >= blocks:
        lanes //= 2
    return Strip(threads, lanes)


@dataclass(frozen=True)
class QuantizedMatmul(Kernel):
    """Its arguments are x, the codes as int32 words [rows, K * bits / 32], the scales
    [groups, at least rows], and with an `epsilon` the gain [K] of an RMS norm of x.

    With a `gate`, every four rows of the weights are followed by four that they multiply.
    """

    bits: int
    group_blocks: int
    high_first: bool = False  # whether a byte's high nibble is the earlier column
    coarse: bool = False  # whether the program's precision allows rounding x to int8
    epsilon: float | None = None
    gate: Gate = ()
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        x, codes, scales, *gain = args
        (m, k), rows = x.shape, codes.shape[0]
        assert isinstance(k, int) and isinstance(rows, int)
        blocks, coarse = k // BLOCK, self.coarse and self.bits == 4 and caps.int8_dots
        fitting = (tile for tile in TILES if tile.workgroup_bytes <= caps.workgroup_bytes)
        tiles = {tile.name: tile for tile in fitting if tile.coarse == coarse}
        counts = {name: ceil_div(m, t.BM) * -(-rows // t.BN) for name, t in tiles.items()}
        routes: dict[str, Condition] = {_VECTOR: m <= _MOST_VECTOR_ROWS}
        for name, tile in tiles.items():
            fills = all_of(m > tile.BM // 2, 10 * counts[name] >= TILES[tile] * caps.cores)
            routes[name] = not TILES[tile] or fills
        chosen = first_of(caps, routes)

        inputs = {"x": Access(x, 1)} | ({"gain": Access(gain[0], 0)} if gain else {})
        options = {"bits": self.bits, "high_first": self.high_first, "gate": self.gate}
        options["norm"] = bool(gain)
        sizes = {"M": m, "rows": rows, "blocks": blocks, "group_blocks": self.group_blocks}
        sizes["zero"] = 0  # a size of 0 is passed at run time
        floats = {} if self.epsilon is None else {"epsilon": self.epsilon}
        result, flops = {"y": Access(out, 1)}, 2 * m * rows * k
        if _VECTOR in chosen:
            strip = strip_for(caps, rows, blocks)
            passes = -(-blocks // strip.TX)
            staged = {**inputs, "scales": Access(scales, 1)}
            staged = {name: replace(access, staged=True) for name, access in staged.items()}
            yield Launch(
                "matmul/quantized_matvec",
                _VECTOR,
                {**staged, "codes": Access(codes, 1)},
                result,
                groups=m * -(-rows // strip.rows),
                threads=strip.threads,
                options={**options, **asdict(strip), "repeats": passes > 1},
                sizes=sizes,
                floats=floats,
                when=chosen.pop(_VECTOR),
                loops=passes,
                flops=flops,
            )
        if not chosen:
            return

        rows_of_x = Scratch(((10 if coarse else 32) * blocks, round_up(m, 4)), DType.INT32)
        threads = min(256, max(32, 4 << (blocks - 1).bit_length()))
        yield Launch(
            "matmul/quantized_rows",
            "quantized/rows",
            inputs,
            {"rows": Access(rows_of_x)},
            groups=ceil_div(m, 4),
            threads=threads,
            options={**options, "coarse": coarse, "threads": threads},
            sizes={"M": m, "blocks": blocks},
            floats=floats,
            when=any_of(*chosen.values()),
            loops=8 * blocks // threads + 2,
        )
        weights = {"codes": Access(codes), "scales": Access(scales, 1, staged=True)}
        for name, when in chosen.items():
            tile = tiles[name]
            yield Launch(
                "matmul/quantized_tiled",
                name,
                {"rows": Access(rows_of_x, 1), **weights},
                result,
                groups=counts[name],
                threads=tile.threads,
                options={**options, **asdict(tile), "ragged": blocks % tile.KB > 0},
                sizes={**sizes, "tiles_m": ceil_div(m, tile.BM)},
                when=when,
                loops=6 * blocks,
                flops=flops,
            )
