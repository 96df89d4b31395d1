"""How many dispatches a layer takes for one token, and that the fused heads are right."""

import functools

import numpy as np
import pytest
import torch
from families import CONTEXT, check_logits, on_the_grid, tiny

from delegate.compiler.pipeline import make_plan
from delegate.export import export, export_llm
from delegate.llm.batching import batched
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.evaluation import evaluator

PRODUCT, HEADS, ATTENTION, NORM = (
    "quantized/vector",
    "pointwise",
    "attention/decode",
    "normalize/64",
)
PLAIN = [PRODUCT, HEADS, ATTENTION, PRODUCT, PRODUCT, PRODUCT]
NORMS_AFTER = [PRODUCT, HEADS, ATTENTION, PRODUCT, NORM, PRODUCT, PRODUCT, NORM]


@functools.cache
def exported(name):
    # The first layer of each kind also picks its rows of the rotary tables, so both are of one.
    kinds = {"layer_types": ["sliding_attention"] * 2} if name == "gemma3" else {}
    model = on_the_grid(tiny(name, num_key_value_heads=2, head_dim=16, **kinds))
    return model, export_llm(model, CONTEXT, "int4", "fp32")


def routes(program, method, tokens):
    caps = Caps(storage_bindings=12)  # with fewer, the heads' jobs may take two dispatches
    plan = make_plan(program._traces[method], caps, {})
    dispatches = [dispatch for segment in plan.segments for dispatch in segment.dispatches]
    runs = evaluator([dispatch.when for dispatch in dispatches])([0, tokens, 20])
    return [dispatch.launch.route for dispatch, is_run in zip(dispatches, runs) if is_run]


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("qwen3", PLAIN),  # norms on Q and K
        ("gemma3", NORMS_AFTER),  # also a window, and norms after attention and the MLP
        ("glm4", NORMS_AFTER),  # biases, a partial rotation, and gate and up in one layer
    ],
)
def test_the_dispatches_of_a_layer(name, layer):
    _, program = exported(name)
    with_head = [*layer, PRODUCT]
    assert routes(program, "forward", 1)[-len(with_head) :] == with_head
    assert routes(program, batched(program, 4).step, 2)[-len(with_head) :] == with_head


@pytest.mark.parametrize("name", ["qwen3", "glm4"])
def test_fused_heads_match(name):
    check_logits(*exported(name), 1e-3, calls=[(0, 2), (2, 1)])


class WritesNormedRows(torch.nn.Module):
    """A norm's factor can be applied last only in the first two forms."""

    FORMS = (
        lambda y: torch.cat([y[..., 1:] - y.flip(-1)[..., 1:], 2 * y[..., :1]], -1),
        lambda y: -y.transpose(1, 2),
        lambda y: y + y.flip(2),
        lambda y: y.transpose(2, 3),
        lambda y: y * y,
        lambda y: y + 1,
        lambda y: torch.cat([y[..., :3], y[..., 3:].exp()], -1),
    )

    def __init__(self):
        super().__init__()
        for index in range(len(self.FORMS)):
            self.register_buffer(f"cache{index}", torch.zeros(1, 7, 6, 6))

    def forward(self, x):
        for cache, form in zip(self.buffers(), self.FORMS):
            cache[:, 1:] = form(torch.nn.functional.rms_norm(x, (6,)))
        return torch.cat([*self.buffers()])


def test_only_linear_work_within_a_row_moves_before_a_norm():
    x = torch.randn(1, 6, 6, 6) * torch.rand(1, 6, 6, 1)
    with export(WritesNormedRows().eval(), (x,)) as program:
        np.testing.assert_allclose(program(x.numpy()), WritesNormedRows()(x), 1e-4, 1e-4)
        dispatches = program._executor("forward").plan.segments[0].dispatches
    assert any(dispatch.launch.options.get("norms") for dispatch in dispatches)
