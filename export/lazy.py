"""Weights that stay in their file, and are read as float32 a few rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from delegate.export.memory import count_short_lived
from delegate.export.names import aten
from delegate.export.quantization.blocks import Blocks
from delegate.schema.errors import UnsupportedError

READ_ONLY = "a weight that is read from its file cannot be written"
_CHUNK = 2**20  # elements that are read at a time


@dataclass(eq=False)
class Source:
    """Where a weight's values come from. The aliases of a weight share one."""

    shape: Sequence[int]
    read: Callable[[Any], Tensor]  # takes a slice of dim 0, or indices into it
    by_rows: bool = True  # False where some rows cost as much to read as all
    blocks: Blocks | None = None  # the same values, quantized
    halves: tuple[Source, ...] = ()  # the two that it joins along dim 1
    transposed: Source | None = None  # in the last two dims, once that has been asked for
    view: Tensor | None = None  # all the values, if it is a view that was read at once


class LazyWeight(Tensor):
    """A read-only float32 tensor with no memory of its own. Any op works on it, by reading it.

    Slices, transpositions and concatenations, of which transformers' loader makes its parameters,
    are lazy too. Other views are read at once, and stay read-only, as a write to one would be lost.
    The functions in `BY_ROWS` never hold all of a weight.
    """

    source: Source

    @staticmethod
    def __new__(cls, source: Source) -> LazyWeight:
        # With its true strides, `contiguous` and `reshape` copy a view where they copy any other.
        strides = None if source.view is None else source.view.stride()
        weight = Tensor._make_wrapper_subclass(
            cls, source.shape, strides, dtype=torch.float32, device=torch.device("cpu")
        )
        weight.source = source
        return weight

    @staticmethod
    def of(stored: Tensor) -> LazyWeight:
        """For a tensor of any float type, on any device or mapped from a file."""
        if isinstance(stored, LazyWeight):
            return LazyWeight(stored.source)
        stored = stored.detach()

        def read(rows: Any) -> Tensor:
            return (stored[rows] if stored.dim() else stored).to("cpu", torch.float32)

        return LazyWeight(Source(stored.shape, read))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)})"

    def tolist(self) -> Any:
        return _whole(self).tolist()

    def __deepcopy__(self, memo: Any) -> LazyWeight:
        twin = LazyWeight(self.source)
        vars(twin).update(vars(self))  # a parameter is marked by an attribute
        return twin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if getattr(args[1], "source", None) is not getattr(args[0], "source", None):
                raise UnsupportedError(READ_ONLY)
            return None
        with torch._C.DisableTorchFunctionSubclass():
            result = BY_ROWS[func](*args, **kwargs or {}) if func in BY_ROWS else NotImplemented
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(x, LazyWeight) for x in written_by(func, args, kwargs)):
            raise UnsupportedError(READ_ONLY)
        is_view = func.is_view and isinstance(args[0], LazyWeight)
        if func not in _ALIASES:  # what is made from a view is an ordinary tensor
            args = pytree.tree_map_only(LazyWeight, _unwrapped, args)
        if func in _DEFERRED and pytree.tree_any(lambda x: isinstance(x, LazyWeight), args):
            result = _DEFERRED[func](*args, **kwargs)
            if result is not NotImplemented:
                return pytree.tree_map_only(Source, LazyWeight, result)
        args, kwargs = pytree.tree_map_only(LazyWeight, _whole, (args, kwargs))
        result = func(*args, **kwargs)
        return pytree.tree_map_only(Tensor, _read_only, result) if is_view else result


def address(tensor: Tensor) -> int:
    """Equal for a weight's aliases, as `data_ptr` is for tensors that have memory."""
    return id(tensor.source) if isinstance(tensor, LazyWeight) else tensor.data_ptr()


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that a call of the op changes."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    written = [given.get(argument.name) for argument in declared if argument.is_write]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, Tensor)]


def row_chunks(tensor: Tensor, elements: int = _CHUNK) -> Iterator[Tensor]:
    """Consecutive parts along dim 0, in memory, each of about that size."""
    step = max(1, elements * len(tensor) // max(tensor.numel(), 1))
    if not isinstance(tensor, LazyWeight) or not tensor.source.by_rows:
        yield from (_whole(tensor) if isinstance(tensor, LazyWeight) else tensor).split(step)
        return
    for start in range(0, len(tensor), step):
        yield _read(tensor, slice(start, start + step))


def matrix_of(stack: Tensor, index: int) -> Tensor:
    """`stack[index]` in memory, to be read and not written."""
    if not isinstance(stack, LazyWeight):
        return stack[index]
    return _read(stack, slice(index, index + 1))[0]


def _read(weight: LazyWeight, rows: slice) -> Tensor:
    values = weight.source.read(rows)
    count_short_lived(values.nbytes)
    return values


def _whole(weight: LazyWeight) -> Tensor:
    return _read(weight, slice(None)).contiguous()


def _read_only(view: Tensor) -> Tensor:
    if view.dtype != torch.float32:
        return view
    return LazyWeight(replace(LazyWeight.of(view).source, view=view))


def _unwrapped(weight: LazyWeight) -> Tensor:
    return weight if weight.source.view is None else weight.source.view


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2:
        return NotImplemented
    y = input.new_empty((*input.shape[:-1], len(weight)))
    start = 0
    for rows in row_chunks(weight):
        y[..., start : start + len(rows)] = input @ rows.t()
        start += len(rows)
    return y if bias is None else y + bias


def _grouped_mm(x: Tensor, stack: Tensor, offs: Tensor | None = None, **options: Any) -> Any:
    """How transformers runs a mixture. Only the experts that have tokens are read."""
    has_options = any(option is not None for option in options.values())
    if offs is None or has_options or (x.dim(), stack.dim()) != (2, 3):
        return NotImplemented
    y = x.new_zeros((len(x), stack.shape[2]))
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < end:
            y[start:end] = x[start:end] @ matrix_of(stack, expert)
    return y


def _embedding(weight: Any, indices: Tensor, *unused: Any) -> Tensor:
    return weight.source.read(indices.flatten()).unflatten(0, indices.shape)


def _functional_embedding(
    input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, **unused: Any
) -> Any:
    return _embedding(weight, input) if max_norm is None else NotImplemented


def _extremes(weight: Tensor, **options: Any) -> Any:
    if options:
        return NotImplemented
    return torch.aminmax(torch.tensor([torch.aminmax(rows) for rows in row_chunks(weight)]))


BY_ROWS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.linear: _linear,
    aten.linear.default: _linear,
    torch.nn.functional.embedding: _functional_embedding,
    aten.embedding.default: _embedding,
    torch._grouped_mm: _grouped_mm,
    torch.aminmax: _extremes,
}


def _copied(weight: Any, dtype: Any = None, device: Any = None, **unused: Any) -> Any:
    is_same = dtype in (None, torch.float32) and (device is None or device.type == "cpu")
    return weight.source if is_same else NotImplemented


def _transposed(weight: Any, *dims: int) -> Any:
    source, rank = weight.source, weight.dim()
    if rank < 2 or {dim % rank for dim in dims or (0, 1)} != {rank - 2, rank - 1}:
        return NotImplemented

    def read(rows: Any) -> Tensor:
        return source.read(rows).mT if rank > 2 else source.read(slice(None)).mT[rows]

    if source.transposed is None:
        shape = (*weight.shape[:-2], weight.shape[-1], weight.shape[-2])
        source.transposed = Source(shape, read, source.by_rows and rank > 2, transposed=source)
    return source.transposed


def _sliced(weight: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Source:
    source, dim, part = weight.source, dim % weight.dim(), slice(start, end, step)
    kept = range(weight.shape[dim])[part]
    if len(kept) == weight.shape[dim]:
        return source
    half = weight.shape[dim] // 2
    if dim == 1 and source.halves and kept in (range(half), range(half, 2 * half)):
        return source.halves[kept.start > 0]

    def read(rows: Any) -> Tensor:
        if dim:
            return source.read(rows)[(*[slice(None)] * dim, part)]
        return source.read(torch.arange(kept.start, kept.stop, step)[rows])

    return Source((*weight.shape[:dim], len(kept), *weight.shape[dim + 1 :]), read, source.by_rows)


def _split(weight: Any, sizes: Any, dim: int = 0) -> list[Source]:
    length = weight.shape[dim]
    is_even = isinstance(sizes, int)
    edges = [*range(0, length, sizes), length] if is_even else [0, *itertools.accumulate(sizes)]
    return [_sliced(weight, dim, start, end) for start, end in itertools.pairwise(edges)]


def _selected(weight: Any, dim: int, index: int) -> Any:
    if dim:
        return NotImplemented
    index = range(len(weight))[index]
    return _read_only(matrix_of(weight, index))


def _stacked(weights: Sequence[Tensor], dim: int = 0) -> Any:
    if dim or len({weight.shape for weight in weights}) > 1:
        return NotImplemented

    def read(rows: Any) -> Tensor:
        return torch.stack([weights[i].clone() for i in torch.arange(len(weights))[rows]])

    return Source((len(weights), *weights[0].shape), read)


def _joined(weights: Sequence[Tensor], dim: int = 0) -> Source:
    sources = tuple(LazyWeight.of(weight).source for weight in weights)
    shape = torch.cat([torch.empty(s.shape, device="meta") for s in sources], dim).shape
    dim %= len(shape)

    def read(rows: Any) -> Tensor:
        joined = torch.cat([source.read(rows if dim else slice(None)) for source in sources], dim)
        return joined if dim else joined[rows]

    are_halves = dim == 1 and len(sources) == 2 and weights[0].shape == weights[1].shape
    by_rows = dim > 0 and all(source.by_rows for source in sources)
    return Source(shape, read, by_rows, halves=sources * are_halves)


_ALIASES = (aten.alias.default, aten.detach.default)
_DEFERRED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_ALIASES, _copied),
    aten._to_copy.default: _copied,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.slice.Tensor: _sliced,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.select.int: _selected,
    aten.stack.default: _stacked,
    aten.cat.default: _joined,
}
