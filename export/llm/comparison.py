"""Compares two eager runs layer by layer, so that a layer counts however little it adds."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from delegate.schema.errors import UnsupportedError

_LAYER_TOLERANCE = 1e-2  # both are shares of the largest magnitude
_LOGIT_TOLERANCE = 1e-3

# By a module's path: the last token's row of its result, for each time that it ran.
LastRows = dict[str, list[Tensor]]


@contextlib.contextmanager
def last_rows(model: nn.Module, length: int) -> Iterator[LastRows]:
    """Records the modules that give [1, length, ...], in the order in which they finish."""
    rows: LastRows = {}

    def record(path: str, module: nn.Module, args: Any, result: Any) -> None:
        x = next(iter(pytree.tree_leaves(result)), None)
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return
        if x.shape[:2] == (1, length) and x.dim() > 2 and x.numel():
            rows.setdefault(path, []).append(x[0, -1].clone())

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, path)))
        yield rows


def check_layers(model: nn.Module, found: LastRows, expected: LastRows) -> None:
    """Refuses the model by the first module that differs."""
    for path, rows in expected.items():
        for row, wanted in zip(found.get(path, ()), rows):
            if row.shape == wanted.shape and _error(row, wanted) > _LAYER_TOLERANCE:
                if not any(model.get_submodule(path).children()):  # its input may be at fault
                    path = path.rpartition(".")[0]
                raise UnsupportedError(
                    f"{path or 'the model'} ({type(model.get_submodule(path)).__name__}) depends "
                    "on other tokens, or on its position, in a way that our caches do not reproduce"
                )


def check_logits(found: Tensor, expected: Tensor) -> None:
    if not expected.isfinite().all():
        raise UnsupportedError("its logits are not finite in transformers")
    if differ(found, expected) or not found.isfinite().all():
        raise UnsupportedError("our caches do not reproduce its logits")


def differ(logits: Tensor, expected: Tensor) -> bool:
    return _error(logits, expected) > _LOGIT_TOLERANCE


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max()) / (float(expected.abs().max()) or 1.0)
