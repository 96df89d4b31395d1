"""Reads the .pte files that ExecuTorch writes."""
