"""What every kind of store does."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from lidc_agent.errors import LidcError
from lidc_agent.lake import files
from lidc_agent.lake.space import check_disk
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.data import Listing

T = TypeVar("T")

# For each read or write on the network.
TIMEOUT_S = 20.0
PIECE_BYTES = 2**20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Stop(threading.Event):
    """A thread cannot be cancelled, so a transfer checks this after each piece."""

    def check(self) -> None:
        if self.is_set():
            raise LidcError("the transfer was stopped")

    def pieces(self, source: Readable) -> Iterator[bytes]:
        while piece := source.read(PIECE_BYTES):
            self.check()
            yield piece

    def run(self, steps: Steps[T]) -> T:
        try:
            while True:
                next(steps)
                self.check()
        except StopIteration as end:
            result: T = end.value
            return result


class Fetched(NamedTuple):
    """An input on this machine's disk, hashed."""

    path: Path
    listing: Listing


class Place(Protocol):
    """A URL that the user may use. A failure that may pass is Unreachable, and any other a LidcError or OSError."""

    def fetch(self, scratch: Path, stop: Stop) -> Fetched:
        """If the file or folder has to be copied to this machine, it is put at the path `scratch`."""

    def write(self, source: Path, stop: Stop) -> None:
        """Replace the file, whole or not at all."""

    def make_folder(self) -> None:
        """For an output folder that is empty."""


def save(source: Readable, target: Path, stop: Stop) -> int:
    """Returns the size."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        for piece in stop.pieces(source):
            check_disk(target.parent, len(piece), "the lake's disk")
            file.write(piece)
        return file.tell()


def hashed_file(path: Path, stop: Stop) -> Fetched:
    return Fetched(path, stop.run(files.list_file(files.following(path))))
