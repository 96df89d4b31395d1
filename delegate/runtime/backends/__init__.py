"""The WebGPU libraries, behind one interface."""
