"""The cost model by which every kernel chooses its route."""
