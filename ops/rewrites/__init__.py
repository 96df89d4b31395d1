"""Rewrite rules on the graph of primitives. `delegate.compiler.pipeline` gives their order."""
