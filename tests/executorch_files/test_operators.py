"""ExecuTorch's own operators, at awkward sizes and under older names, against their formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from formats.sample_methods import constant, to_bytes
from harness import load, poison

import delegate
from delegate.schema.dtypes import DType
from delegate.schema.graph import Input, Method, Node, Ref, TensorInfo

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def codes(low, high, *shape, dtype=np.int8):
    return RANDOM.integers(low, high, shape).astype(dtype)


def packed(weights, high_first=False):
    """Values in [-8, 7], padded to whole words, two to a byte."""
    nibbles = np.pad(weights + 8, [(0, 0), (0, -weights.shape[1] % 8)]).astype(np.uint8)
    even, odd = nibbles[:, ::2], nibbles[:, 1::2]
    return even << 4 | odd if high_first else odd << 4 | even


def one_op(name, args, results, inputs=(0,)):
    """A file with one call. The arrays at `inputs` are inputs, and the others constants."""
    values = []

    def add(array, is_constant):
        info = TensorInfo(DType(array.dtype.name), array.shape)
        values.append(constant(array) if is_constant else info)
        return Ref(len(values) - 1)

    refs = [add(x, i not in inputs) if isinstance(x, np.ndarray) else x for i, x in enumerate(args)]
    outputs = [add(result, False) for result in results]
    nodes = [Node(f"{name}.default", tuple(refs), tuple(outputs))]
    given = [Input(f"input_{i}", refs[i]) for i in inputs]
    return to_bytes(Method("forward", values, nodes, given, outputs))


def check_op(name, args, *expected, inputs=(0,), atol=1e-4):
    expected = [np.asarray(x) for x in expected]
    expected = [x.astype(np.float32) if x.dtype == np.float64 else x for x in expected]
    for fuse in (True, False):
        with load(one_op(name, args, expected, inputs), fuse=fuse) as program:
            poison(program)
            for got, want in zip(delegate.run(program, [args[i] for i in inputs]), expected):
                np.testing.assert_allclose(got, want, 1e-4, atol, strict=True)


@pytest.mark.parametrize(
    ("rows", "n", "k", "group"), [(1, 64, 64, 32), (5, 37, 44, 16), (40, 3, 6, 2)]
)
@pytest.mark.parametrize("inputs", [(0,), (0, 1, 2)], ids=["stored", "passed"])
def test_4bit_linear(rows, n, k, group, inputs):
    x, weights, bias = normal(rows, k), codes(-8, 8, n, k), normal(n + -n % 4)
    scales = normal(-(-k // group), n + -n % 8)
    dense = weights * scales.T[:n].repeat(group, 1)[:, :k]
    args = (x, packed(weights), scales, group, bias)
    check_op("et_vk.linear_q4gsw", args, x @ dense.T + bias[:n], inputs=inputs)


def test_4bit_linear_of_release_0_7():
    x, weights, table = normal(3, 64), codes(-8, 8, 12, 64), normal(2, 12, 2)
    scales, offsets = table.T.repeat(32, 2)
    args = (x, packed(weights, high_first=True), 32, table, 8)
    check_op("et_vk.linear_weight_int4", args, x @ (weights * scales + offsets).T)


def test_4bit_embedding_with_the_high_nibble_first():
    weights, scales, indices = codes(-8, 8, 5, 64), normal(5, 2), np.array([[4, 0, 4]])
    args = (packed(weights, high_first=True), scales, 32, indices, False)
    check_op("et_vk.embedding_q4gsw", args, (weights * scales.repeat(32, 1))[indices], inputs=(3,))
    with pytest.raises(delegate.InputError, match="5 is out of range"):
        content = one_op("et_vk.embedding_q4gsw", args, [normal(1, 3, 64)], inputs=(3,))
        delegate.run(content, [indices + 1])


def test_4bit_gradient_and_requantizing():
    gradient, weights, scales = normal(3, 5), codes(-8, 8, 5, 16), normal(2, 5)
    scales[1, 2] = 0
    dense = weights * scales.T.repeat(8, 1)
    args = (gradient, packed(weights), scales, 8)
    check_op("et_vk.linear_q4gsw_backward", args, gradient @ dense)
    weights[2, 8:] = 0
    check_op("et_vk.q4gsw_requant", (dense * 1.01, scales, 8), packed(weights))


def quantized(x, scale, zero):
    return np.clip(np.round(x / scale) + zero, -128, 127).astype(np.int8)


@pytest.mark.parametrize("groups", [1, 2])
def test_int8_convolutions(groups):
    x, scales, bias = codes(-128, 128, 1, 6, 5, 4), abs(normal(8)) / 200, normal(8)
    filters = codes(-127, 128, 6, 6 // groups, 3, 2)
    stored = np.pad(filters.transpose(0, 2, 3, 1).reshape(6, -1), [(0, 0), (0, 2)])
    real, shift = torch.tensor((x - 3.0) * 0.02).float(), torch.tensor(bias[:6])
    weight = torch.tensor(filters * scales[:6, None, None, None])
    head, window = (x, 0.02, 3, stored, None, scales), ((3, 2), (2, 1), (1, 0))

    y = F.conv2d(real, weight, shift, (2, 1), (1, 0), (1, 2), groups).numpy()
    args = (real.numpy(), *head[1:], bias, *window, (1, 2), groups)
    check_op("et_vk.conv2d_q8ta_q8csw", args, y)
    args = (*head, 0.1, -5, bias, *window, (1, 2), groups)
    check_op("et_vk.conv2d_q8ta_q8csw_q8to", args, quantized(y, 0.1, -5), atol=1)

    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    y = F.conv_transpose2d(real, weight, shift, (2, 1), (1, 0), (1, 0), groups).relu().numpy()
    args = (*head, 0.1, -5, bias, *window, (1, 0), (1, 1), groups, "relu")
    check_op("et_vk.q8ta_conv2d_transposed", args, quantized(y, 0.1, -5), atol=1)


def test_int8_relu_and_pixel_shuffle():
    x = codes(-128, 128, 1, 8, 3, 3)
    real = (x + 3.0) * 0.25
    check_op("et_vk.q8ta_relu", (x, 0.25, -3, 0.5, -9), quantized(real.clip(0), 0.5, -9))
    shuffled = F.pixel_shuffle(torch.tensor(real), 2).numpy()
    check_op("et_vk.q8ta_pixel_shuffle", (x, 0.25, -3, 2.0, 4, 2), quantized(shuffled, 0.5, 4))


@pytest.mark.parametrize("keepdim", [False, True])
def test_symmetric_parameters_by_block(keepdim):
    x = normal(3, 8)
    x[1] = 0
    scales = np.maximum(abs(x).reshape(3, 2, 4).max(2) / 7.5, 1e-3)
    args = (x, "SYMMETRIC", (1, 4), None, -8, 7, 1e-3, None, None, keepdim)
    check_op("torchao.choose_qparams_affine", args, scales, np.zeros((3, 2), np.int32), atol=0)


def test_blocks_quantize_and_dequantize():
    x, scales, zeros = normal(4, 6), abs(normal(2, 2)) + 0.1, codes(-5, 5, 2, 2)
    scale, zero = (table.repeat(2, 0).repeat(3, 1) for table in (scales, zeros))
    q = quantized(x, scale, zero)
    check_op("torchao.quantize_affine", (x, (2, 3), scales, zeros, None, None, None), q)
    check_op("torchao.dequantize_affine", (q, (2, 3), scales, zeros), (q - zero) * scale)


def test_adamw_step_follows_torch():
    p, gradient = torch.tensor(normal(7, 3)), normal(7, 3)
    args = (p.numpy().copy(), 0 * gradient, 0 * gradient, gradient, 0.05, 0.9, 0.99, 1e-8, 0.1)
    p.grad = torch.tensor(gradient)
    optimizer = torch.optim.AdamW([p], 0.05, (0.9, 0.99), 1e-8, 0.1)
    optimizer.step()
    moments = [optimizer.state[p][name] for name in ("exp_avg", "exp_avg_sq")]
    check_op("adamw_step", (*args, 0.1, 0.01), p, *moments, inputs=(0, 1, 2, 3))


def test_partial_rotation_from_a_position():
    q, k, (cos, sin) = normal(2, 3, 2, 8), normal(2, 3, 1, 8), normal(2, 9, 6)

    def rotate(x):
        turned = np.concatenate([-x[..., 3:6], x[..., :3]], -1)
        rotated = x[..., :6] * cos[4:7, None] + turned * sin[4:7, None]
        return np.concatenate([rotated, x[..., 6:]], -1)

    args = (q, k, cos, sin, 4)
    check_op("et_vk.apply_rotary_emb_hf", args, rotate(q), rotate(k), inputs=(0, 1))


def test_attention_with_a_mask_and_shared_heads():
    q, (k, v), mask = normal(2, 4, 3, 8), normal(2, 2, 2, 5, 8), normal(3, 5)
    tensors = map(torch.tensor, (q, k, v, mask))
    y = F.scaled_dot_product_attention(*tensors, scale=0.3, enable_gqa=True)
    check_op("et_vk.sdpa", (q, k, v, mask, 0.3), y, inputs=(0, 1, 2))


def test_grid_priors():
    expected = [((x + 0.5) * 8, (y + 0.5) * 8) for y in range(2) for x in range(3)]
    check_op("et_vk.grid_priors", (normal(1, 2, 3), 8, 0.5), expected)


def test_clamp_before_arithmetic():
    a, b = normal(2, 3), normal(3)
    check_op("et_vk.clamp_with_binary_sub", (a, 0, 1.7976931348623157e308, b), a.clip(0) - b)


@pytest.mark.parametrize("n", [512, 509])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_stay_packed_on_the_gpu(bits, n):
    x, weights = normal(2, 512), codes(-8, 8, n, 512)
    if bits == 4:
        name, args = "et_vk.linear_q4gsw", (x, packed(weights), normal(4, 512), 128, None)
    else:
        name, args = "aten._weight_int8pack_mm", (x, weights, normal(n))
    with load(one_op(name, args, [normal(2, n)])) as program:
        delegate.run(program, [x])
        used = (
            program._open().persistent.nbytes + program._executor("forward").workspace.pool.nbytes
        )
    assert used < 1.25 * weights.size * bits / 8
