"""Runs a file's whole task, from text, images or sound to the answer, without torch."""

from delegate.pipelines.base import Pipeline
from delegate.pipelines.tasks import pipeline

__all__ = ["Pipeline", "pipeline"]
