"""Rounds weights, and rewrites the layers that read them."""
