"""Inputs and layers that the scripts which make files share."""

from torch import nn, randn
from torch.export import Dim

ROWS = Dim("rows", min=1, max=9)


def random_rows(*counts, width=6):
    return [(randn(count, width),) for count in counts]


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 8))


def convolution_layers():
    layers = nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*layers, nn.Conv2d(8, 4, 1))
