"""Matmul kernels, for float and for quantized weights."""
