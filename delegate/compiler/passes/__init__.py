"""The passes that `delegate.compiler.pipeline` runs, and memory planning."""
