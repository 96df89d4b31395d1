"""The kernel for y[M, N] = x[M, K] @ weights.T, whose weights stay as files hold them: rows of
4-bit or 8-bit codes, with a scale for every few blocks of 32."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch
from delegate.ops.ir.sizes import Condition, Size, any_of, ceil_div, round_up
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.matmul.matrix_tiles import (
    QUANTIZED_MATRIX_TILES,
    MatrixTile,
    usable_matrix_tiles,
)
from delegate.ops.kernels.matmul.quantized_tiles import BLOCK, STRIPS, TILES, Strip, Tile
from delegate.ops.kernels.matmul.split_k import Problem, tiled_launches
from delegate.ops.kernels.normalize import Normalize
from delegate.ops.kernels.subgroup_matrix import operand
from delegate.ops.kernels.tuning.costs import Candidate, Choice, choose
from delegate.schema.dtypes import DType

# Pointwise steps, each with the positions of its arguments: 0 is the gate, and i is step i.
Gate: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_VECTOR = "quantized/vector"
_MOST_VECTOR_ROWS = 12  # each further row decodes the weights again


@dataclass(frozen=True)
class QuantizedMatmul(Kernel):
    """Its arguments are x, the codes as int32 words [rows, K * bits / 32], the scales
    [groups, at least rows], and with an `epsilon` the gain [K] of an RMS norm of x.
    The result has a leading dim of 1.

    With a `gate`, every four rows of the weights are followed by four that they multiply.
    """

    bits: int
    group_blocks: int
    high_first: bool = False  # whether a byte's high nibble is the earlier column
    int8_activations: bool = False  # whether x may be rounded to int8, block by block
    half_operands: bool = False  # whether x and the weights may be rounded to float16
    epsilon: float | None = None
    gate: Gate = ()
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        x, codes, scales, *gain = args
        (m, k), rows = x.shape, codes.shape[0]
        problem = Problem(1, m, rows, k)
        choices = _choices(caps, self, problem)
        inputs = {"x": Access(x, 1)} | ({"gain": Access(gain[0], 0)} if gain else {})
        base = Launch(
            "",
            "",
            inputs,
            {},
            groups=0,
            options={
                "bits": self.bits,
                "high_first": self.high_first,
                "gate": self.gate,
                "norm": bool(gain),
            },
            # A size of 0 is passed at run time, so the compiler does not know it.
            sizes={
                "M": m,
                "N": rows,
                "blocks": k // BLOCK,
                "group_blocks": self.group_blocks,
                "zero": 0,
            },
            floats={} if self.epsilon is None else {"epsilon": self.epsilon},
        )
        for choice in _of_kind(Strip, choices):
            yield _by_rows(caps, base, problem, choice, out, codes, scales)

        def joined(tiled: Launch, reads: dict[str, Access], **options: object) -> Launch:
            sizes = {**base.sizes, **tiled.sizes}
            return replace(tiled, reads=reads, options={**base.options, **options}, sizes=sizes)

        if tiles := _of_kind(Tile, choices):
            prepared = _prepared_rows(caps, base, problem, tiles[0].variant.int8, _any(tiles))
            reads = {"rows": Access(prepared.writes["rows"].tensor, 1), "codes": Access(codes)}
            reads["scales"] = Access(scales, 1, staged=True)

            def complete(tile: Tile, tiled: Launch, chunk: Size) -> Launch:
                launch = joined(tiled, reads, **asdict(tile), ragged=k % tile.BK != 0)
                return replace(launch, template="matmul/quantized_tiled", loops=6 * k // BLOCK)

            yield prepared
            yield from tiled_launches(caps, problem, tiles, out, complete)
        if (matrices := _of_kind(MatrixTile, choices)) and (unit := caps.matrix):
            a: Tensor | Scratch = x
            if self.epsilon is not None:
                a = Scratch(x.shape, DType.FLOAT32, half_storage=unit.operand == "f16")
                yield from Normalize("rms", self.epsilon).of(caps, x, a, _any(matrices), *gain)
            operands = {"a": operand(unit, a), "codes": Access(codes, 1)}
            operands["scales"] = Access(scales, staged=True)

            def complete_matrix(tile: MatrixTile, tiled: Launch, chunk: Size) -> Launch:
                is_half = scales.dtype is DType.FLOAT16
                launch = joined(tiled, operands, ragged=k % tile.BK != 0, half_scales=is_half)
                return tile.launch(unit, replace(launch, rounds_to_half=unit.operand == "f16"))

            yield from tiled_launches(caps, problem, matrices, out, complete_matrix)


def _of_kind(kind: type, choices: Sequence[Choice[Any]]) -> list[Choice[Any]]:
    return [choice for choice in choices if isinstance(choice.variant, kind)]


def _any(choices: Sequence[Choice[Any]]) -> Condition:
    return any_of(*(choice.when for choice in choices))


@lru_cache(maxsize=1024)
def _choices(caps: Caps, kernel: QuantizedMatmul, problem: Problem) -> list[Choice[Any]]:
    def by_rows(strip: Strip, m: Size) -> Candidate[Any]:
        groups, steps = m * ceil_div(problem.n, strip.rows), ceil_div(problem.k, BLOCK * strip.TX)
        applies, cost = m <= _MOST_VECTOR_ROWS, f"{_VECTOR}-{strip.TX}"
        return Candidate(strip, _VECTOR, groups, steps, kernel.bits // 4, None, applies, cost)

    # The strip is chosen for decoding, so that a few more rows need no other shader.
    strips = choose(caps, [by_rows(strip, 1) for strip in STRIPS])
    candidates = [by_rows(choice.variant, problem.m) for choice in strips]
    int8 = kernel.int8_activations and kernel.bits == 4 and caps.int8_dots
    matrices = usable_matrix_tiles(caps, QUANTIZED_MATRIX_TILES) if kernel.half_operands else []
    tiles = [t for t in TILES if t.workgroup_bytes <= caps.workgroup_bytes and t.int8 == int8]
    tiles = [tile for tile in tiles if not matrices or tile.name in caps.forced_routes]
    candidates += problem.candidates(caps, tiles, may_split=False)
    candidates += problem.candidates(caps, matrices, may_split=not kernel.gate)
    return choose(caps, candidates)


def _by_rows(
    caps: Caps,
    base: Launch,
    problem: Problem,
    choice: Choice[Strip],
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
) -> Launch:
    strip, (_, m, rows, k) = choice.variant, problem
    passes = ceil_div(k, BLOCK * strip.TX)
    staged = {**base.reads, "scales": Access(scales, 1)}
    staged = {name: replace(access, staged=True) for name, access in staged.items()}
    launch = replace(
        base,
        template="matmul/quantized_matvec",
        route=_VECTOR,
        reads={**staged, "codes": Access(codes, 1)},
        writes={"y": Access(out, 2)},
        groups=m * ceil_div(rows, strip.rows),
        threads=strip.threads,
        options={**base.options, **asdict(strip), "repeats": passes > 1},
        when=choice.when,
        loops=passes,
        flops=2 * m * rows * k,
        work=choice.work,
    )
    along_k = Fold(strip.threads, strip.TX, 1, caps.subgroup, most_read=8)
    everyone = Fold(strip.threads, strip.threads, 1, caps.subgroup)
    return with_folds(caps, launch, along_k=along_k, everyone=everyone)


def _prepared_rows(
    caps: Caps, base: Launch, problem: Problem, int8: bool, when: Condition
) -> Launch:
    """Normalizes x, and lays it out for the tiles."""
    blocks = problem.k // BLOCK
    assert isinstance(blocks, int)
    rows = Scratch(((10 if int8 else 32) * blocks, round_up(problem.m, 4)), DType.INT32)
    threads = min(256, max(32, 4 << (blocks - 1).bit_length()))
    launch = replace(
        base,
        template="matmul/quantized_rows",
        route="quantized/rows",
        writes={"rows": Access(rows)},
        groups=ceil_div(problem.m, 4),
        threads=threads,
        options={**base.options, "int8": int8, "threads": threads},
        when=when,
        loops=8 * blocks // threads + 2,
    )
    return with_folds(caps, launch, along_k=Fold(threads, threads // 4, 4, caps.subgroup, 8))
