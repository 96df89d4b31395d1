"""One step of SGD through each kind of layer and loss must match PyTorch's, all on the GPU.

It is too slow for the default suite: `scripts/test tests/training/layers.py`.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint
from training_harness import assert_matches, train_both

from delegate.export import export_training


class Rounded(torch.autograd.Function):
    """The straight-through estimator."""

    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, grad):
        return 0.5 * grad


class Idioms(nn.Module):
    """A gradient that a hook reverses, and a LayerDrop that never drops."""

    def forward(self, x):
        if self.training:
            x.register_hook(lambda grad: -grad)
            if torch.rand([]) < 0.0:
                return x
        return Rounded.apply(x) * x


def of(*layers, call=None):
    """The layers in turn, or `call(x, *layers)`."""
    modules = nn.ModuleList(layers)
    modules.forward = (lambda x: call(x, *layers)) if call else nn.Sequential(*layers).forward
    return modules


def smoothed(state, item):
    state = (state / 2 + item).tanh()
    return state, state.clone()


def sine(x):
    return x.sin()


def cosine(x):
    return x.cos()


def resized(mode, **options):
    return of(call=lambda x: F.interpolate(x, mode=mode, **options))


IMAGE, LINE, VOLUME = (4, 6, 7), (4, 8), (4, 4, 5, 4)
WORDS = torch.tensor([[1, 3, 0], [2, 2, 5]])
CASES = {
    "conv1d": (LINE, lambda: of(nn.Conv1d(4, 6, 4, padding="same", groups=2), nn.MaxPool1d(2))),
    "conv2d": (
        IMAGE,
        lambda: of(
            nn.Conv2d(4, 8, 3, 2, 2, 2, padding_mode="reflect"),
            nn.Conv2d(8, 8, 3, 2, 1, groups=8),
            nn.Conv2d(8, 3, 1, 2),
        ),
    ),
    "conv3d": (VOLUME, lambda: of(nn.Conv3d(4, 2, 3, (1, 2, 1), 1), nn.MaxPool3d(2))),
    "transposed": (
        IMAGE,
        lambda: of(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, 4), nn.ConvTranspose2d(4, 2, 2, 2)),
    ),
    "pools": (
        IMAGE,
        lambda: of(
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.MaxPool2d(2, 1, 0, 2, ceil_mode=True),
            nn.AdaptiveAvgPool2d((3, 4)),
            nn.AdaptiveMaxPool2d(2),
            nn.LPPool2d(2, 2),
        ),
    ),
    "norms": (
        IMAGE,
        lambda: of(
            nn.GroupNorm(2, 4),
            nn.PReLU(4),
            nn.Tanh(),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.SiLU(),
            nn.RMSNorm(7),
            nn.LayerNorm([6, 7]),
            nn.LocalResponseNorm(2),
        ),
    ),
    "batch statistics": (LINE, lambda: of(nn.BatchNorm1d(4, track_running_stats=False))),
    "reparametrized": (
        LINE,
        lambda: of(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1)),
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 5)),
        ),
    ),
    "activations": (
        LINE,
        lambda: of(
            *(nn.ELU(), nn.Hardswish(True), nn.LeakyReLU(), nn.Mish(), nn.Softplus(), nn.GLU()),
            *(nn.GELU("tanh"), nn.ReLU6(True), nn.LogSigmoid(), nn.Hardsigmoid(), nn.Softmax(-1)),
        ),
    ),
    "nearest": (IMAGE, lambda: of(resized("nearest", scale_factor=2), resized("nearest", size=9))),
    "bilinear": (IMAGE, lambda: resized("bilinear", scale_factor=2)),
    "bicubic": (IMAGE, lambda: resized("bicubic", size=(8, 5), align_corners=True)),
    "antialiased": (
        IMAGE,
        lambda: of(
            *(resized(m, size=(n, 4), antialias=True) for m, n in (("bilinear", 3), ("bicubic", 5)))
        ),
    ),
    "linear": (LINE, lambda: resized("linear", size=11)),
    "trilinear": (VOLUME, lambda: resized("trilinear", scale_factor=1.5)),
    "rearranged": (
        IMAGE,
        lambda: of(
            nn.PixelShuffle(2), nn.ReplicationPad2d(1), nn.CircularPad2d(1), nn.Unfold(3, stride=2)
        ),
    ),
    "grid_sample": (
        IMAGE,
        lambda: of(call=lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False)),
    ),
    "grid_sample, 3-D and bicubic": (
        VOLUME,
        lambda: of(
            call=lambda x: F.grid_sample(
                F.grid_sample(x, x[:, :3].movedim(1, -1), align_corners=True)[:, 0],
                x[:, 0, ..., :2],
                "bicubic",
                align_corners=False,
            )
        ),
    ),
    "embedding_bag": (
        LINE,
        lambda: of(
            nn.EmbeddingBag(6, 8, padding_idx=3),
            nn.EmbeddingBag(6, 8, mode="max"),
            call=lambda x, mean, most: (
                x * torch.cat([mean(WORDS), most(WORDS[1], WORDS[0, ::2] * 0)])
            ),
        ),
    ),
    "encoder": (
        LINE,
        lambda: of(
            nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
            call=lambda x, layer: layer(x, src_key_padding_mask=x[..., 0] > x[:, :1, 0]),
        ),
    ),
    "recurrent": (
        (3, 4),
        lambda: of(
            nn.LSTM(4, 4, batch_first=True),
            nn.GRU(4, 2, batch_first=True, bidirectional=True),
            call=lambda x, lstm, gru: gru(lstm(x)[0])[0],
        ),
    ),
    "indexing": (
        LINE,
        lambda: of(
            call=lambda x: torch.cat(
                [x.topk(3).values, x[..., WORDS[1]], x.cumsum(1), x.flip(2).roll(1, 1).tril()], 2
            )
        ),
    ),
    "masked": (LINE, lambda: of(call=lambda x: x * x[x > 0].sum())),
    "losses": (
        LINE,
        lambda: of(
            call=lambda x: (
                F.binary_cross_entropy_with_logits(x, x.detach().cos().abs())
                + F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs())
                + F.smooth_l1_loss(x, x.flip(1))
                + F.huber_loss(x, x.flip(2))
                + F.kl_div(x.log_softmax(-1), x.detach().cos().softmax(-1), reduction="sum")
                + F.cosine_similarity(F.normalize(x), x.flip(1)).mean()
                + F.cross_entropy(x[..., None], (x[:, 0, :, None] > 0).long())
                + x.logsumexp(1).std()
            )
        ),
    ),
    "scan": (
        (3, 4),
        lambda: of(call=lambda x: scan(smoothed, torch.zeros_like(x[0]), x)[1]),
    ),
    "cond": (LINE, lambda: of(call=lambda x: torch.cond(x.sum() > 0, sine, cosine, (x,)))),
    "cdist": (LINE, lambda: of(call=lambda x: torch.cdist(x, x.sin()))),
    "own gradients": (LINE, lambda: of(Idioms())),
    "checkpointed": (
        LINE,
        lambda: of(
            nn.Linear(8, 4),
            call=lambda x, layer: checkpoint(
                torch.sin, checkpoint(layer, x, use_reentrant=True), use_reentrant=False
            ),
        ),
    ),
}


class Scaled(nn.Module):
    """A parameter before the layers, so that their input needs a gradient too."""

    def __init__(self, shape, layers):
        super().__init__()
        self.scale, self.layers = nn.Parameter(torch.rand(shape) + 0.5), layers

    def forward(self, x):
        return self.layers(x * self.scale)


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    def loss_fn(model, x):
        return (model(x) + 1).sin().sum()

    shape, layers = CASES[name]
    model = Scaled(shape, layers())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    example, shapes = torch.randn(2, *shape), ({0: torch.export.Dim.DYNAMIC},)
    program = export_training(model, loss_fn, optimizer, (example,), shapes, fallback=False)
    train_both(program, model, loss_fn, optimizer, [(torch.randn(3, *shape),)])
    state = program.state()
    for name, parameter in model.named_parameters():
        assert_matches(state[f"optimizer.{name}.momentum_buffer"], parameter.grad, name)
    for name, buffer in model.named_buffers():
        assert_matches(state[name], buffer, name)
