"""Stores on the agent's own disks.

Users can change these folders while we work. So a path is first resolved and checked, and then opened one part at a
time with no link followed.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from lidc_agent.errors import LidcError
from lidc_agent.lake import files
from lidc_agent.protocol.data import MAX_DEPTH, MAX_FILES, OWN_PREFIX
from lidc_agent.tes.stores.interface import Fetched, Stop

_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class DiskPlace:
    def __init__(self, path: Path, resolve: Callable[[Path], Path]) -> None:
        """`resolve` returns a path with its links resolved, or raises if the user may not use that."""
        self._path = path
        self._resolve = resolve

    def fetch(self, scratch: Path, stop: Stop) -> Fetched:
        """Nothing is copied. The lake takes only bytes that have these hashes, whatever the path leads to by then."""
        real = self._resolve(self._path)

        def opener(inner: str) -> BinaryIO:
            return files.beneath(self._resolve(real / inner))("")

        if not real.is_dir():
            return Fetched(real, stop.run(files.list_file(opener)))
        paths: list[str] = []
        empty: list[str] = []
        self._walk(real, "", paths, empty, stop)
        return Fetched(real, stop.run(files.list_files(paths, opener, empty)))

    def write(self, source: Path, stop: Stop) -> None:
        """A new file or folder gets the permissions of the folder that it is in, so that its user can work with it."""
        name = self._path.name
        target = self._resolve(self._resolve(self._path.parent) / name)
        # After a crash the task writes from the same source again, and so finds what it left.
        temporary = OWN_PREFIX + sha256(os.fsencode(source / name)).hexdigest()[:16]
        with _opened_folder(target.parent) as folder, source.open("rb") as content:
            is_executable = os.fstat(content.fileno()).st_mode & stat.S_IXUSR
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=folder)
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines(stop.pieces(content))
                    file.flush()
                    os.fchmod(descriptor, os.fstat(folder).st_mode & (0o775 if is_executable else 0o664))
                    os.fsync(descriptor)
                os.rename(temporary, target.name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(temporary, dir_fd=folder)
                raise
            os.fsync(folder)

    def make_folder(self) -> None:
        with _opened_folder(self._resolve(self._path)):
            pass

    def _walk(self, real: Path, inner: str, paths: list[str], empty: list[str], stop: Stop) -> None:
        if inner.count("/") > MAX_DEPTH or len(paths) + len(empty) > MAX_FILES:
            raise LidcError(f"it has over {MAX_FILES:,} files, or links in a loop")
        with _opened_folder(real, create=False) as folder:
            names = [name for name in os.listdir(folder) if not name.startswith(OWN_PREFIX)]
        if inner and not names:
            empty.append(inner.rstrip("/"))
        for name in names:
            stop.check()
            if (entry := self._resolve(real / name)).is_dir():
                self._walk(entry, f"{inner}{name}/", paths, empty, stop)
            else:
                paths.append(inner + name)


@contextmanager
def _opened_folder(real: Path, create: bool = True) -> Iterator[int]:
    folder = os.open("/", _PASS_THROUGH)
    try:
        for part in real.parts[1:]:
            try:
                inner = os.open(part, _PASS_THROUGH, dir_fd=folder)
            except FileNotFoundError:
                if not create:
                    raise
                inner = _create(part, folder)
            os.close(folder)
            folder = inner
        with _readable(".", folder) as readable:
            yield readable
    finally:
        os.close(folder)


def _create(name: str, parent: int) -> int:
    with suppress(FileExistsError):  # Another task may have been first.
        os.mkdir(name, 0o700, dir_fd=parent)
        with _readable(name, parent) as new, _readable(".", parent) as above:
            os.fchmod(new, stat.S_IMODE(os.fstat(parent).st_mode))
            os.fsync(above)
    return os.open(name, _PASS_THROUGH, dir_fd=parent)


@contextmanager
def _readable(name: str, parent: int) -> Iterator[int]:
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)
