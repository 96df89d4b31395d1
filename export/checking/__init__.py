"""Compares a model with its captured graph in torch, to find what tracing lost."""
