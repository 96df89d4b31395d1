"""ATen's ops, one module for each family, and the helpers that the families share."""
