"""Twenty steps of each kind of model follow PyTorch's, across a save and a load."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.export import Dim
from training_harness import (
    assert_matches,
    assert_same_forward,
    assert_same_state,
    torch_step,
    train_both,
)
from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

import delegate
from delegate.export import export_training

BATCH = Dim("batch", max=8)
SIZES = [4, 1, 5, 4, 2] * 2


def train_across_a_save(folder, model, loss_fn, optimizer, batch, shapes=None, **options):
    sizes = SIZES if shapes else [4] * 10
    program = export_training(
        model, loss_fn, optimizer, batch(4), shapes, fallback=False, **options
    )
    train_both(program, model, loss_fn, optimizer, map(batch, sizes))
    delegate.run(program, [optimizer.param_groups[0]["lr"] / 2], method="set_learning_rate")
    for group in optimizer.param_groups:
        group["lr"] /= 2
    program.save(folder / "trained.pte", state=True)
    program = delegate.load(folder / "trained.pte", verify_weights=True)
    train_both(program, model, loss_fn, optimizer, map(batch, sizes))
    assert_same_state(program, model)
    return program


def test_an_mlp_with_groups_that_have_stepped_already(tmp_path):
    def loss_fn(model, x, labels):
        return F.cross_entropy(model(x), labels, torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)

    def batch(size):
        return torch.randn(size, 6), torch.randint(3, (size,))

    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3))
    model.unused = nn.Parameter(torch.ones(2))
    groups = [
        {"params": model[0].parameters(), "weight_decay": 0.1, "amsgrad": True},
        {"params": [model[2].weight, model.unused], "lr": 0.003, "betas": (0.0, 0.9)},
        {"params": [model[2].bias], "maximize": True, "eps": 1e-2},
    ]
    optimizer = torch.optim.Adam(groups, 0.02)
    model[0].bias.requires_grad_(False)
    torch_step(model, loss_fn, optimizer, batch(3))
    model[0].bias.requires_grad_(True)

    program = train_across_a_save(tmp_path, model, loss_fn, optimizer, batch)
    assert_same_forward(program, model, batch(4)[0])
    state = program.state()
    assert not any("unused" in name for name in state)
    assert (state["optimizer.0.weight.step"], state["optimizer.0.bias.step"]) == (21, 20)


def test_a_cnn_with_batch_norm(tmp_path):
    def loss_fn(model, images, labels):
        return F.cross_entropy(model(images), labels)

    def batch(size):
        return torch.randn(size, 3, 8, 8), torch.randint(3, (size,))

    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8).eval(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(8, 3)),
    )
    groups = [
        {"params": model[:4].parameters(), "nesterov": True, "weight_decay": 0.01},
        {"params": model[4:].parameters(), "dampening": 0.3},
    ]
    optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9)
    program = train_across_a_save(tmp_path, model, loss_fn, optimizer, batch, ({0: BATCH},) * 2)
    assert_same_forward(program, model, batch(2)[0])
    before = program.state()
    assert "1.running_var" in before and "5.running_var" not in before
    with pytest.raises(delegate.InputError, match="index 3 is out of range"):
        delegate.run(program, [batch(2)[0], [0, 3]], method="step")
    np.testing.assert_equal(program.state(), before)
    train_both(program, model, loss_fn, optimizer, [batch(2)])


class Flow(nn.Module):
    """Linear algebra, statistics with no momentum, and a cache that training mode clears."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.eye(4) + torch.rand(4, 4) / 2)
        self.norm, self.cache = nn.BatchNorm1d(4, momentum=None, affine=False), {}

    def train(self, mode=True):
        if mode:
            self.cache.clear()
        return super().train(mode)

    def forward(self, x):
        volume = self.mix.det()
        volume = volume if self.training else self.cache.setdefault("volume", volume)
        return self.norm(x) @ self.mix.inverse() * volume


def test_a_flow_on_a_tokenizer_s_kind_of_batch():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch["x"]), batch["y"])

    model, x = Flow().eval(), torch.randn(4, 4)
    with torch.no_grad():
        model(x)
    optimizer, example = torch.optim.SGD(model.parameters(), 0.05), BatchEncoding({"x": x, "y": -x})
    with pytest.raises(delegate.InputError, match="forward_args: Flow does not take the first"):
        export_training(model, loss_fn, optimizer, (example,))
    program = export_training(model, loss_fn, optimizer, (example,), forward_args=x, fallback=False)
    for x, y in torch.randn(3, 2, 4, 4):
        (loss,) = delegate.run(program, {"batch_x": x, "batch_y": y}, method="step")
        assert_matches(loss, torch_step(model.train(), loss_fn, optimizer, [{"x": x, "y": y}]))
    assert_same_state(program, model)
    assert_same_forward(program, model, x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8, padding_idx=0), nn.LayerNorm(8)
        self.qkv, self.head = nn.Linear(8, 24, bias=False), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


def test_a_transformer_with_tied_weights(tmp_path):
    def loss_fn(model, tokens, targets):
        return F.cross_entropy(model(tokens).transpose(1, 2), targets, ignore_index=0)

    def batch(size):
        tokens = torch.randint(11, (size, 5))
        return tokens, (tokens + 1).index_fill(1, torch.tensor(0), 3) % 11

    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    program = train_across_a_save(tmp_path, model, loss_fn, optimizer, batch)
    assert_same_forward(program, model, batch(4)[0])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_lora_on_bert(tmp_path):
    def loss_fn(model, ids, mask, labels):
        return model(ids, mask, labels=labels).loss

    def batch(size):
        mask = (torch.arange(6) < torch.randint(2, 7, (size, 1))).long()
        return torch.randint(1, 20, (size, 6)) * mask, mask, torch.randint(2, (size,))

    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.3, **sizes, **no_dropout
    )
    lora = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    model = get_peft_model(BertForSequenceClassification(config), lora)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    program = train_across_a_save(
        tmp_path, model, loss_fn, optimizer, batch, forward_args=batch(4)[:2]
    )
    assert_same_forward(program, model, *batch(4)[:2])
    assert all(
        "lora" in name or "classifier" in name for name in program.state().keys() - {"optimizer.lr"}
    )
