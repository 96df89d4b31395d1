"""Everything that depends on torch's internals or patches them."""
