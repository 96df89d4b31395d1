"""Our own ops, named `delegate.*`, for what neither ATen nor ExecuTorch has."""
