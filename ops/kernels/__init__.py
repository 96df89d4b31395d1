"""Kernel families: each picks routes and describes the launches of its templates."""
