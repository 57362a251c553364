"""Source text to tokens, and the error that says where and why text is not an expression."""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from lidc_agent.classad.evaluation import Datum
from lidc_agent.classad.values import ERROR, UNDEFINED, encode
from lidc_agent.errors import UsageError


class ExpressionError(UsageError):
    """The text is not an expression."""


def error_at(text: str, offset: int, cause: str) -> ExpressionError:
    line = text.count("\n", 0, offset) + 1
    column = offset - text.rfind("\n", 0, offset)
    place = f"line {line}, column {column}" if line > 1 else f"column {column}"
    return ExpressionError(f"Bad expression at {place}: {cause}")


class Token(NamedTuple):
    kind: str  # "literal", "name", "end", or the symbol itself
    text: str
    offset: int
    value: Datum = UNDEFINED


_TOKEN: Final = re.compile(
    r"""
      (?P<space>  \s+ | //[^\n]* | /\*.*?\*/ )
    | (?P<number> (?: \d+(?:\.\d+)? | \.\d+ ) (?:[eE][-+]?\d+)? ) (?P<suffix> [\w.]* )
    | (?P<name>   [A-Za-z_]\w* )
    | (?P<string> "(?:[^"\\]|\\.)*" (?: \s* "(?:[^"\\]|\\.)*" )* )
    | (?P<symbol> =\?= | =!= | >>> | << | >> | [<>=!]= | && | \|\| | /(?!\*) | [-+*%<>=!~&|^?:.,;(){}\[\]] )
    """,
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_STRING_PART: Final = re.compile(rb'"((?:[^"\\]|\\.)*)"', re.DOTALL)
_ESCAPE: Final = re.compile(rb"\\(?:([0-3][0-7]{2}|[0-7]{1,2})|(.))", re.DOTALL)
_CONTROL: Final = bytes.maketrans(b"abfnrtv", b"\a\b\f\n\r\t\v")
_KEYWORDS: Final[dict[str, Datum]] = {"true": True, "false": False, "undefined": UNDEFINED, "error": ERROR}

_STRAY: Final = {
    '"': 'this string has no closing ".',
    "/": "this comment has no closing */.",
    "'": 'a string takes double quotes, as in "text", not single ones.',
    "#": "unexpected '#'. A comment is written /* like this */.",
    "\\": "unexpected backslash outside a string.",
    **dict.fromkeys(
        "\u2018\u2019\u201c\u201d\u201e", 'a string takes straight quotes, as in "text", not curly ones.'
    ),
}


def tokenize(text: str) -> Iterator[Token]:
    offset = 0
    while offset < len(text):
        found = _TOKEN.match(text, offset)
        if found is None:
            character = text[offset]
            raise error_at(text, offset, _STRAY.get(character, f"unexpected {character!r}."))
        word, lowered = found[0], found[0].lower()
        if found["number"]:
            yield Token("literal", word, offset, _number(found))
        elif found["string"]:
            yield Token("literal", word, offset, _string(found))
        elif lowered in _KEYWORDS:
            yield Token("literal", word, offset, _KEYWORDS[lowered])
        elif found["symbol"] or lowered in ("is", "isnt"):
            yield Token(lowered, word, offset)
        elif found["name"]:
            yield Token("name", word, offset)
        offset = found.end()
    yield Token("end", "", offset)


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and text.lower() not in (*_KEYWORDS, "is", "isnt")


def _number(found: re.Match[str]) -> int | float:
    digits, suffix, shown = found["number"], found["suffix"], repr(found[0][:30])
    if suffix.startswith("."):
        cause = f"{shown} is not a number. Write a real as 1.0, and a version in double quotes."
    elif suffix and found[0].lower().startswith("0x"):
        cause = f"{shown} is not a number. Write it in decimal."
    elif suffix:
        cause = f"{shown} is not a number. Numbers take no unit: use the attribute's own, as in 4 * 1024."
    elif not digits.isdigit():
        return float(digits)
    elif digits.startswith("0") and digits != "0":
        cause = f"{shown} starts with a zero. Leave it out."
    else:
        # Twenty digits are already out of range, which the parser reports once it knows the sign.
        return int(digits[:20])
    raise error_at(found.string, found.start(), cause)


def _string(found: re.Match[str]) -> bytes:
    value = b"".join(_ESCAPE.sub(_unescape, part) for part in _STRING_PART.findall(encode(found[0])))
    if b"\0" in value:
        raise error_at(found.string, found.start(), "a string cannot hold a NUL character.")
    return value


def _unescape(found: re.Match[bytes]) -> bytes:
    return bytes([int(found[1], 8)]) if found[1] else found[2].translate(_CONTROL)
