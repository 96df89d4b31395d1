"""Traces a training step: the loss, torch's own backward pass, and the optimizer's update."""

import contextlib
import functools
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export._trace import _compiling_state_context
from torch.utils import _pytree as pytree

from delegate.export.checking.inputs import traced_inputs
from delegate.export.checking.sizes import varying_sizes
from delegate.export.leaks import without_leaks
from delegate.export.memory import overlap, storage_key
from delegate.export.messages import warn
from delegate.export.prepare import Prepared
from delegate.export.snapshot import Snapshot
from delegate.export.torch_compat.assignments import Assignments
from delegate.export.torch_compat.differentiable import differentiable_forms
from delegate.export.torch_compat.forms import traceable_forms
from delegate.export.torch_compat.patches import quietly
from delegate.export.training.graphs import Interface, trace_function
from delegate.export.training.optimizers import Optimizer, Tensors
from delegate.export.weights import written_tensors
from delegate.schema.errors import DelegateError, InputError, UnsupportedError

_PREFIX = "model."  # of the model's names within `_Joint`


class _Joint(nn.Module):
    """The forward and the backward pass."""

    def __init__(self, model: nn.Module, loss: nn.Module, trained: Sequence[str]) -> None:
        super().__init__()
        self.model, self._loss = model, loss.forward
        self._hooks = {name: model.get_parameter(name)._backward_hooks or {} for name in trained}

    @torch.enable_grad()
    def forward(self, *args: Any) -> tuple[Tensors, list[Any]]:
        """The gradients in the order in which they are ready, and `loss_fn`'s flat results."""
        parameters = dict(self.model.named_parameters())
        ready: list[str] = []
        for name, hooks in self._hooks.items():
            parameters[name].requires_grad_()
            for hook in (*hooks.values(), functools.partial(_note, ready, name)):
                parameters[name].register_hook(hook)
        with _warning_of_host_draws():
            results = pytree.tree_leaves(self._loss(*args))
        leaves = [parameters[name] for name in self._hooks]
        found = torch.autograd.grad(_checked_loss(results), leaves, allow_unused=True)
        gradients = {name: x for name, x in zip(self._hooks, found) if x is not None}
        ordered = {name: gradients[name] for name in ready if name in gradients}
        return ordered, pytree.tree_map_only(Tensor, Tensor.detach, results)


@contextlib.contextmanager
def _warning_of_host_draws() -> Iterator[None]:
    """The check would miss a branch on such a number that is seldom taken."""

    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = generators()
    yield
    if generators() != before:
        warn(
            "the loss draws from Python's or numpy's random numbers, and every step will repeat "
            "that one draw; use torch.rand with torch.where, or pass the numbers in the batch"
        )


def _note(names: list[str], name: str, gradient: Tensor) -> None:
    names.append(name)


def _checked_loss(results: Sequence[Any]) -> Tensor:
    loss = next(iter(results), None)
    if not isinstance(loss, Tensor):
        raise InputError(f"loss_fn must return the loss as a tensor, not {type(loss).__name__}")
    if not isinstance(loss.numel(), int) or loss.numel() != 1:
        raise InputError(
            f"loss_fn must return one number, but its result has {loss.dim()} dims; take the mean"
        )
    if not loss.requires_grad:
        raise InputError("the loss depends on none of the optimizer's parameters")
    return loss


def trace_step(
    model: nn.Module, loss: nn.Module, batch: Any, checked: Prepared, optimizer: Optimizer
) -> ExportedProgram:
    """`checked` is `loss` as exported, which decides the inputs and how their sizes vary.

    The model is traced again, since that graph lacks its hooks and its own autograd functions.
    """
    exported = checked.functional
    owned = dict([*model.named_parameters(), *model.named_buffers()])
    if clashes := owned.keys() & optimizer.state.keys():
        raise UnsupportedError(f"the model has a tensor {min(clashes)}, as the optimizer has")
    joint = _Joint(model, loss, list(optimizer.group_of))

    def step(stored: Tensors, inputs: list[Any]) -> tuple[Tensors, list[Any]]:
        for x, example in zip(inputs, pytree.tree_leaves(batch)):
            if getattr(example, "requires_grad", False):  # the loss may take a gradient by it
                x.requires_grad_()
        args, _ = pytree.tree_unflatten(inputs, exported.call_spec.in_spec)
        tensors = {_PREFIX + name: stored[name] for name in owned}
        with Assignments(joint, True).tracing(), traceable_forms(), differentiable_forms():
            gradients, results = torch.func.functional_call(joint, tensors, tuple(args))
        # In the gradients' order, so that each layer's activations are freed as early as may be.
        updates = optimizer.step(stored, gradients)
        return {name: stored[name] for name in owned if name not in updates} | updates, results

    inputs, signature = traced_inputs(exported), exported.module_call_graph[0].signature
    mode = detect_fake_mode([node.meta.get("val") for node in exported.graph.nodes])
    assert signature is not None and mode is not None
    interface = Interface(inputs, signature, exported.range_constraints)
    varying = [(label, x) for label, x in varying_sizes(inputs) if not x.node.expr.is_number]
    try:
        with without_leaks(loss), Snapshot(loss), quietly(), _compiling_state_context():
            program = trace_function(step, owned | optimizer.state, interface, mode)
    except DelegateError:
        raise
    except Exception as error:  # torch has no class of its own for these
        cause = str(error).strip().partition("\n")[0][:400]
        raise UnsupportedError(
            f"torch cannot trace the backward pass of {type(model).__name__}: {cause}"
        ) from error
    for label, size in varying:
        if size.node.expr.is_number:
            raise UnsupportedError(
                f"{label} cannot vary in training, since torch traces one of the model's layers, "
                "such as a recurrent one, or its gradient at one size only; make that dim static"
            )
    _refuse_other_references(program, owned)
    return program


def _refuse_other_references(program: ExportedProgram, owned: Tensors) -> None:
    """Tracing replaces each of the model's attributes, and no other way to their memory."""
    sharing: dict[object, list[tuple[str, Any]]] = {}
    for name, tensor in (owned | program.constants).items():
        sharing.setdefault(storage_key(tensor), []).append((name, tensor))
    for name in written_tensors(program).keys() & owned.keys():
        for other, tensor in sharing[storage_key(owned[name])]:
            if other == name or not overlap(owned[name], tensor):
                continue
            raise UnsupportedError(
                f"{name} changes in training, and {other} is another tensor on its memory; "
                "to tie them, assign one and the same parameter to both"
                if other in owned
                else f"{name} is read through a list, a closure or a view that was made earlier, "
                "where training cannot follow it; get it from the model in each call"
            )
