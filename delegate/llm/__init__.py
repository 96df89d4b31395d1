"""Generates tokens and text from an exported language model, without torch."""

from delegate.llm.model import LanguageModel, load

__all__ = ["LanguageModel", "load"]
