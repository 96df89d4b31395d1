"""The update rules of torch's SGD, Adam and AdamW, without their reads of values on the host."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from delegate.schema.errors import InputError, UnsupportedError
from delegate.state import LEARNING_RATES

Group = Mapping[str, Any]
Tensors = dict[str, Tensor]


class Optimizer:
    """A torch optimizer's settings and present state, by the names of the model's parameters."""

    def __init__(self, optimizer: Any, model: nn.Module) -> None:
        _check_kind(optimizer)
        self._rule = _Sgd() if type(optimizer) is torch.optim.SGD else _Adam()
        self._groups: list[Group] = optimizer.param_groups
        self.group_of: dict[str, int] = {}  # of each parameter that is not frozen
        self._steps_taken: dict[str, int] = {}
        self.aliases: dict[str, list[str]] = {}  # of the step counters, once `step` has run
        self.state: Tensors = {}
        names = {parameter: name for name, parameter in model.named_parameters()}
        for position, group in enumerate(self._groups):
            for parameter in (each for each in group["params"] if each.requires_grad):
                name = self._checked_name(parameter, names, position)
                self.group_of[name] = position
                self._add_state(name, parameter, optimizer.state.get(parameter, {}))
        if not self.group_of:
            raise InputError("optimizer: none of its parameters requires gradients")
        rates = [float(group["lr"]) for group in self._groups]
        self.state[LEARNING_RATES] = self._floats(rates)

    def rate_ratios(self) -> Tensor:
        """Each group's learning rate over the first's, before any scheduler changed them."""
        rates = [float(group.get("initial_lr", group["lr"])) for group in self._groups]
        first = next(filter(None, rates), None)
        return self._floats([rate / first if first else 1.0 for rate in rates])

    def step(self, stored: Tensors, gradients: Tensors) -> Tensors:
        """The new value of each of these parameters, and of its state."""
        new: Tensors = {}
        factors: dict[tuple[int, str | None], Tensor] = {}
        counters = self._shared_counters(gradients)
        for name, gradient in gradients.items():
            position, counter = self.group_of[name], counters.get(name)
            group = self._groups[position]
            if counter and counter not in new:
                new[counter] = stored[counter] + 1
            if (position, counter) not in factors:
                rate, count = stored[LEARNING_RATES][position], new[counter] if counter else None
                # One tensor, so that they take one of a shader's few bindings.
                factors[position, counter] = torch.stack(self._rule.factors(group, rate, count))
            keys = {key: f"optimizer.{name}.{key}" for key in self._rule.moments(group)}
            moments = {key: stored[full] for key, full in keys.items()}
            gradient = -gradient if group["maximize"] else gradient
            new[name] = self._rule.update(
                group, stored[name], gradient, moments, factors[position, counter]
            )
            new |= {keys[key]: moment for key, moment in moments.items()}
        return new

    def _shared_counters(self, names: Iterable[str]) -> dict[str, str]:
        """Each parameter's step counter. Those that have taken as many steps share one."""
        firsts: dict[int, str] = {}
        counters = {}
        for name in (name for name in names if name in self._steps_taken):
            own = f"optimizer.{name}.step"
            counters[name] = firsts.setdefault(self._steps_taken[name], own)
            if counters[name] != own:
                self.aliases.setdefault(counters[name], []).append(own)
        return counters

    def _checked_name(self, parameter: Tensor, names: Mapping[Any, str], group: int) -> str:
        if parameter not in names:
            raise InputError(
                f"optimizer: a parameter of shape {list(parameter.shape)} in group {group} is not "
                "one of the model's; make it an attribute of the model"
            )
        name = names[parameter]
        if name in self.group_of:
            raise InputError(f"optimizer: it lists {name} twice, and would update it twice")
        if parameter.dtype != torch.float32:
            raise UnsupportedError(
                f"{name} is {parameter.dtype}, and only float32 parameters are trained; "
                "convert it with .float(), or freeze it"
            )
        if parameter._post_accumulate_grad_hooks:
            raise UnsupportedError(f"{name} has a hook on its .grad, which the program lacks")
        return name

    def _add_state(self, name: str, parameter: Tensor, known: Mapping[str, Any]) -> None:
        group = self._groups[self.group_of[name]]
        for key in self._rule.moments(group):
            moment = torch.zeros_like(parameter) if known.get(key) is None else known[key]
            self.state[f"optimizer.{name}.{key}"] = moment.detach()
        if (steps := self._rule.steps_taken(group, known)) is not None:
            self._steps_taken[name] = steps
            self.state[f"optimizer.{name}.step"] = parameter.new_tensor(steps)

    def _floats(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._groups[0]["params"][0].device)


def _check_kind(optimizer: Any) -> None:
    kind = type(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer: expected one of torch.optim, found {kind.__name__}")
    if kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise UnsupportedError(
            f"{kind.__module__}.{kind.__name__} cannot be exported; "
            "use torch.optim's own SGD, Adam or AdamW"
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise UnsupportedError("the optimizer has step hooks, which the program would not run")


# In each rule the old value is the first operand. The new one then has its order in memory, and
# the compiler updates it in place.


class _Sgd:
    def moments(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def steps_taken(self, group: Group, known: Mapping[str, Any]) -> int | None:
        """Only dampening needs a count, as it spares the first step."""
        is_dampened = group["momentum"] and group["dampening"]
        return int(known.get("momentum_buffer") is not None) if is_dampened else None

    def factors(self, group: Group, rate: Tensor, count: Tensor | None) -> list[Tensor]:
        if count is None:
            return [rate]
        return [rate, torch.where(count == 1, 1.0, 1.0 - group["dampening"]).to(rate.dtype)]

    def update(
        self, group: Group, value: Tensor, gradient: Tensor, moments: Tensors, factors: Tensor
    ) -> Tensor:
        gradient = _decayed(gradient, value, group)
        if momentum := float(group["momentum"]):
            share = gradient * factors[1] if group["dampening"] else gradient
            buffer = moments["momentum_buffer"] = moments["momentum_buffer"] * momentum + share
            gradient = buffer * momentum + gradient if group["nesterov"] else buffer
        return value - gradient * factors[0]


class _Adam:
    def moments(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]

    def steps_taken(self, group: Group, known: Mapping[str, Any]) -> int | None:
        return int(known.get("step", 0))

    def factors(self, group: Group, rate: Tensor, count: Any) -> list[Tensor]:
        first, second = (_bias_correction(float(beta), count) for beta in group["betas"])
        return [rate / first, second.rsqrt(), 1 - rate * float(group["weight_decay"])]

    def update(
        self, group: Group, value: Tensor, gradient: Tensor, moments: Tensors, factors: Tensor
    ) -> Tensor:
        beta1, beta2 = map(float, group["betas"])
        if not group["decoupled_weight_decay"]:
            gradient = _decayed(gradient, value, group)
        elif group["weight_decay"]:
            value = value * factors[2]
        mean = moments["exp_avg"] = moments["exp_avg"] * beta1 + gradient * (1 - beta1)
        square = moments["exp_avg_sq"] * beta2 + gradient * (1 - beta2) * gradient
        moments["exp_avg_sq"] = square
        if group["amsgrad"]:
            square = moments["max_exp_avg_sq"] = torch.maximum(moments["max_exp_avg_sq"], square)
        return value - mean / (square.sqrt() * factors[1] + float(group["eps"])) * factors[0]


def _decayed(gradient: Tensor, value: Tensor, group: Group) -> Tensor:
    return value * float(group["weight_decay"]) + gradient if group["weight_decay"] else gradient


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta ** count, in a form that keeps its digits in float32."""
    return -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(count)
