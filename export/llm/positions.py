"""Checks on the traced graph that only our cache ops relate one token to another.

A call sees only its own tokens. So anything else that works along them, or that counts them from
the call's first, would give results that depend on how a prompt is cut. No weight is looked at.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int
from torch.utils import _pytree as pytree

from delegate.export.names import aten
from delegate.export.probing import arguments_by_name
from delegate.schema.errors import UnsupportedError

_NUMBERS = (torch.SymInt, torch.SymFloat)
_FILLS = re.compile(r"(new_)?(ones|zeros|full|empty)(_like)?|expand(_as)?|repeat|broadcast_to")
# These name a dim without working along it.
_RESHAPES = re.compile(r"(un)?squeeze|(un)?flatten|transpose|swapdims|permute|stack|repeat_inter.*")
# These may work along the tokens without naming a dim, and keep their number.
_WINDOWS = re.compile(r".*(conv\d|convolution|pool|attention|(group|instance)_norm).*|tri[lu]_?")
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_MIXES = "mixes tokens outside the attention and the recurrent layers that we replace"
_COUNTS = "counts tokens from the start of each call, and not of the prompt"


def check_positions(graph: fx.Graph) -> None:
    """The graph's last inputs are the tokens [1, S] and their start position."""
    size = graph.find_nodes(op="placeholder")[-2].meta["val"].shape[1]
    if is_concrete_int(size):
        raise UnsupportedError("its code loops over the tokens, or fixes their number")
    assert graph.owning_module is not None
    for module in graph.owning_module.modules():
        if isinstance(module, fx.GraphModule):  # also the bodies of `no_grad` blocks and the like
            _TokenAxis(size.node.expr).check(module.graph)


class _TokenAxis:
    def __init__(self, length: Any) -> None:
        self._length = length
        self._of_last: set[fx.Node] = set()  # what is computed from the last token's row

    def check(self, graph: fx.Graph) -> None:
        for node in _effective(graph):
            if self._of_last.intersection(node.all_input_nodes):
                self._of_last.add(node)
            if _is_models_own(node) and (fault := self._fault(node)):
                raise UnsupportedError(f"{_place(node)} {fault}, in {node.target}")

    def _fault(self, node: Any) -> str | None:
        name, operands = node.target.overloadpacket.__name__, _tensors(node.all_input_nodes)
        results = _tensors([node])
        # A dim that depends on the start position runs over all tokens so far, as a cache does.
        if not results or any(_has_start(size) for x in operands + results for size in x.shape):
            return None
        takes_values = torch.Tag.pointwise in node.target.tags or name == "scalar_tensor"
        if takes_values and any(map(self._varies, _numbers(node))):
            return _COUNTS
        if not any(map(self._dims, operands)):
            is_placed = _FILLS.fullmatch(name) or _is_placed(node)
            return _COUNTS if any(map(self._dims, results)) and not is_placed else None
        if node in self._of_last:
            return _MIXES
        if self._picks_last(node):
            self._of_last.add(node)
            return None
        if name.startswith("new_"):  # it takes only the operand's dtype
            return None
        keeps_rows = all(self._has_one_row_each(x) for x in results if 0 not in x.shape)
        return None if keeps_rows and not self._works_along(node, name) else _MIXES

    def _works_along(self, node: Any, name: str) -> bool:
        """For an op whose results have a row for each token."""
        given, first = arguments_by_name(node), _tensors(node.all_input_nodes)[0]
        dims = self._dims(first)
        if node.target in _INDEXING:
            indices = [given["indices"][dim] for dim in dims if dim < len(given["indices"])]
            return not all(index is None or _is_count(index) for index in indices)
        if name in ("pad", "constant_pad_nd"):
            margins = given["pad"]
            return any(any(margins[2 * (first.dim() - 1 - dim) :][:2]) for dim in dims)
        if name == "layer_norm" or name == "rms_norm":
            return any(dim >= first.dim() - len(given["normalized_shape"]) for dim in dims)
        if name == "conv1d" and given["weight"].meta["val"].shape[-1] == 1:
            return False
        # A slice or a join that keeps the number of tokens changes nothing.
        is_whole = name in ("slice", "narrow", "tensor_split") or (
            name == "cat" and len(given["tensors"]) == 1
        )
        if is_whole or _RESHAPES.fullmatch(name) or _FILLS.fullmatch(name):
            return False
        named = pytree.tree_leaves(given.get("dim", given.get("dims")))
        is_along = any(dim % first.dim() in dims for dim in named if dim is not None and dims)
        return is_along or bool(_WINDOWS.fullmatch(name))

    def _picks_last(self, node: Any) -> bool:
        if node.target not in (aten.slice.Tensor, aten.select.int):
            return False
        given = arguments_by_name(node)
        x = given["self"].meta["val"]
        return given.get("start", given.get("index")) == -1 and self._varies(x.shape[given["dim"]])

    def _has_one_row_each(self, x: Tensor) -> bool:
        """Whether exactly one dim is a multiple of the number of tokens."""
        sizes: list[Any] = [x.shape[dim] for dim in self._dims(x)]
        return len(sizes) == 1 and bool((sizes[0].node.expr / self._length).is_Integer)

    def _dims(self, x: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(x.shape) if self._varies(size)]

    def _varies(self, number: Any) -> bool:
        return isinstance(number, _NUMBERS) and number.node.expr.has(self._length)


def _effective(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that can affect the result, in order."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        writes = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
        if node in found or writes or node.op == "output":
            found.update([node], node.all_input_nodes)
    return [node for node in graph.nodes if node in found]


def _is_models_own(node: fx.Node) -> bool:
    """Experts sort the tokens and put them back, which is more than this check can follow."""
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_aten and not any(kind.endswith("Experts") for _, kind in _modules(node))


def _is_placed(node: fx.Node) -> bool:
    """Whether the start position is in the call, or is added to its result before any other use."""
    if any(map(_has_start, _numbers(node))):
        return True
    users = [user for user in node.users if user.target is not aten._assert_tensor_metadata.default]
    return _is_count(node) and all(user.target in _INDEXING or _is_placed(user) for user in users)


def _is_count(node: Any) -> bool:
    """Whether the node is `arange(S)`, or a view of that."""
    op = node.target
    if isinstance(op, OpOverload) and op.is_view:
        return _is_count(node.args[0])
    return op is aten.arange.default or (op is aten.arange.start and node.args[0] == 0)


def _has_start(number: Any) -> bool:
    """The start position is the only number that is read from a tensor."""
    return bool(free_unbacked_symbols(number))


def _numbers(node: fx.Node) -> Iterator[Any]:
    values = (source.meta.get("val") for source in node.all_input_nodes)
    return (value for value in values if isinstance(value, _NUMBERS))


def _tensors(nodes: list[fx.Node]) -> list[Tensor]:
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [value for value in values if isinstance(value, Tensor)]


def _modules(node: fx.Node) -> list[tuple[str, str]]:
    """The path and the class of each module that the node is in, outermost first."""
    return [(path, str(kind)) for path, kind in node.meta.get("nn_module_stack", {}).values()]


def _place(node: fx.Node) -> str:
    path, kind = [("", ""), *_modules(node)][-1]
    path = path.partition(".")[2]  # the first name is that of the model within our decoder
    return f"{path} ({kind.rpartition('.')[2]})" if path else "its code"
