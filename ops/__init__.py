"""The IR, the ops that are written in it, its rewrite rules and its kernels."""

import importlib
import pkgutil

from delegate.ops import aten, executorch, native
from delegate.ops.ir.registry import OPS

# Importing an op family registers its ops.
for _family in (
    *pkgutil.iter_modules(aten.__path__, f"{aten.__name__}."),
    *pkgutil.iter_modules(executorch.__path__, f"{executorch.__name__}."),
    *pkgutil.iter_modules(native.__path__, f"{native.__name__}."),
):
    importlib.import_module(_family.name)

__all__ = ["OPS"]
