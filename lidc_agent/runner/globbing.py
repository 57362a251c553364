"""The syntax of output patterns, which is bash's. `fnmatch` has no braces, classes, [^...] or escapes."""

import re
from collections.abc import Callable

import re2

from lidc_agent.errors import LidcError

_MAX_ALTERNATIVES = 10_000
# The innermost braces that hold a list or a range of numbers.
_BRACES = re.compile(r"(?<!\\)\{(?:(?P<list>[^{}]*,[^{}]*)|(?P<first>\d{1,9})\.\.(?P<last>\d{1,9}))\}")
_CLASS = r"\[:[a-z]+:\]"
# A closing bracket that comes first in a set is one of its members.
_PIECE = re.compile(
    rf"\\(?P<escaped>.)|\[(?P<negated>[!^]?+)(?P<set>(?:{_CLASS}|.)(?:{_CLASS}|[^]])*+)\]|.", re.DOTALL
)
_WILDCARDS = {"*": ".*", "?": "."}


def expand_braces(pattern: str) -> list[str]:
    """`*.{bam,bai}` is two patterns, and `part{01..12}` is twelve."""
    done, waiting = [], [pattern]
    while waiting:
        text = waiting.pop()
        if not (found := _BRACES.search(text)):
            done.append(text)
            continue
        if found["list"]:
            choices = found["list"].split(",")
        else:
            ends = found["first"], found["last"]
            width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
            low, high = sorted(map(int, ends))
            choices = [str(number).zfill(width) for number in range(low, high + 1)[: _MAX_ALTERNATIVES + 1]]
        waiting += (text[: found.start()] + choice + text[found.end() :] for choice in reversed(choices))
        if len(done) + len(waiting) > _MAX_ALTERNATIVES:
            raise LidcError(f"the output pattern {pattern} stands for too many names; use * in it")
    return list(dict.fromkeys(done))


def has_wildcard(pattern: str) -> bool:
    return any(piece["set"] or piece[0] in _WILDCARDS for piece in _PIECE.finditer(pattern))


def unescape(pattern: str) -> str:
    return _PIECE.sub(lambda piece: piece["escaped"] or piece[0], pattern)


def name_matcher(pattern: str) -> Callable[[str], bool]:
    """For one part of a path. Only a dot in the pattern matches the dot that begins a hidden name."""
    takes_hidden = unescape(pattern).startswith(".")
    options = re2.Options()
    options.log_errors = False
    try:
        # RE2 knows classes such as [:digit:], and takes linear time whatever the name.
        expression = re2.compile("(?s)" + "".join(map(_translate, _PIECE.finditer(pattern))), options)
    except re2.error:
        raise LidcError(f"the output pattern {pattern} has a bad range or class between [ and ]") from None

    def matches(name: str) -> bool:
        text = name.encode(errors="replace").decode()  # RE2 takes only UTF-8.
        return (takes_hidden or not name.startswith(".")) and bool(expression.fullmatch(text))

    return matches


def _translate(piece: re.Match[str]) -> str:
    if piece["set"]:
        members = re.sub(rf"({_CLASS})|[\[\]\\^]", lambda found: found[1] or "\\" + found[0], piece["set"])
        return f"[^{members}]" if piece["negated"] else f"[{members}]"
    return _WILDCARDS.get(piece[0]) or str(re2.escape(piece["escaped"] or piece[0]))
