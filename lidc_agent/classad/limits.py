"""The caps on an expression and on one evaluation.

Work is counted in steps, never timed, so every cluster gets the same value. A step stands for about
half a microsecond, or for `BYTES_PER_STEP` bytes of memory.
"""

from typing import Final

MAX_LENGTH: Final = 4096
MAX_NESTING: Final = 64

# Nesting summed over the attributes being evaluated. A level takes up to three Python frames, of
# the 1,000 that the interpreter allows.
MAX_DEPTH: Final = 200

# The parser takes up to seven frames for a level of nesting, so `eval` must leave it half of the stack.
MAX_DEPTH_OF_EVAL: Final = 100
STEPS_PER_PARSED_BYTE: Final = 16

MAX_STEPS: Final = 100_000
BYTES_PER_STEP: Final = 32
MAX_STRING_BYTES: Final = 65_536
MAX_PATTERN_MEMORY_BYTES: Final = 65_536


class LimitExceeded(Exception):
    """Aborts the evaluation. It is not an `error` value, because `isError` could then turn it into a match."""


def check_string_size(size_bytes: int) -> None:
    if size_bytes > MAX_STRING_BYTES:
        raise LimitExceeded
