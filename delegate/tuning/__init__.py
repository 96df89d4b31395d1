"""Times the kernels' routes on a device, and fits the cost model to them."""
