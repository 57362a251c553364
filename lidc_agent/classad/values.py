"""The evaluator's scalar values. Lists are tuples, and ads are in `evaluation`.

Strings are UTF-8 `bytes` here, because HTCondor measures, cuts, orders and case-folds bytes. They are `str` again
once they leave the package. Integers have 64 bits and wrap around.
"""

from enum import Enum
from typing import Final

from lidc_agent.classad.limits import BYTES_PER_STEP


class Special(Enum):
    UNDEFINED = "undefined"
    ERROR = "error"

    def __repr__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        # So that `if expression.evaluate(...)` does not take a failure for a match.
        return False


UNDEFINED: Final = Special.UNDEFINED
ERROR: Final = Special.ERROR

INT_MIN: Final = -(2**63)
INT_MAX: Final = 2**63 - 1


def wrap(number: int) -> int:
    return number if INT_MIN <= number <= INT_MAX else (number - INT_MIN) % 2**64 + INT_MIN


def truth(value: object) -> bool | Special:
    """What a value counts as in a condition."""
    if isinstance(value, (int, float)):
        return value != 0
    return UNDEFINED if value is UNDEFINED else ERROR


def failure(*values: object) -> Special:
    """The result for operands that do not fit: `undefined` if one is and none is `error`, else `error`."""
    return UNDEFINED if UNDEFINED in values and ERROR not in values else ERROR


def weight(value: object) -> int:
    """The steps that one pass over a value takes."""
    if isinstance(value, bytes):
        return 1 + len(value) // BYTES_PER_STEP
    if isinstance(value, tuple):
        return 1 + sum(map(weight, value))
    return 1


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def key_of(name: str) -> bytes:
    """The form in which attribute names are compared."""
    return encode(name).lower()


_ESCAPES: Final = dict(zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True))


def escape(character: str, data: bytes) -> str:
    """How a string literal writes `character`, whose bytes are `data`, where it cannot stand as itself."""
    if character in _ESCAPES:
        return "\\" + _ESCAPES[character]
    return "".join(f"\\{byte:03o}" for byte in data)
