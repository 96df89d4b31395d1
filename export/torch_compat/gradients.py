"""Models that take gradients in `forward`, as force fields do.

`torch.export` traces above autograd, so it misses the tensors that autograd saves. Such a model is
traced below autograd instead, where the backward pass is ordinary ops. That decomposes layers such
as attention, so it is only for the models that need it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.export import ExportedProgram
from torch.export._trace import _export
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from delegate.export.names import aten
from delegate.export.torch_compat.differentiable import differentiable_forms

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_TRANSFORMS = (TransformType.Grad, TransformType.Jvp)  # those of `torch.func`
_LEAVES = "delegate_requires_grad"  # in a program's metadata: a flag for each flat input


class GradientWatch(TorchFunctionMode):
    """Leaves its `with` block, and sets `found`, at the first sign of a gradient."""

    found = False

    def __exit__(self, *exception: Any) -> bool:
        super().__exit__(*exception)
        return self.found and isinstance(exception[1], Exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # as it is inside torch.cond
            transforms = (level.key() for level in get_interpreter_stack() or ())
            if func in _AUTOGRAD or any(key in _TRANSFORMS for key in transforms):
                self.found = True
                raise RuntimeError("the model takes a gradient")
        return func(*args, **(kwargs or {}))


def requires_grad_flags(values: Any) -> list[bool]:
    return [isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves(values)]


def export_with_gradients(
    requires_grad: Sequence[bool], model: torch.nn.Module, *args: Any, **options: Any
) -> ExportedProgram:
    """As `torch.export.export`. `requires_grad` has a flag for each flat input."""
    with _gradients_enabled(model, requires_grad), differentiable_forms():
        program = _export(model, *args, pre_dispatch=False, **options)
    program.graph_module.meta[_LEAVES] = requires_grad
    factorize_explicitly(program.graph)
    program.graph_module.recompile()
    return program


def factorize_explicitly(graph: fx.Graph) -> None:
    """A determinant's gradient reads its LU factors, which are those of the transpose if the matrix
    is contiguous. Our tensors have no strides, so this puts that choice into the graph."""

    def call(op: Any, *args: Any) -> fx.Node:
        node = graph.call_function(op, args)
        with matrix.meta["val"].fake_mode:
            node.meta = determinant.meta | {"val": op(*fx.map_arg(args, lambda x: x.meta["val"]))}
        return node

    for op, first in ((aten._linalg_det.default, 1), (aten._linalg_slogdet.default, 2)):
        for determinant in graph.find_nodes(op="call_function", target=op):
            matrix = determinant.all_input_nodes[0]
            readers = [user for user in determinant.users if user.args[1] >= first and user.users]
            if readers:
                with graph.inserting_before(determinant):
                    if matrix.meta["val"].is_contiguous():
                        matrix = call(aten.transpose.int, matrix, -1, -2)
                    factors = call(aten.linalg_lu_factor_ex.default, matrix)
                for reader in readers:
                    reader.args = factors, reader.args[1] - first


def as_traced(
    model: torch.nn.Module, program: ExportedProgram
) -> contextlib.AbstractContextManager[None]:
    """A context in which the model has the gradients that it had when `program` was traced."""
    flags = program.graph_module.meta.get(_LEAVES)
    return contextlib.nullcontext() if flags is None else _gradients_enabled(model, flags)


@contextlib.contextmanager
def _gradients_enabled(model: torch.nn.Module, requires_grad: Sequence[bool]) -> Iterator[None]:
    """Gradients exist only inside `forward`: none reaches its inputs, results or parameters."""
    forward, own = model.forward, vars(model).get("forward")
    is_running = False

    @functools.wraps(forward)
    def differentiable(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:  # the model calls itself
            return forward(*args, **kwargs)
        leaves, spec = pytree.tree_flatten((args, kwargs))
        flags = iter(requires_grad)
        leaves = [_leaf(x, next(flags, False)) for x in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        weights = {name: _leaf(x, x.requires_grad) for name, x in model.named_parameters()}
        is_running = True
        try:
            with (
                _reparametrize_module(model, weights, tie_weights=True),
                torch.enable_grad(),
                sdpa_kernel(SDPBackend.MATH),  # the fused kernel's backward has no decomposition
            ):
                return pytree.tree_map_only(Tensor, Tensor.detach, forward(*args, **kwargs))
        finally:
            is_running = False

    vars(model)["forward"] = differentiable
    try:
        yield
    finally:
        del vars(model)["forward"]
        vars(model).update({} if own is None else {"forward": own})


def _leaf(x: Any, requires_grad: bool) -> Any:
    return x.detach().requires_grad_(requires_grad) if isinstance(x, Tensor) else x
