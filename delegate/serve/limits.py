"""What one request, and all of them together, may ask. docs/serving.md states these."""

JSON_BYTES = 4 << 20
AUDIO_BYTES = 25 << 20
BODY_SECONDS = 60
QUEUE = 256  # choices, or calls of a pipeline, that one model has not finished
CHOICES = 64  # in one request: `n` times the prompts
CHARACTERS_PER_TOKEN = 32  # a longer prompt is refused without being tokenized
SCHEMA_BYTES = 64 << 10
MESSAGES, TOOLS = 2048, 128
BIASES = 4096
STOPS, STOP_CHARACTERS = 16, 256
LOGPROBS = 20
LOGPROBS_IN_ALL = 1 << 20  # over a request's choices and tokens; each takes about 500 bytes
EMBEDDED_TEXTS = 2048
TOKENS_WITHOUT_CONTEXT = 4096  # the longest reply of a file that states no context
FLUSH_SECONDS = 5  # at shutdown, for clients to read what has been generated
