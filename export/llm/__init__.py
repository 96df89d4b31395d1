"""Exports causal language models of transformers."""
