"""Gives a program a pipe to write to, and copies what comes into a file.

If its standard output were the file itself, opening /dev/stdout by name would empty that file.
"""

import os

_READ_BYTES = 2**16
# Enough to empty the largest pipe that a program can ask for. More would let a fast writer delay the limits.
_READS_AT_ONCE = 16


class Relay:
    def __init__(self, file: int) -> None:
        self._file = file
        # We keep the writing end too, so that the reading end is ready only when there are bytes.
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        # Why the file lacks some of what was written.
        self.error: str | None = None

    @property
    def link(self) -> str:
        """How the pipe shows under /proc/PID/fd."""
        return f"pipe:[{os.fstat(self.reader).st_ino}]"

    def copy(self) -> None:
        """Never waits for the program."""
        try:
            for _ in range(_READS_AT_ONCE):
                content = os.read(self.reader, _READ_BYTES)
                # After an error the rest is dropped, so that the file has no gap in its middle.
                while content and not self.error:
                    content = content[os.write(self._file, content) :]
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = error.strerror
