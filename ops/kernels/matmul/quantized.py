"""The kernel for y[M, N] = x[M, K] @ weights.T, whose weights stay as files hold them. Each route
has one template, in which a `Decoder` stands for the weights' format."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, TypeAlias

from delegate.ops.ir.caps import Caps
from delegate.ops.ir.kernel import Access, Kernel, Launch, Scratch
from delegate.ops.ir.sizes import Condition, Size, any_of, ceil_div, round_up
from delegate.ops.ir.tensor import Tensor
from delegate.ops.kernels.folds import Fold, with_folds
from delegate.ops.kernels.matmul.decoders import Decoder
from delegate.ops.kernels.matmul.experts import Experts
from delegate.ops.kernels.matmul.matrix_tiles import (
    QUANTIZED_MATRIX_TILES,
    MatrixTile,
    usable_matrix_tiles,
)
from delegate.ops.kernels.matmul.quantized_tiles import BLOCK, STRIPS, TILES, VECTOR, Strip, Tile
from delegate.ops.kernels.matmul.split_k import Problem, sum_of_layers, tiled_launches
from delegate.ops.kernels.normalize import Normalize
from delegate.ops.kernels.subgroup_matrix import operand
from delegate.ops.kernels.tuning.costs import Candidate, Choice, choose
from delegate.schema.dtypes import DType

# Pointwise steps, each with the positions of its arguments: 0 is the gate, and i is step i.
Gate: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_MOST_VECTOR_ROWS = 12  # each further row decodes the weights again


@dataclass(frozen=True)
class QuantizedMatmul(Kernel):
    """Its arguments are x, the tensors of each of the `decoders`, whose rows follow one another,
    and with an `epsilon` the gain [K] of an RMS norm of x. The result has a leading dim of 1.

    With a `gate`, every four rows of the weights are followed by four that they multiply.
    With `experts`, the weights are followed by each pair's expert, and if they are summed, by x
    once more, as one row for each token.
    """

    decoders: tuple[Decoder, ...]
    rounds: bool = False  # whether its operands may be rounded: to float16, or x to int8 or int16
    epsilon: float | None = None
    gate: Gate = ()
    experts: Experts | None = None
    streams: ClassVar[bool] = False
    half_storage: ClassVar[bool] = True

    @property
    def has_blocks(self) -> bool:
        return self.decoders[0].kind is not None

    @property
    def operands(self) -> int:
        """How many arguments there are before any gain."""
        weights = len(self.decoders) if self.has_blocks else 2
        return 1 + weights + (1 + self.experts.summed if self.experts else 0)

    def launches(self, caps: Caps, out: Tensor, *args: Tensor) -> Iterator[Launch]:
        call = _Call(caps, self, out, args)
        choices = _choices(caps, self, call.by_rows, call.by_tiles, call.height)
        yield from map(call.vector, _of_kind(Strip, choices))
        yield from call.tiled(_of_kind(Tile, choices), _of_kind(MatrixTile, choices))


class _Matrix(NamedTuple):
    decoder: Decoder
    tensors: Sequence[Tensor]
    rows: Size
    start: Size  # its first column in the result


class _Call:
    """The launches for one set of arguments."""

    def __init__(
        self, caps: Caps, kernel: QuantizedMatmul, out: Tensor, args: Sequence[Tensor]
    ) -> None:
        self.caps, self.kernel, self.out, self.x = caps, kernel, out, args[0]
        self.gain = args[kernel.operands :]
        self.matrices = [_Matrix(kernel.decoders[0], args[1:3], args[1].shape[0], 0)]
        if kernel.has_blocks:
            starts = accumulate((decoder.rows for decoder in kernel.decoders), initial=0)
            parts = zip(kernel.decoders, args[1:], starts)
            self.matrices = [_Matrix(d, [words], d.rows, start) for d, words, start in parts]
        (m, k), last = self.x.shape, self.matrices[-1]
        self.by_rows = self.by_tiles = Problem(1, m, last.start + last.rows, k)
        self.vector_x, self.height = self.x, 0
        if experts := kernel.experts:
            self.ids, self.height = args[2], experts.height(m)
            self.by_tiles = self.by_tiles._replace(m=experts.tiles(m) * self.height)
            if experts.summed:
                self.vector_x = args[3]
                self.by_rows = Problem(1, args[3].shape[0], last.rows, args[3].shape[1])

    def vector(self, choice: Choice[Strip]) -> Launch:
        strip, (_, m, rows, k) = choice.variant, self.by_rows
        passes, base = ceil_div(k, BLOCK * strip.TX), self._base(self.by_rows)
        reads = self._inputs(self.vector_x, staged=True)
        for number, matrix in enumerate(self.matrices):
            if matrix.decoder.kind:
                reads[f"words{number or ''}"] = Access(matrix.tensors[0], 1)
            else:
                codes, scales = matrix.tensors
                reads |= {"scales": Access(scales, 1, staged=True), "codes": Access(codes, 1)}
        strips = (0, *accumulate(ceil_div(matrix.rows, strip.rows) for matrix in self.matrices))
        options = {"decoders": self.kernel.decoders, "strips": strips, "chunk": strip.chunk}
        options |= {"repeats": passes > 1, "restages": k > BLOCK * strip.chunk}
        launch = replace(
            base,
            template="matmul/quantized_matvec",
            route=VECTOR,
            reads=reads | ({"ids": Access(self.ids)} if self.kernel.experts else {}),
            writes={"y": Access(self.out, 2)},
            groups=m * strips[-1],
            threads=strip.threads,
            options={**base.options, **asdict(strip), **options, "raw_loads": 0},  # see after_norm
            sizes={**base.sizes, "strip_count": strips[-1]},
            when=choice.when,
            loops=passes,
            flops=2 * m * rows * k,
            work=choice.work,
        )
        along_k = Fold(strip.threads, strip.TX, 1, self.caps.subgroup, most_read=8)
        everyone = Fold(strip.threads, strip.threads, 1, self.caps.subgroup)
        return with_folds(self.caps, launch, along_k=along_k, everyone=everyone)

    def tiled(
        self, tiles: Sequence[Choice[Tile]], matrices: Sequence[Choice[MatrixTile]]
    ) -> Iterator[Launch]:
        experts, when = self.kernel.experts, _any([*tiles, *matrices])
        target: Tensor | Scratch = self.out
        slots: dict[str, Access] = {}
        if experts:
            yield (grouping := experts.grouping(self.ids, when))
            slots = dict(grouping.writes)
            if experts.summed:
                shape = experts.chosen, self.by_rows.m, round_up(self.by_rows.n, 4)
                target = Scratch(shape, DType.FLOAT32)
        if tiles:
            yield from self._on_tiles(tiles, slots, target)
        if matrices:
            yield from self._on_matrices(matrices, slots, target)
        if isinstance(target, Scratch):
            yield sum_of_layers(target, self.out, target.shape[0], when)

    def _on_tiles(
        self, choices: Sequence[Choice[Tile]], slots: dict[str, Access], target: Tensor | Scratch
    ) -> Iterator[Launch]:
        k = self.by_tiles.k
        prepared: dict[int, Launch] = {}  # the order of x's columns depends on the codes' width
        for matrix in self.matrices:
            decoder = matrix.decoder
            if decoder.bits not in prepared:
                int8 = choices[0].variant.int8
                prepared[decoder.bits] = self._prepared_rows(decoder, int8, slots, _any(choices))
                yield prepared[decoder.bits]
            reads = {"rows": Access(prepared[decoder.bits].writes["rows"].tensor, 1), **slots}
            if decoder.kind:
                reads |= {"word": Access(matrix.tensors[0]), "words": Access(matrix.tensors[0], 1)}
            else:
                codes, scales = matrix.tensors
                reads |= {"codes": Access(codes), "scales": Access(scales, 1, staged=True)}

            def complete(tile: Tile, tiled: Launch) -> Launch:
                options = {**tiled.options, **asdict(tile)}
                template, loops = "matmul/quantized_tiled", 6 * k // BLOCK
                return replace(tiled, template=template, options=options, loops=loops)

            yield from self._for_matrix(matrix, choices, reads, target, complete)

    def _on_matrices(
        self,
        choices: Sequence[Choice[MatrixTile]],
        slots: dict[str, Access],
        target: Tensor | Scratch,
    ) -> Iterator[Launch]:
        unit, epsilon = self.caps.matrix, self.kernel.epsilon
        assert unit is not None
        a: Tensor | Scratch = self.x
        if epsilon is not None:
            a = Scratch(self.x.shape, DType.FLOAT32, half_storage=unit.operand == "f16")
            yield from Normalize("rms", epsilon).of(self.caps, self.x, a, _any(choices), *self.gain)
        for matrix in self.matrices:
            reads, last = {"a": operand(unit, a), **slots}, matrix.tensors[-1]
            if matrix.decoder.kind:
                reads["words"] = Access(last, 1)
            else:
                reads |= {
                    "codes": Access(matrix.tensors[0], 1),
                    "scales": Access(last, staged=True),
                }

            def complete(tile: MatrixTile, tiled: Launch, last: Tensor = last) -> Launch:
                options = {**tiled.options, "half_scales": last.dtype is DType.FLOAT16}
                rounds = unit.operand == "f16"
                return tile.launch(unit, replace(tiled, options=options, rounds_to_half=rounds))

            yield from self._for_matrix(matrix, choices, reads, target, complete)

    def _for_matrix(
        self,
        matrix: _Matrix,
        choices: Sequence[Choice[Any]],
        reads: dict[str, Access],
        target: Any,
        complete: Any,
    ) -> Iterator[Launch]:
        """Tiles take the decoders one after another, each for its own columns of the result."""
        problem = self.by_tiles._replace(n=matrix.rows)
        base = self._base(problem)

        def joined(tile: Any, tiled: Launch, chunk: Size) -> Launch:
            options = {**base.options, "decoder": matrix.decoder, "start": matrix.start}
            options["ragged"] = problem.k % tile.BK != 0
            sizes = {**base.sizes, **tiled.sizes}
            return complete(tile, replace(tiled, reads=reads, options=options, sizes=sizes))

        return tiled_launches(self.caps, problem, choices, target, joined)

    def _prepared_rows(
        self, decoder: Decoder, int8: bool, slots: dict[str, Access], when: Condition
    ) -> Launch:
        """Normalizes x, and lays it out for the tiles."""
        base, (_, m, _, k) = self._base(self.by_tiles), self.by_tiles
        blocks = k // BLOCK
        assert isinstance(blocks, int)
        rows = Scratch(((10 if int8 else 32) * blocks, round_up(m, 4)), DType.INT32)
        threads = min(256, max(32, 4 << (blocks - 1).bit_length()))
        launch = replace(
            base,
            template="matmul/quantized_rows",
            route="quantized/rows",
            reads=self._inputs(self.x, staged=False) | slots,
            writes={"rows": Access(rows)},
            groups=ceil_div(m, 4),
            threads=threads,
            options={**base.options, "decoder": decoder, "int8": int8, "threads": threads},
            when=when,
            loops=8 * blocks // threads + 2,
        )
        along_k = Fold(threads, threads // 4, 4, self.caps.subgroup, 8)
        return with_folds(self.caps, launch, along_k=along_k)

    def _inputs(self, x: Tensor, staged: bool) -> dict[str, Access]:
        gains = {"gain": Access(self.gain[0], 0, staged=staged)} if self.gain else {}
        return {"x": Access(x, 1, staged=staged), **gains}

    def _base(self, problem: Problem) -> Launch:
        """What every template reads of the kernel and the sizes."""
        kernel = self.kernel
        options = {"gate": kernel.gate, "norm": bool(self.gain), "rolled": self.caps.fxc}
        sizes = {"M": problem.m, "N": problem.n, "blocks": problem.k // BLOCK}
        return Launch(
            "",
            "",
            {},
            {},
            groups=0,
            options={**options, "experts": kernel.experts, "height": self.height},
            # A size of 0 is passed at run time, so the compiler does not know it.
            sizes={**sizes, "group_blocks": kernel.decoders[0].group_blocks, "zero": 0},
            floats={} if kernel.epsilon is None else {"epsilon": kernel.epsilon},
        )


def _of_kind(kind: type, choices: Sequence[Choice[Any]]) -> list[Choice[Any]]:
    return [choice for choice in choices if isinstance(choice.variant, kind)]


def _any(choices: Sequence[Choice[Any]]) -> Condition:
    return any_of(*(choice.when for choice in choices))


@lru_cache(maxsize=1024)
def _choices(
    caps: Caps, kernel: QuantizedMatmul, by_rows: Problem, by_tiles: Problem, height: int
) -> list[Choice[Any]]:
    """`height` is that of the experts' tiles, or 0 where any will do."""
    decoders, experts = kernel.decoders, kernel.experts

    def in_strips(strip: Strip, m: Size) -> Candidate[Any]:
        groups, steps = m * ceil_div(by_rows.n, strip.rows), ceil_div(by_rows.k, BLOCK * strip.TX)
        applies, length = bool(experts) or m <= _MOST_VECTOR_ROWS, decoders[0].bits // 4
        return Candidate(strip, VECTOR, groups, steps, length, None, applies, strip.name)

    dots = kernel.rounds and caps.int8_dots
    usable = [strip for strip in STRIPS if not strip.int16 or (dots and caps.subgroup > 1)]
    # The strip is chosen for decoding, so that a few more rows need no other shader.
    one_token = experts.chosen if experts and not experts.summed else 1
    strips = choose(caps, [in_strips(strip, one_token) for strip in usable])
    candidates = [in_strips(choice.variant, by_rows.m) for choice in strips]
    int8 = dots and all(d.suits_int8 for d in decoders)
    has_offsets = any(decoder.has_offsets for decoder in decoders)
    matrices = usable_matrix_tiles(caps, QUANTIZED_MATRIX_TILES) if kernel.rounds else []
    matrices = [tile for tile in matrices if height in (0, tile.BM)]
    tiles = [tile for tile in TILES if tile.int8 == int8 and height in (0, tile.BM)]
    tiles = [tile for tile in tiles if tile.fits(caps.workgroup_bytes, has_offsets)]
    tiles = [tile for tile in tiles if tile.TM <= 4 or not caps.fxc]
    tiles = [tile for tile in tiles if not matrices or tile.name in caps.forced_routes]
    may_split = not kernel.gate and not experts and len(decoders) == 1
    helpers = len(decoders) - 1 + (1 + experts.summed if experts else 0)
    for tile in by_tiles.candidates(caps, tiles, may_split=False):
        candidates.append(tile._replace(helpers=helpers + 1))
    for matrix in by_tiles.candidates(caps, matrices, may_split):
        candidates.append(matrix._replace(helpers=helpers + (kernel.epsilon is not None)))
    return choose(caps, candidates)
