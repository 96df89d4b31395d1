"""Adds to a transformers model the methods, tokenizer and settings of its task."""
