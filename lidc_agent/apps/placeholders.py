"""The syntax of placeholders in a command's arguments.

`{name}` is a value. `{name?}` is no text at all: it only ties an inner list to a parameter, for flags
that take no value. `{{text}}` is a literal `{text}`. Any other brace stands for itself, so most awk
programs and JSON need no escaping.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

BUILT_IN = ("cpus", "memory_mib", "tmp", "python")

_PIECE = re.compile(r"\{(?P<literal>\{[^{}]*\})\}|\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?P<switch>\?)?\}")


class Placeholder(NamedTuple):
    name: str
    is_switch: bool
    is_whole_argument: bool


def find(argument: str) -> list[Placeholder]:
    return [
        Placeholder(piece["name"], bool(piece["switch"]), piece[0] == argument)
        for piece in _PIECE.finditer(argument)
        if piece["name"]
    ]


def fill(argument: str, value_of: Callable[[str], str]) -> str:
    """Replace in one pass, so that braces in a value are never read as a placeholder."""
    return _PIECE.sub(
        lambda piece: piece["literal"] or ("" if piece["switch"] else value_of(piece["name"])), argument
    )
