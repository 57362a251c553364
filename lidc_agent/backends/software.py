"""A digest of the installed files that a command would run, by which the result cache notices an upgrade.

It starts from the words of the command, and follows them to every program on PATH and every file that they name. From
a script it goes on to what the script names, and from a binary to its shared libraries. For Python it adds the list of
installed packages. A file is read again only when its `stat` has changed.

Some files are named by no word. A launcher script computes the path of its program, and a program finds its database
in a folder that a variable such as BLASTDB names. The files in those places count by their `stat` alone.
"""

import glob
import os
import re
import stat
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice

from cachetools import LRUCache

from lidc_agent.backends import mentions
from lidc_agent.backends.mentions import Mentions

MAX_FILES = 2000
MAX_SCRIPT_BYTES = 2**18
# A larger file, such as an image or a database, is known by its `stat` alone.
MAX_HASHED_BYTES = 2**25
# Limits on the files that no word names: for each place near a script, and in total.
MAX_NEARBY_FILES = 1000
MAX_UNNAMED_FILES = 20_000
LDD_TIMEOUT_S = 10.0
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".pl", ".pm", ".r", ".rb", ".js", ".jl", ".awk", ".env", "rc")
_ALWAYS_CHANGING = ("/dev/", "/proc/", "/sys/", "/var/log/")
# Variables whose folders hold what jobs write, and not what they read.
_SCRATCH_VARIABLE = re.compile(r"^(HOME|PWD|OLDPWD)$|(^|_)(TE?MP|SCRATCH|LOGS?|RUNTIME)(DIR|_|$)")

_Inode = tuple[int, int]


@dataclass(frozen=True)
class _File:
    inode: _Inode
    stamp: tuple[int, ...]
    is_program: bool
    digest: bytes
    mentions: Mentions | None = None
    is_binary: bool = False


@dataclass(frozen=True)
class _Place:
    """A file, or a folder with what it holds down to `depth` levels."""

    path: str
    depth: int = 3
    most: int = MAX_NEARBY_FILES

    def entries(self) -> Iterator[tuple[str, _File]]:
        left = deque([(self.path, 0)])
        for _ in range(self.most):
            if not left:
                return
            path, level = left.popleft()
            if path.endswith((".log", "/__pycache__")) or f"{path}/".startswith(_ALWAYS_CHANGING):
                continue
            with suppress(OSError):
                status = os.stat(path)
                if stat.S_ISDIR(status.st_mode) and level < self.depth:
                    left += ((os.path.join(path, name), level + 1) for name in sorted(_names_in(path)))
                else:
                    yield path, _by_stamp(status)


class Software:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: LRUCache[str, _File] = LRUCache(4 * MAX_FILES)
        self._libraries: LRUCache[object, list[str]] = LRUCache(MAX_FILES)

    def digest(
        self,
        program: str,
        texts: Sequence[str],
        env: Mapping[str, str],
        binds: Sequence[tuple[str, str]] = (),
    ) -> bytes | None:
        """None if the program is not found, or if it leads to too many files. Blocks.

        `texts` are the command's arguments and whatever else may name files. `binds` are the (source, target) of
        folders that the job sees at another path.
        """
        search = _Search(env, binds)
        if not search.paths(Mentions((program,)), ()):
            return None
        files: dict[_Inode, _File] = {}
        packages: list[str] = []
        places = dict.fromkeys(search.data_folders())
        left = deque(search.paths(mentions.in_command((program, *texts)), ()))
        seen = set[str]()
        with self._lock:
            while left:
                if (path := left.popleft()) in seen or path.startswith(_ALWAYS_CHANGING):
                    continue
                seen.add(path)
                if len(seen) > MAX_FILES:
                    return None
                if os.path.basename(path).startswith("python"):
                    packages += _python_packages(path, env)
                file = self._read(path)
                if file is None or file.inode in files:
                    continue
                files[file.inode] = file
                if file.mentions:
                    beside = os.path.dirname(path), os.path.dirname(os.path.realpath(path))
                    left += search.paths(file.mentions, beside)
                    places |= dict.fromkeys(search.places_near(path, file.mentions))
                elif file.is_binary:
                    left += self._libraries_of(path, file, env.get("LD_LIBRARY_PATH", ""))
        # A log that each run adds to would make every run look like an upgrade.
        digests = [
            file.digest for file in files.values() if file.is_program or file.inode not in search.written
        ]
        unnamed = islice((entry for place in places for entry in place.entries()), MAX_UNNAMED_FILES)
        stamps = [
            (path, file.stamp)
            for path, file in unnamed
            if file.inode not in files and file.inode not in search.written
        ]
        return sha256(repr((digests, packages, stamps)).encode()).digest()

    def _read(self, path: str) -> _File | None:
        """None if it has gone. Raises OSError if it cannot be read to its end."""
        try:
            # On NFS, only opening a file makes its `stat` current.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            with suppress(OSError):  # A program may be executable without being readable.
                return _by_stamp(os.stat(path))
            return None
        with open(descriptor, "rb") as stream:
            status = os.fstat(descriptor)
            file = _by_stamp(status)
            if (known := self._files.get(path)) and known.stamp == file.stamp:
                return known
            # A file of the kernel's, which a link may lead to, has no size.
            head = stream.read(min(status.st_size, MAX_SCRIPT_BYTES))
            if status.st_size <= MAX_HASHED_BYTES:
                file = replace(file, digest=sha256(head + stream.read(status.st_size - len(head))).digest())
        is_binary = file.is_program and head.startswith(b"\x7fELF")
        file = replace(file, mentions=_mentions(path, head, file.is_program), is_binary=is_binary)
        self._files[path] = file
        return file

    def _libraries_of(self, path: str, file: _File, library_path: str) -> list[str]:
        # The list names the libraries' own libraries too.
        if re.search(r"\.so(\.|$)", path):
            return []
        key = path, file.stamp, library_path
        if key not in self._libraries:
            listed = ""
            with suppress(OSError, subprocess.TimeoutExpired):  # Not every system has ldd.
                listed = subprocess.run(
                    ["ldd", path],
                    env={"PATH": os.defpath, "LD_LIBRARY_PATH": library_path},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    errors="surrogateescape",
                    timeout=LDD_TIMEOUT_S,
                ).stdout
            self._libraries[key] = re.findall(r"=> (/.*) \(0x", listed)
        return self._libraries[key]


class _Search:
    """Finds the files that words refer to. Use a new one for each digest."""

    def __init__(self, env: Mapping[str, str], binds: Sequence[tuple[str, str]]) -> None:
        self._env = env
        self._binds = binds
        # A job in a sandbox sees only some of PATH, and a script may add to it. So every match counts.
        folders = (*env["PATH"].split(os.pathsep), *os.defpath.split(os.pathsep))
        self._path = [folder for folder in dict.fromkeys(folders) if os.path.isabs(folder)]
        self._listings: dict[str, frozenset[str]] = {}
        self.written: set[_Inode] = set()

    def paths(self, found: Mentions, beside: Sequence[str]) -> list[str]:
        """`beside` are the folders of the script that has these words."""
        variables = {**found.variables, **self._env}
        words = [mentions.expand(word, variables) for word in found.words if "\0" not in word]
        # A script may enter a folder that it names, or put it on PATH.
        named = (
            os.path.normpath(os.path.join(folder, word.lstrip("/")))
            for word in words
            for folder in (*beside, "/")
            if "/" in word and word.strip("/") and (folder != "/" or word[0] == "/")
        )
        folders = [*beside, *(folder for folder in named if os.path.isdir(self._outside(folder)))]
        folders = list(dict.fromkeys((*folders, *self._env.get("PYTHONPATH", "").split(os.pathsep))))
        for word in found.written:
            for path in self._matches(mentions.expand(word, variables), folders):
                with suppress(OSError):
                    self.written.add(_by_stamp(os.stat(path)).inode)
        return [path for word in words for path in self._matches(word, folders)]

    def data_folders(self) -> Iterator[_Place]:
        for name, value in sorted(self._env.items()):
            if name == "PATH" or _SCRATCH_VARIABLE.search(name):
                continue
            for folder in map(self._outside, filter(os.path.isabs, value.split(os.pathsep))):
                # A sticky folder, such as /tmp, is everybody's to write in.
                if os.path.isdir(folder) and not os.stat(folder).st_mode & stat.S_ISVTX:
                    yield _Place(folder, depth=1, most=MAX_UNNAMED_FILES // 2)

    def places_near(self, script: str, found: Mentions) -> Iterator[_Place]:
        """Where a launcher may keep its program: `bin/tool` may start `bin/tool-avx2` or `libexec/core`."""
        for path in dict.fromkeys((script, os.path.realpath(script))):
            folder, name = os.path.split(path)
            stem = name[0] + re.split(r"[-_.]", name[1:])[0]
            for sibling in sorted(other for other in self._listing(folder) if other.startswith(stem)):
                whole = os.path.join(folder, sibling)
                if os.access(whole, os.X_OK) or sibling.lower().endswith((".jar", *_SCRIPT_SUFFIXES)):
                    yield _Place(whole)
            for prefix in (folder, os.path.dirname(folder)):
                yield _Place(os.path.join(prefix, "conda-meta"), depth=1)
                yield _Place(os.path.join(prefix, "libexec"))
                # Most of `share` belongs to other programs, so only the script's own part is searched deeply.
                yield _Place(share := os.path.join(prefix, "share"), depth=1)
                for part in sorted(self._listing(share)):
                    if part.startswith(stem) or part in found.words:
                        yield _Place(os.path.join(share, part))

    def _matches(self, word: str, folders: Sequence[str]) -> Iterator[str]:
        first = word.lstrip("/").partition("/")[0]
        paths = [
            os.path.join(folder, word.lstrip("/"))
            for folder in (folders if "/" in word else (*self._path, *folders))
            if os.path.isabs(folder) and (first in (".", "..") or first in self._listing(folder))
        ]
        if word.startswith("/") and "\0" not in word:
            paths.append(word)
            if not os.path.exists(self._outside(word)):
                # The name of a database or an index stands for the files that begin with it.
                paths += sorted(glob.glob(f"{glob.escape(self._outside(word))}.*"))
        return filter(os.path.isfile, map(self._outside, paths))

    def _listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            self._listings[folder] = frozenset(_names_in(self._outside(folder)))
        return self._listings[folder]

    def _outside(self, path: str) -> str:
        for source, target in self._binds:
            if f"{path}/".startswith(f"{target.rstrip('/')}/"):
                return source + path.removeprefix(target.rstrip("/"))
        return path


def _by_stamp(status: os.stat_result) -> _File:
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    is_program = bool(status.st_mode & 0o111)
    return _File((status.st_dev, status.st_ino), stamp, is_program, sha256(repr(stamp).encode()).digest())


def _mentions(path: str, head: bytes, is_program: bool) -> Mentions | None:
    if b"\0" in head or not (is_program or head.startswith(b"#!") or path.lower().endswith(_SCRIPT_SUFFIXES)):
        return None
    text = os.fsdecode(head)
    is_python_module = path.endswith(".py") and not text.startswith("#!")
    return mentions.in_script(f"#!\n{text}" if is_python_module else text)


def _python_packages(interpreter: str, env: Mapping[str, str]) -> list[str]:
    """Lists the packages' metadata folders, whose names include their versions."""
    prefix = glob.escape(os.path.dirname(os.path.dirname(interpreter)))
    folders = [
        folder
        for library in ("lib", "lib64", "local/lib")
        for folder in sorted(glob.glob(f"{prefix}/{library}/python3*/*-packages"))
    ]
    folders += filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    return [name for folder in folders for name in sorted(_names_in(folder)) if name.endswith("-info")]


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []
