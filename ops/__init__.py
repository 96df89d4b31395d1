"""The IR, the ops that are written in it, its rewrite rules and its kernels."""

import importlib
import pkgutil

from delegate.ops import aten, executorch, native, vision
from delegate.ops.ir.registry import OPS

# Importing an op family registers its ops.
for _package in (aten, executorch, native, vision):
    for _family in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_family.name)

__all__ = ["OPS"]
