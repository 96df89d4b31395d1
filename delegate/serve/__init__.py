"""The server behind `delegate serve`, which speaks OpenAI's API. It needs no torch."""
