"""Attention kernels: by blocks of queries, and a query at a time for decoding."""
