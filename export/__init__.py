"""Turns PyTorch models into programs. This package needs torch; running a program does not."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "delegate.export needs PyTorch: install it with `pip install torch`. "
        "Running an exported file does not.",
        name="torch",
    )

from delegate.export.api import export
from delegate.export.dynamo.backend import backend
from delegate.export.llm.api import export_llm
from delegate.export.pipelines.api import export_pipeline
from delegate.export.training.api import export_training
from delegate.export.verify import verify

__all__ = ["backend", "export", "export_llm", "export_pipeline", "export_training", "verify"]
