"""Sizes past which input is refused. docs/reference.md states each of them."""

# A Postgres index entry holds about 2,700 bytes, and the task's name shares it.
KEY_BYTES = 2_000
PAYLOAD_BYTES = 1_000_000
ROW_BYTES = 64_000_000
# About a million tokens.
PROMPT_CHARS = 4_000_000
REPLY_BYTES = 64_000_000
RESULT_BYTES = 16_000_000

# These two are cut, not refused: they only explain a failure.
ERROR_CHARS = 2_000
RAW_REPLY_CHARS = 64_000
