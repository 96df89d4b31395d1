"""Writes a program as a static folder, which a small JavaScript player runs through WebGPU."""
