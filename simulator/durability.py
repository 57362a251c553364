"""Keeps account of what has been flushed under a folder, and does to the rest what a power cut may.

Only what fsync promises is safe: a file's content once the file is flushed, and a name once its folder is. Any other
name is as it is now or as it was last flushed, so a removed file can come back. Any other content may be cut short,
or end in zeros.
"""

import os
import shutil
import stat
from pathlib import Path
from random import Random
from weakref import WeakValueDictionary, finalize

# SQLite flushes its own files. `SimStorage` keeps account of its commits.
_DATABASE = "agent.db"


class _Inode:
    """Holds its file open, so that no other gets its number, and so that it can be read after its removal."""

    def __init__(self, path: Path | str, mode: int) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        finalize(self, os.close, self.descriptor)
        self.mode = mode
        self.flushed_content = b""
        self.flushed_names: dict[str, _Inode] = {}

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def content(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)


class Durability:
    def __init__(self, root: Path, random: Random) -> None:
        self._root, self._random = root, random
        self._inodes: WeakValueDictionary[int, _Inode] = WeakValueDictionary()
        # What was flushed, though perhaps no flushed folder names it yet.
        self._flushed: list[_Inode] = []
        self._prune_at = 0
        self.flush_all()

    def flush(self, path: Path | str) -> None:
        inode = self._inode(path)
        if inode.is_folder:
            inode.flushed_names = self._names(path)
        else:
            inode.flushed_content = inode.content()
        self._flushed.append(inode)
        if len(self._flushed) > self._prune_at:
            self._flushed = [one for one in dict.fromkeys(self._flushed) if os.fstat(one.descriptor).st_nlink]
            self._prune_at = len(self._flushed) + 64

    def flush_all(self, top: Path | None = None) -> None:
        for folder, _, _ in os.walk(top or self._root):
            self.flush(folder)
            for name, inode in self._inode(folder).flushed_names.items():
                if not inode.is_folder:
                    self.flush(os.path.join(folder, name))

    def cut_power(self) -> None:
        self._cut_folder(self._root, self._inode(self._root), self._random.choice((0.2, 0.5, 1)), {})
        self.flush_all()

    def _inode(self, path: Path | str) -> _Inode:
        found = os.stat(path)
        if (inode := self._inodes.get(found.st_ino)) is None:
            inode = self._inodes[found.st_ino] = _Inode(path, found.st_mode)
        return inode

    def _names(self, folder: Path | str) -> dict[str, _Inode]:
        with os.scandir(folder) as entries:
            return {
                entry.name: self._inode(entry.path)
                for entry in entries
                if (entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False))
                and not entry.name.startswith(_DATABASE)
            }

    def _cut_folder(self, folder: Path, inode: _Inode, odds: float, undone: dict[_Inode, bool]) -> None:
        """`undone` has one draw for each inode, so that a rename is undone at both of its ends or at neither."""
        present = self._names(folder)
        for name in sorted(present.keys() | inode.flushed_names.keys()):
            path, now, then = folder / name, present.get(name), inode.flushed_names.get(name)
            changed = now or then
            if changed and now is not then and undone.setdefault(changed, self._random.random() < odds):
                if now:
                    shutil.rmtree(path) if now.is_folder else path.unlink()
                if now := then:
                    path.mkdir() if now.is_folder else path.write_bytes(now.content())
                    path.chmod(stat.S_IMODE(now.mode))
            if now and now.is_folder:
                self._cut_folder(path, now, odds, undone)
            elif now and now.content() != now.flushed_content and self._random.random() < odds:
                _rewrite(path, self._torn(now.flushed_content, now.content()))

    def _torn(self, flushed: bytes, written: bytes) -> bytes:
        if not written.startswith(flushed):
            flushed = self._random.choice((flushed, b""))
            if flushed:
                return flushed
        # One draw, whatever the length, which for some files depends on the machine.
        kept = written[: len(flushed) + int(self._random.random() * (len(written) - len(flushed)))]
        return self._random.choice((flushed, kept, kept.ljust(len(written), b"\0")))


def _rewrite(path: Path, content: bytes) -> None:
    """In place, so that all of its hard links show the damage."""
    mode = stat.S_IMODE(path.stat().st_mode)
    path.chmod(0o600)
    path.write_bytes(content)
    path.chmod(mode)
