"""How many dispatches a layer takes for one token, what they read, and that they are right."""

import functools

import numpy as np
import pytest
import torch
from families import CONTEXT, check_logits, on_the_grid, tiny
from gguf_files import write_gguf

from delegate.compiler.pipeline import make_plan
from delegate.export import export, export_llm
from delegate.llm.batching import batched
from delegate.ops.ir.caps import Caps, MatrixShape
from delegate.ops.ir.evaluation import evaluator

PRODUCT, HEADS, ATTENTION = "quantized/vector", "pointwise", "attention/decode"
DENSE = [PRODUCT, ATTENTION, PRODUCT, PRODUCT, PRODUCT]
MIXTURE = [*DENSE[:3], "normalize/64", "matmul/rows-1", "top_k", PRODUCT, PRODUCT]
LAPTOP = Caps(workgroup_bytes=32768, storage_bindings=12)  # with 8, some fusions do not fit
H100 = Caps(132, 49152, 16, subgroup=32, matrix=MatrixShape(16, 16, 16, "f16", (32, 32)))
# The hidden size, the heads, the key heads and their size. The MLP's width changes no count.
WIDTHS = {"qwen3": (1024, 16, 8, 128), "gemma3": (1152, 4, 1, 256), "qwen3_moe": (2048, 8, 4, 128)}
WINDOW, EXPERTS, CHOSEN, MLP = 512, 16, 8, 32


@functools.cache
def exported(name):
    options = {"num_key_value_heads": 2, "head_dim": 16}
    if name == "qwen3_moe":
        options |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": MLP}
    model = on_the_grid(tiny(name, **options))
    return model, export_llm(model, CONTEXT, "int4", "fp32")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Exports a real model's widths, from a GGUF file with the types of Q4_K_M."""

    @functools.cache
    def program(name):
        sizes = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
        options = dict(zip(sizes, WIDTHS[name]), intermediate_size=MLP)
        options |= {
            "qwen3": {"max_position_embeddings": 4096, "rope_parameters": None},
            "gemma3": {"sliding_window": WINDOW, "layer_types": None},
            "qwen3_moe": {
                "num_experts": EXPERTS,
                "num_experts_per_tok": CHOSEN,
                "moe_intermediate_size": MLP,
            },
        }[name]

        def type_of(key):
            is_finer, is_odd = "attn_v" in key or "down" in key, name == "gemma3" or "down" in key
            return [["Q4_K", "Q6_K"], ["Q5_0", "Q8_0"]][is_odd][is_finer]

        path = tmp_path_factory.mktemp(name) / "model.gguf"
        return export_llm(write_gguf(path, tiny(name, **options), type_of), 4096)

    return program


@functools.cache
def planned(program, method, caps):
    plan = make_plan(program._traces[method], caps, {})
    return [dispatch for segment in plan.segments for dispatch in segment.dispatches]


def one_layer(program, method, caps, *sizes):
    """The dispatches from one attention up to the next, for so many tokens and that position."""
    dispatches = planned(program, method, caps)
    runs = evaluator([dispatch.when for dispatch in dispatches])([0, *sizes])
    made = [dispatch for dispatch, is_run in zip(dispatches, runs) if is_run]
    first, second = (i for i, d in enumerate(made) if d.launch.route.startswith(ATTENTION))
    return made[first:second]


def routes(dispatches):
    return [dispatch.launch.route for dispatch in dispatches]


def value(size, *sizes):
    return evaluator([size])([0, *sizes])[0]


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("qwen3", DENSE),  # norms on Q and K
        ("gemma3", DENSE),  # also a window, and norms after attention and the MLP
        ("glm4", DENSE),  # those norms, biases, a partial rotation, and gate and up in one layer
        ("qwen3_moe", MIXTURE),
    ],
)
def test_the_dispatches_of_a_layer(name, layer):
    _, program = exported(name)
    from_attention = layer[1:] + layer[:1]
    assert routes(one_layer(program, "forward", LAPTOP, 1, 20)) == from_attention
    if name != "gemma3":  # each kind of layer picks its own rows of the rotary tables
        step = batched(program, 4).step
        assert routes(one_layer(program, step, LAPTOP, 1, 20)) == [*from_attention, HEADS]


@pytest.mark.parametrize(("name", "most"), [("qwen3", 6), ("gemma3", 6), ("qwen3_moe", 8)])
def test_real_widths_in_mixed_block_types(wide, name, most):
    for caps in (LAPTOP, H100):
        for position in (20, 4000):
            assert len(one_layer(wide(name), "forward", caps, 1, position)) <= most


def test_a_sliding_layer_costs_no_more_past_its_window(wide):
    def keys(position):
        launch = one_layer(wide("gemma3"), "forward", H100, 1, position)[0].launch
        return [value(size, 1, position) for size in (launch.sizes["L"], launch.groups)]

    assert keys(4000) == keys(WINDOW) and keys(WINDOW)[0] == WINDOW


def test_a_token_reads_only_its_own_experts(wide):
    launches = [dispatch.launch for dispatch in one_layer(wide("qwen3_moe"), "forward", H100, 1, 9)]
    weights = []
    for launch in (launch for launch in launches if launch.options.get("experts")):
        rows = value(launch.groups, 1, 9) * 4 * launch.threads // launch.options["TX"]
        weights.append(rows * 32 * launch.sizes["blocks"])
    one_matrix = MLP * WIDTHS["qwen3_moe"][0]
    assert weights == [2 * CHOSEN * one_matrix, CHOSEN * one_matrix]


def test_a_step_of_many_sequences_reads_the_weights_once(wide):
    step = batched(wide("qwen3"), 32).step
    for caps, kind in ((H100, "quantized/matrix"), (LAPTOP, "quantized/")):
        for count in (16, 32):
            layer = one_layer(wide("qwen3"), step, caps, count, 192)
            products = [dispatch.launch for dispatch in layer if "words" in dispatch.ports]
            assert len(products) == 5  # V has a type of its own
            for launch in products:
                assert launch.route.startswith(kind) and launch.route != PRODUCT
                assert value(launch.sizes["tiles_m"], count, 192) == 1


@pytest.mark.parametrize("name", ["gemma3", "glm4"])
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


@pytest.mark.parametrize("width", [1026, 2100])
def test_a_norm_of_rows_longer_than_its_threads_take_at_once(width):
    class Writes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(1, 4, 1, width))

        def forward(self, x):
            self.cache[:, 1:] = -torch.nn.functional.rms_norm(x, (width,))
            return self.cache.clone()

    x = torch.randn(1, 3, 1, width) * torch.linspace(0.1, 3, width)
    with export(Writes().eval(), (x,)) as program:
        np.testing.assert_allclose(program(x.numpy()), Writes()(x), 1e-4, 1e-4)
        dispatches = program._executor("forward").plan.segments[0].dispatches
    assert any(dispatch.launch.options.get("norms") for dispatch in dispatches)
