"""Which files and folders the programs on a PATH need, so that a sandbox can show those and little else."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys")))
_PROGRAM_FOLDERS = ("bin", "sbin", "condabin", "shims")
_LIBRARIES = ("lib", "lib64", "libexec")
_MAX_LINKS = 40


class Installed:
    """Searches the disk, and so blocks. `paths` are real paths, and `links` are the symlinks that lead to them."""

    def __init__(self, path: str, programs: Sequence[str]) -> None:
        self.paths: set[Path] = set()
        self.links: dict[Path, str] = {}
        self._folders: set[Path] = set()
        self._programs: set[Path] = set()
        home = Path(os.path.realpath(os.path.expanduser("~")))
        shared = map(Path, ("/tmp", "/var/tmp", "/dev/shm", "/run", "/proc", "/job", "/home"))
        # These folders hold more than software. We never show the whole of one, or of a folder above it.
        self._mixed = (home / ".local/share", home / ".config", *shared)
        for entry in filter(os.path.isabs, path.split(os.pathsep)):
            self._add_path_entry(Path(entry))
        for program in programs:
            if found := shutil.which(program, path=path):
                self._add_program(Path(found).absolute())

    def _add_path_entry(self, entry: Path) -> None:
        folder = self._resolve(entry)
        self._add_program_folder(folder)
        if folder in (Path("/usr/bin"), Path("/usr/sbin")) or self._is_mixed(folder):
            return
        # A folder such as ~/bin is often full of links to, and scripts for, programs that are installed elsewhere.
        with suppress(OSError), os.scandir(folder) as entries:
            is_prefix = _is_whole_prefix(folder) or (folder.parent / "pyvenv.cfg").exists()
            for found in entries:
                if found.is_symlink() or not is_prefix:
                    self._add_program(Path(found.path))

    def _add_program(self, program: Path) -> None:
        if program in self._programs or not (os.path.isfile(program) and os.access(program, os.X_OK)):
            return
        self._programs.add(program)
        self.paths.add(self._resolve(program))
        folder = self._resolve(program.parent)
        if folder.name in _PROGRAM_FOLDERS:
            self._add_program_folder(folder)
        with suppress(OSError):
            if program.is_symlink():
                self._add_program(folder / os.readlink(program))
                return
            with program.open("rb") as file:
                # pip writes the second form if the interpreter's path is long or has a space.
                found = re.match(
                    rb"""#!(?:/bin/sh\n'''exec' "?(/[^"\n]+?)"? "\$0"| ?(/\S+))""", file.read(512)
                )
            if found and b"\0" not in found[0]:
                self._add_program(Path(os.fsdecode(found[1] or found[2])))

    def _add_program_folder(self, folder: Path) -> None:
        if folder in self._folders:
            return
        self._folders.add(folder)
        self._add(folder)
        prefix = folder.parent
        if folder.name not in _PROGRAM_FOLDERS:
            return
        if _is_whole_prefix(folder):
            self._add(prefix)
        # Beside a lone `bin`, a folder named `share` is likelier to hold people's data than a program's.
        is_installation = not self._is_mixed(prefix) and any(os.path.isdir(prefix / n) for n in _LIBRARIES)
        for name in (*_LIBRARIES, "share", "include") if is_installation else _LIBRARIES:
            self._add(prefix / name)
        with suppress(OSError):
            settings = os.fsdecode((prefix / "pyvenv.cfg").read_bytes())
            self._add(prefix / "pyvenv.cfg")
            if base := re.search(r"^home *= *(/.*)", settings, re.MULTILINE):
                self._add_program_folder(self._resolve(Path(base[1].strip())))

    def _add(self, path: Path) -> None:
        if os.path.exists(path) and not self._is_mixed(real := self._resolve(path)):
            self.paths.add(real)

    def _is_mixed(self, path: Path) -> bool:
        return path.parent == Path("/home") or any(mixed.is_relative_to(path) for mixed in self._mixed)

    def _resolve(self, path: Path) -> Path:
        """Like realpath, and notes each link on the way."""
        real, left, followed = Path("/"), list(reversed(path.parts)), 0
        while left and followed <= _MAX_LINKS:
            part = left.pop()
            step = real.parent if part == ".." else real / part
            try:
                target = os.readlink(step)
            except OSError:
                real = step
            else:
                self.links[step] = target
                left += reversed(Path(target).parts)
                followed += 1
        return real


def _is_whole_prefix(programs: Path) -> bool:
    """A conda prefix, or the root of pyenv or its like, keeps what its programs need in any of its folders."""
    return programs.name == "shims" or os.path.isdir(programs.parent / "conda-meta")
