"""A mixture's routers: one op in place of softmax, top-k and normalization."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from delegate.export.names import ANNOTATIONS, aten
from delegate.export.probing import arguments_by_name
from delegate.export.quantization.layers import as_layer
from delegate.ops.kernels.top_k import LARGEST_K, LONGEST_ROW

_OPS = torch.library.Library("delegate", "FRAGMENT")
_OPS.define("top_experts(Tensor scores, int k, str softmax) -> (Tensor, Tensor)")
_TOP_EXPERTS = torch.ops.delegate.top_experts.default
_CASTS = (aten.to.dtype, aten.type_as.default, aten._to_copy.default)


@torch.library.impl(_OPS, "top_experts", "CompositeExplicitAutograd")
def _top_experts(scores: Tensor, k: int, softmax: str) -> tuple[Tensor, Tensor]:
    values, ids = (scores.softmax(-1) if softmax == "all" else scores).topk(k)
    return values.softmax(-1) if softmax == "chosen" else values, ids


def fuse_routing(graph: fx.Graph) -> None:
    """Rewrites each top-k of a short last dim, with the softmax before it or after it."""
    for node in graph.find_nodes(op="call_function", target=aten.topk.default):
        call = arguments_by_name(node)
        scores, k = next(iter(call.values())), call["k"]
        like = scores.meta["val"]
        if not (call["largest"] and like.dtype == torch.float32 and _is_last(call["dim"], scores)):
            continue
        sizes = zip((k, like.shape[-1]), (LARGEST_K, LONGEST_ROW))
        if not all(isinstance(size, int) and 0 < size <= most for size, most in sizes):
            continue
        logits, softmax = _softmax_of(_uncast(scores)), ""
        values = [user for user in node.users if user.args[1] == 0]
        shares = _shares(values[0], logits is not None) if len(values) == 1 else None
        if shares is not None:  # of a softmax, these are the softmax of the chosen logits
            shares.replace_all_uses_with(values[0])
            graph.erase_node(shares)
        if shares is not None or logits is not None:
            softmax = "all" if shares is None else "chosen"
        node.target, node.args, node.kwargs = _TOP_EXPERTS, (logits or scores, k, softmax), {}
    graph.eliminate_dead_code()


def router_weights(graph: fx.Graph) -> Iterator[fx.Node]:
    """Those of the layers whose results are ranked. Rounding them would change the choices."""
    ranking = (_TOP_EXPERTS, aten.topk.default)
    pending = [node.all_input_nodes[0] for node in graph.nodes if node.target in ranking]
    seen = set(pending)
    for node in pending:
        if layer := as_layer(node):
            yield layer.weight
        elif node.op == "call_function" and node.target is not aten.sym_size.int:
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)


def _is_last(dim: Any, x: fx.Node) -> bool:
    return dim in (-1, x.meta["val"].dim() - 1)


def _uncast(node: Any) -> Any:
    while node.target in _CASTS and node.args[0].meta["val"].dtype == node.meta["val"].dtype:
        node = node.args[0]
    return node


def _softmax_of(node: Any) -> fx.Node | None:
    """x, if `node` is the softmax of float32 x along its last dim."""
    if node.target is not aten.softmax.int or not _is_last(node.args[1], node):
        return None
    dtypes = {x.meta["val"].dtype for x in (node, node.args[0])}
    return node.args[0] if dtypes == {torch.float32} else None


def _shares(values: fx.Node, are_softmax: bool) -> fx.Node | None:
    """The node that makes the values add up to 1, if they have no other use."""
    users = [user for user in values.users if user.target not in ANNOTATIONS]
    if not are_softmax:
        return users[0] if len(users) == 1 and _softmax_of(users[0]) else None
    total, quotient = (*users, None, None)[:2] if len(users) == 2 else (None, None)
    if total is None or quotient is None or total.target is not aten.sum.dim_IntList:
        return None
    summed = arguments_by_name(total)
    is_total = summed["keepdim"] and len(summed["dim"]) == 1 and _is_last(summed["dim"][0], values)
    divides = quotient.target in (aten.div.Tensor, aten.div_.Tensor)
    is_private = len(total.users) == 1 and summed["dtype"] is None
    return (
        quotient
        if is_total and divides and is_private and quotient.args == (values, total)
        else None
    )
