"""What ops are written with: sizes, lazy tensors, kernels and the registry."""
