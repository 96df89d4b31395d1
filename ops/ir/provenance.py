"""Which op is being traced. Each tensor records it, for profiles, dumps and error messages."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(kw_only=True)
class Provenance:
    source: str = ""
    wide: bool = False  # the op meets values that float16 lacks the range for


active: ContextVar[Provenance] = ContextVar("tracing")
