"""These tests hold our files against ExecuTorch's own tools, so they need its package."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("executorch") else ["test_*.py"]
