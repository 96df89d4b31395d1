"""Checks a device's results with no torch: against numpy, or against a file's bundled example."""
