"""Trains a program and PyTorch side by side."""

import copy

import numpy as np

import delegate


def assert_matches(found, expected, name=""):
    """Within 1e-3 of the reference's largest magnitude."""
    expected = expected.detach().numpy()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
    bound = 1e-3 * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound, err_msg=name)


def torch_step(model, loss_fn, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_fn(model, *batch)
    loss.backward()
    optimizer.step()
    return loss


def train_both(program, model, loss_fn, optimizer, batches):
    for number, batch in enumerate(batches):
        (loss,) = delegate.run(program, batch, method="step")
        assert_matches(loss, torch_step(model, loss_fn, optimizer, batch), f"loss {number}")


def assert_same_state(program, model):
    """All that the program lacks must be frozen, or without a gradient."""
    state = program.state()
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert name in state or tensor.grad is None, name
        if name in state:
            assert_matches(state[name], tensor, name)


def assert_same_forward(program, model, *inputs):
    expected = copy.deepcopy(model).eval()(*inputs)
    expected = getattr(expected, "logits", expected)
    assert_matches(delegate.run(program, inputs)[0], expected, "forward")
