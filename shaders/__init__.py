"""WGSL templates, the maths library and their renderer. Imports nothing else of ours."""
