"""A stream of bytes through a folder that two machines share: numbered files, each removed by its reader."""

import os
import stat
import time

SOCKET = "lidc.sock"
FILE_BYTES = 2**20
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.002, 0.1


class Spool:
    def __init__(self, folder: int, sends: str, receives: str) -> None:
        self._folder, self._sends, self._receives = folder, sends, receives
        self._sent = self._received = 0
        self._used_at = time.monotonic()

    @property
    def pause_s(self) -> float:
        """How long to wait before the next poll. It grows while nothing is sent or received."""
        return min(max((time.monotonic() - self._used_at) / 10, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    def send(self, content: bytes) -> None:
        """Empty content ends the stream."""
        for start in range(0, len(content) or 1, FILE_BYTES):
            name, folder = f"lidc-{self._sends}-{self._sent}", self._folder
            with open(
                os.open(f"{name}.new", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb"
            ) as file:
                file.write(content[start : start + FILE_BYTES])
            os.rename(f"{name}.new", name, src_dir_fd=folder, dst_dir_fd=folder)
            self._sent, self._used_at = self._sent + 1, time.monotonic()

    def receive(self) -> "bytes | None":
        name = f"lidc-{self._receives}-{self._received}"
        # Opening the folder makes NFS forget that the file was not there.
        os.close(os.open(".", os.O_RDONLY, dir_fd=self._folder))
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._folder)
        except FileNotFoundError:
            return None
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(f"{name} is not a file")
            content = os.read(descriptor, FILE_BYTES)
        finally:
            os.close(descriptor)
        os.unlink(name, dir_fd=self._folder)
        self._received, self._used_at = self._received + 1, time.monotonic()
        return content
