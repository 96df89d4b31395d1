"""Traces a method's ops into the graph of primitives."""
