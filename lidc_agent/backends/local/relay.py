"""Gives a program pipes to write to, and copies what comes into files.

If its standard output were the file itself, opening /dev/stdout by name would empty that file.
"""

import os
import select
import sys

_READ_BYTES = 2**16
# Enough to empty the largest pipe that a program can ask for. More would let a fast writer delay the limits.
_READS_AT_ONCE = 16


class Relay:
    def __init__(self, *files: int) -> None:
        self._files = list(files)
        # We keep the writing end too, so that the reading end is ready only when there are bytes.
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        # Why a file lacks some of what was written.
        self.error: str | None = None

    @property
    def link(self) -> str:
        """How the pipe shows under /proc/PID/fd."""
        return f"pipe:[{os.fstat(self.reader).st_ino}]"

    def copy_some(self) -> bool:
        """Returns whether there was anything to copy. Never waits for the program."""
        try:
            content = os.read(self.reader, _READ_BYTES)
        except BlockingIOError:
            return False
        for file in tuple(self._files):
            try:
                left = content
                while left:
                    left = left[os.write(file, left) :]
            except OSError as error:
                # The rest is dropped too, so that the file has no gap in its middle.
                self._files.remove(file)
                self.error = error.strerror
        return True


class Relays:
    """A program's two streams. When both have bytes waiting, the one that was written first is copied first."""

    def __init__(self, stdout: Relay, stderr: Relay) -> None:
        self.stdout, self.stderr = stdout, stderr
        self.by_reader = {relay.reader: relay for relay in (stdout, stderr)}
        # An edge-triggered epoll lists descriptors in the order in which they became ready.
        self._arrivals = select.epoll() if sys.platform == "linux" else None
        if self._arrivals:
            for reader in self.by_reader:
                self._arrivals.register(reader, select.EPOLLIN | select.EPOLLET)

    def copy(self) -> None:
        for _ in range(_READS_AT_ONCE):
            arrived = [reader for reader, _ in self._arrivals.poll(0)] if self._arrivals else []
            # A pipe that one read did not empty is not listed again.
            readers = dict.fromkeys([*arrived, *self.by_reader])
            if not sum(self.by_reader[reader].copy_some() for reader in readers):
                return

    def close(self) -> None:
        if self._arrivals:
            self._arrivals.close()
