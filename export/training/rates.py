"""The methods that change the learning rate between steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from delegate.export.prepare import Prepared
from delegate.export.training.graphs import Interface, prepared, trace_function
from delegate.export.training.optimizers import Optimizer, Tensors
from delegate.state import LEARNING_RATES


def rate_setters(optimizer: Optimizer) -> dict[str, Prepared]:
    """One rate sets all groups in proportion, as a schedule does. Several set one group each."""
    stored = {LEARNING_RATES: optimizer.state[LEARNING_RATES], "ratios": optimizer.rate_ratios()}
    setters = {"set_learning_rate": _setter(stored, ["rate"], lambda own, x: own["ratios"] * x[0])}
    if len(stored["ratios"]) > 1:
        names = [f"rate_{group}" for group in range(len(stored["ratios"]))]
        setters["set_learning_rates"] = _setter(stored, names, lambda own, x: torch.stack(x))
    return setters


def _setter(
    stored: Tensors, names: list[str], rates: Callable[[Tensors, list[Tensor]], Tensor]
) -> Prepared:
    def call(tensors: Tensors, inputs: list[Tensor]) -> tuple[Tensors, list[Any]]:
        for rate in inputs:  # on the host, so that a wrong rate changes nothing
            torch.ops.aten._assert_scalar(rate.item() >= 0, "a learning rate must be 0 or more")
        return {LEARNING_RATES: rates(tensors, inputs)}, []

    device = stored[LEARNING_RATES].device
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        inputs = {name: torch.empty((), dtype=torch.float32, device=device) for name in names}
    return prepared(trace_function(call, stored, Interface.flat(inputs, 0), mode))
