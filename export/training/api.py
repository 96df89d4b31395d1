"""`export_training`: from a model, a loss and an optimizer to a program that trains."""

import contextlib
import inspect
import itertools
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ShapesCollection
from torch.utils import _pytree as pytree

from delegate.export.api import build, check_options
from delegate.export.capture import resolve_shapes, without_caches
from delegate.export.prepare import Prepared, prepare
from delegate.export.snapshot import Snapshot
from delegate.export.torch_compat.inference import INFERENCE_PATCHES
from delegate.export.torch_compat.patches import patched
from delegate.export.training.graphs import prepared
from delegate.export.training.loss import loss_module
from delegate.export.training.optimizers import Optimizer
from delegate.export.training.rates import rate_setters
from delegate.export.training.step import trace_step
from delegate.program import Program
from delegate.schema.errors import InputError, UnsupportedError
from delegate.schema.native.checkpoint import Checkpoint


def export_training(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    args: Sequence[Any] | Tensor,
    dynamic_shapes: Any = None,
    *,
    forward_args: Sequence[Any] | Mapping[str, Any] | Tensor | None = None,
    fallback: bool = True,
    check: bool = True,
) -> Program:
    """Export a program with the methods `step`, `forward` and `set_learning_rate`.

    Args:
        model: The module to train. It is not changed.
        loss_fn: Called as `loss_fn(model, *args)`. It returns the loss, or the loss first.
        optimizer: torch's SGD, Adam or AdamW. Training goes on from its present state.
        args: An example batch, which `step` takes.
        dynamic_shapes: The dims of `args` that vary, as for `torch.export.export`.
        forward_args: Example inputs of `forward`, which is the model in eval mode; a dict gives
            keywords. The default is the first of `args`.
        fallback: As for `export`.
        check: As for `export`.
    """
    check_options(fallback=fallback, check=check)
    if not isinstance(model, nn.Module):
        raise InputError(f"model: expected an nn.Module, found {type(model).__name__}")
    if not callable(loss_fn):
        raise InputError(f"loss_fn: expected a function, found {type(loss_fn).__name__}")
    # A tokenizer's result is a mapping that torch does not look into.
    batch = pytree.tree_map_only(UserDict, dict, _as_tuple(args, "args"))
    inputs = _default_inputs(model, batch) if forward_args is None else forward_args

    with torch.inference_mode(False), patched(INFERENCE_PATCHES):
        rules, loss = Optimizer(optimizer, model), loss_module(model, loss_fn, len(batch))
        with _in_mode(model, training=True):
            step = _step(model, loss, rules, batch, dynamic_shapes, check)
            # Nested, since training mode clears what a layer has cached of its weights.
            with _in_mode(model, training=False):
                declared = _declared_dims(loss, batch, dynamic_shapes)
                methods = _forward(model, inputs, batch, declared, check)
        methods |= {"step": step, **rate_setters(rules)}
    program = build(methods, model, fallback=fallback)

    checkpoint = Checkpoint(program._content)
    checkpoint.set_aliases(_tied_names(model) | rules.aliases)
    return Program(memoryview(b"".join(checkpoint.pieces())), custom_ops=program._custom_ops)


def _tied_names(model: nn.Module) -> dict[str, list[str]]:
    """The further names of each parameter and buffer, by its first."""
    names: dict[Tensor, list[str]] = {}
    for listing in (model.named_parameters, model.named_buffers):
        for name, tensor in listing(remove_duplicate=False):
            names.setdefault(tensor, []).append(name)
    return {first: others for first, *others in names.values()}


def _as_tuple(args: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(args, Tensor | tuple | list):
        raise InputError(f"{name}: expected a tuple of example inputs, found {type(args).__name__}")
    return (args,) if isinstance(args, Tensor) else tuple(args)


def _default_inputs(model: nn.Module, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """The first of the batch. A dict that holds the labels too is seldom the model's own input."""
    if batch and isinstance(batch[0], Mapping):
        try:
            with Snapshot(model), torch.no_grad(), torch.random.fork_rng([]):
                model.eval()(batch[0])
        except Exception:  # the model's own, of any class
            raise InputError(
                f"forward_args: {type(model).__name__} does not take the first of args, which is "
                "a dict; give the model's own inputs, as a tuple or as a dict of keywords"
            ) from None
    return batch[:1]


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """A model that is in training mode already keeps the layers that were put in eval mode."""
    was_training = model.training
    with Snapshot(model) as snapshot:
        if not (training and was_training):
            model.train(training)
        for change in snapshot.changes():
            if isinstance(change.old, nn.Parameter):
                model.train(was_training)
                raise UnsupportedError(
                    f"{type(model).__name__}.train({training}) changes {change.path}, as when "
                    "it merges a LoRA, but `step` and `forward` must share the weights"
                )
        yield


def _step(
    model: nn.Module, loss: nn.Module, rules: Optimizer, batch: Any, shapes: Any, check: bool
) -> Prepared:
    with without_caches(model, {}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is in training mode")
        checked = prepare(loss, batch, None, shapes, check)["forward"]
        return prepared(trace_step(model, loss, batch, checked, rules), checked.refused)


def _declared_dims(loss: nn.Module, batch: tuple[Any, ...], shapes: Any) -> dict[Tensor, Any]:
    """The entry of `dynamic_shapes` for each tensor of the batch that has one."""

    def pairs(value: Any, spec: Any) -> Iterator[tuple[Tensor, Any]]:
        if isinstance(value, Tensor) and spec is not None:
            yield value, spec
        elif isinstance(spec, Mapping):
            yield from (pair for key in spec for pair in pairs(value[key], spec[key]))
        elif isinstance(spec, list | tuple):
            items = pytree.tree_leaves(value, lambda item: item is not value)
            yield from (pair for item in zip(items, spec) for pair in pairs(*item))

    shapes = resolve_shapes(loss, batch, None, shapes)
    by_name = dict(zip(inspect.signature(loss.forward).parameters, batch))
    return dict(pairs(by_name if isinstance(shapes, Mapping) else batch, shapes))


def _forward(
    model: nn.Module, inputs: Any, batch: Any, declared: Mapping[Tensor, Any], check: bool
) -> dict[str, Prepared]:
    """An input varies as it does in the batch, or else as the batch's tensor in its place does."""
    is_named = isinstance(inputs, Mapping)
    args, kwargs = ((), dict(inputs)) if is_named else (_as_tuple(inputs, "forward_args"), {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"forward_args: these are the model's own inputs, by default the first of args: {error}"
        ) from None
    shapes, others = ShapesCollection(), _tensors(batch)
    for x, other in zip(_tensors((args, kwargs)), itertools.chain(others, itertools.repeat(None))):
        like: Any = x if x in set(others) else other
        if like in declared and (x.dim(), x.dtype) == (like.dim(), like.dtype):
            shapes[x] = declared[like]
    return prepare(model, args, kwargs, shapes if len(shapes) else None, check)


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
