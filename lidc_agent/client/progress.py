"""How the client reports progress. These classes show nothing; the command line subclasses them to draw bars."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Bar:
    """The progress of one piece of work."""

    label: str
    total: int = 0
    done: int = 0
    # It counts bytes, unless it has a text to show.
    text: str = ""

    def add(self, amount: int) -> None:
        self.done += amount

    def count(self, done: int, text: str) -> None:
        self.done, self.text = done, text

    def size(self, total: int) -> None:
        self.total = total


class Display:
    """Receives progress bars and notes for the user, and drops them."""

    @contextmanager
    def bar(self, label: str, total: int = 0) -> Iterator[Bar]:
        yield Bar(label, total)

    def note(self, text: str) -> None:
        pass
