"""Expected failures: each is a sentence for a person, with the cause and the next step."""

from collections.abc import Iterable


class LidcError(Exception):
    """Something was refused or failed. The message says why, and what to do."""


class UsageError(LidcError):
    """What was typed cannot be understood."""


class ManyLines(LidcError):
    """A failure that takes several lines to tell. One that is indented is a command to copy."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__("\n".join(lines))
        self.lines = lines


class Mistakes(ManyLines, UsageError):
    """Several at once, a line for each."""


class Unreachable(LidcError):
    """No answer came. The other side may or may not have acted."""


class NoRoom(LidcError):
    """A disk or a storage quota is full. Nothing was damaged."""


class Unwritable(NoRoom):
    """The agent's database took no write. Nothing was changed, and the same may work later."""


class WriteInDoubt(Unwritable):
    """A commit failed at its sync. This run does not see it, but the next may, unless another commit succeeds first."""


class InTheWay(LidcError):
    """Nothing was written, because a file of the user's would have been lost."""


class InexactStream(LidcError):
    """All that was kept of a job's stdout or stderr has been read, but that is not exactly what the program wrote."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for a near miss, else nothing."""
    from difflib import get_close_matches

    spelling = {name.lower(): name for name in known}
    close = get_close_matches(word[:100].lower(), spelling, n=1)
    return f" Did you mean {spelling[close[0]]!r}?" if close else ""
