"""From a captured graph to a `Method`: decomposition, partitioning and conversion."""
