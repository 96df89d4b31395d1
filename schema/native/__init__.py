"""Reads and writes our own .pte files."""
