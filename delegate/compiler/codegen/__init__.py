"""From a dispatch to WGSL."""
