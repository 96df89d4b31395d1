"""Trains a small classifier on the GPU, and prints its loss beside PyTorch's.

One call of the exported program is one step: the forward pass, the gradients and AdamW. The
weights and the optimizer's moments are state, so they never leave the GPU.
"""

import numpy as np
import torch
from torch import Tensor, nn

from delegate.export import export

BATCH, FEATURES, HIDDEN, CLASSES, STEPS = 64, 2, 32, 3, 60
RATE, BETAS, EPS, DECAY = 0.03, (0.9, 0.999), 1e-8, 0.01

# ExecuTorch's training operators run on the GPU under these names; export needs only their shapes.
LIBRARY = torch.library.Library("et_vk", "FRAGMENT")
LIBRARY.define("fused_ce(Tensor logits, Tensor labels, float count) -> (Tensor, Tensor)")
LIBRARY.define("linear_dW(Tensor output_gradient, Tensor x) -> Tensor")
LIBRARY.define(
    "adamw_step(Tensor parameter, Tensor mean, Tensor mean_square, Tensor gradient, float rate, "
    "float beta1, float beta2, float eps, float decay, Tensor correction1, Tensor correction2) "
    "-> (Tensor, Tensor, Tensor)"
)
LIBRARY.impl("fused_ce", lambda x, *_: (x.new_empty(()), torch.empty_like(x)), "Meta")
LIBRARY.impl("linear_dW", lambda dy, x: x.new_empty(dy.shape[-1], x.shape[-1]), "Meta")
LIBRARY.impl("adamw_step", lambda p, *_: tuple(torch.empty_like(p) for _ in range(3)), "Meta")


class Trained(nn.Module):
    """A parameter with its AdamW moments."""

    value: Tensor

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", initial.detach().clone())
        self.register_buffer("mean", torch.zeros_like(self.value))
        self.register_buffer("mean_square", torch.zeros_like(self.value))

    def forward(self, gradient: Tensor, step: Tensor) -> None:
        state = list(self.buffers())
        corrections = [1 - beta**step for beta in BETAS]
        new = torch.ops.et_vk.adamw_step(*state, gradient, RATE, *BETAS, EPS, DECAY, *corrections)
        for buffer, value in zip(state, new):
            buffer.copy_(value)


class TrainingStep(nn.Module):
    step: Tensor

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trained = nn.ModuleList(map(Trained, model.parameters()))
        self.register_buffer("step", torch.zeros(()))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        w1, b1, w2, b2 = (parameter.get_buffer("value") for parameter in self.trained)
        hidden = nn.functional.linear(x, w1, b1).relu()
        logits = nn.functional.linear(hidden, w2, b2)
        loss, d_logits = torch.ops.et_vk.fused_ce(logits, labels, float(BATCH))
        d_hidden = (d_logits @ w2) * (hidden > 0)
        gradients = [
            torch.ops.et_vk.linear_dW(d_hidden, x),
            d_hidden.sum(0),
            torch.ops.et_vk.linear_dW(d_logits, hidden),
            d_logits.sum(0),
        ]
        self.step.add_(1)
        for parameter, gradient in zip(self.trained, gradients):
            parameter(gradient, self.step)
        return loss


def spirals(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points on three interleaved spirals, and the spiral that each is on."""
    labels, radius = random.integers(CLASSES, size=BATCH), random.uniform(0.2, 2, BATCH)
    angle = 2 * np.pi * labels / CLASSES + 1.5 * radius + random.normal(0, 0.1, BATCH)
    return (radius * np.array([np.cos(angle), np.sin(angle)])).T.astype(np.float32), labels


def main() -> None:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, BETAS, EPS, DECAY)
    example = tuple(torch.tensor(array).contiguous() for array in spirals(random))

    print("step   on the GPU   in PyTorch")
    with export(TrainingStep(model), example, fallback=False) as train:
        for step in range(STEPS + 1):
            x, labels = spirals(random)
            loss = train(x, labels)

            optimizer.zero_grad()
            reference = nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(labels))
            reference.backward()
            optimizer.step()
            if step % 10 == 0:
                print(f"{step:4}   {float(loss):10.5f}   {reference.item():10.5f}")


if __name__ == "__main__":
    main()
