"""The ops, one module for each family. Importing a family registers it."""

import importlib
import pkgutil

from delegate.ops.core.registry import OPS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPS"]
