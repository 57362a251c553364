"""Expected failures: each is a sentence for a person, with the cause and the next step."""

from collections.abc import Iterable


class LidcError(Exception):
    """Something was refused or failed. The message says why, and what to do."""


class UsageError(LidcError):
    """What was typed cannot be understood."""


class Unreachable(LidcError):
    """No answer came. The other side may or may not have acted."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for a near miss, else nothing."""
    from difflib import get_close_matches

    spelling = {name.lower(): name for name in known}
    close = get_close_matches(word[:100].lower(), spelling, n=1)
    return f" Did you mean {spelling[close[0]]!r}?" if close else ""
