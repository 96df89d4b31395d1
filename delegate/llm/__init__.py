"""Generates tokens and text from an exported language model, without torch."""

from delegate.llm.model import LanguageModel, load
from delegate.llm.reply import Reply

__all__ = ["LanguageModel", "Reply", "load"]
