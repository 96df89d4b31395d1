"""ExecuTorch's own ops: `et_vk`, `llama`, `quantized_decomposed` and `torchao`."""
