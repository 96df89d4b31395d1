"""Makes the small quantized files in files/ with ExecuTorch's exporter."""

from pathlib import Path

import torch
from exporting import Case, Model, main
from layers import ROWS, convolution_layers, mlp, random_rows
from torch import nn, randint, randn

# 4 bits


def four_bit(model, activations=False, kind=nn.Linear):
    from torchao import quantization as q

    weights = q.granularity.PerGroup(32)
    if activations:
        config = q.Int8DynamicActivationIntxWeightConfig(torch.int4, weights)
    else:
        config = q.IntxWeightOnlyConfig(torch.int4, weights)
    q.quantize_(model, config, lambda module, _: isinstance(module, kind))
    return model


def linear_4bit() -> Case:
    model = four_bit(nn.Sequential(nn.Linear(64, 12)))
    return Case(model, random_rows(4, 9, 1, width=64), ({0: ROWS},))


def linear_4bit_int8_activations() -> Case:
    model = four_bit(nn.Sequential(nn.Linear(64, 12)), activations=True)
    return Case(model, random_rows(4, 9, 1, width=64), ({0: ROWS},), atol=3e-3)


def embedding_4bit() -> Case:
    model = four_bit(nn.Sequential(nn.Embedding(11, 64)), kind=nn.Embedding)
    return Case(model, [(randint(11, (n,)),) for n in (4, 9, 1)], ({0: ROWS},))


# 8 bits


def quantized(model, example, quantizer):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model.eval(), example).module(), quantizer)
    prepared(*example)
    return convert_pt2e(prepared)


def static_int8():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def _weight_only(bits):
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

    config = vulkan.get_symmetric_quantization_config(weight_bits=bits)
    return vulkan.VulkanQuantizer().set_global(config)


def linear_8bit_weights() -> Case:
    return Case(quantized(mlp(), (randn(4, 8),), _weight_only(8)), random_rows(4, width=8))


def linear_4bit_per_channel() -> Case:
    return Case(quantized(mlp(), (randn(4, 8),), _weight_only(4)), random_rows(4, width=8))


def int8_linear() -> Case:
    steps = random_rows(4, width=8)
    return Case(quantized(mlp(), steps[0], static_int8()), steps, atol=1e-2, relative=True)


def int8_convolutions() -> Case:
    steps = [(randn(1, 4, 7, 6),)]
    model = quantized(convolution_layers(), steps[0], static_int8())
    return Case(model, steps, atol=1e-2, relative=True)


def int8_add() -> Case:
    steps = [(randn(1, 4, 3, 4), randn(1, 4, 3, 4))]
    model = quantized(Model(lambda _, x, y: x + y), steps[0], static_int8())
    return Case(model, steps, atol=1e-2, relative=True)


def int8_as_kernels() -> Case:
    import executorch.kernels.quantized  # noqa: F401 (registers the out variants)

    steps = random_rows(4, width=8)
    model = quantized(mlp(), steps[0], static_int8())
    return Case(model, steps, options=None, atol=1e-2, relative=True)


def int8_dynamic_as_kernels() -> Case:
    import executorch.kernels.quantized  # noqa: F401

    def model(x):
        ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        rows = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        whole = ops.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8)
        codes = ops.quantize_per_token(x, *rows, *limits)
        back = ops.dequantize_per_token(codes, *rows, *limits, torch.float32)
        return *rows, *whole, back, ops.quantize_per_tensor.tensor(x, *whole, *limits)

    return Case(model, random_rows(4), options=None)


def embeddings_as_kernels() -> Case:
    import executorch.kernels.quantized  # noqa: F401

    def model(self, indices):
        ops = torch.ops.quantized_decomposed
        return (
            ops.embedding_byte(self.codes, self.scales, self.zeros, -128, 127, indices),
            ops.embedding_4bit(self.packed, self.scales, None, -8, 7, indices),
        )

    codes = randint(-128, 128, (5, 8), dtype=torch.int8)
    tables = {"scales": torch.rand(5, 2), "zeros": randint(-3, 3, (5, 2)).float()}
    model = Model(model, codes=codes, packed=codes.view(torch.uint8).clone(), **tables)
    return Case(model, [(randint(5, (2, 3)),)], options=None)


if __name__ == "__main__":
    main(globals(), Path(__file__).with_name("files"))
