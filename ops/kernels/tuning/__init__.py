"""How kernels choose their routes: the cost model, and its constants."""
